// Running one launch's blocks.
#pragma once
#include <memory>
#include <vector>

#include "machine.h"

namespace emulator {

// Kept from one launch to the next, for the sake of their stacks.
using Workers = std::vector<std::unique_ptr<Worker>>;

// Runs every block, or stops at the first fault and leaves it in `launch`.
void run_grid(Launch& launch, Workers& workers);

}  // namespace emulator
