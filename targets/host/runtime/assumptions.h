// What a model assumes of its dimensions, and what to tell a caller whose sizes break that.
#pragma once
#include <vector>

#include "description.h"
#include "failure.h"

namespace mlcc {

// Defines the sizes that follow from the dimensions, or fails with the nearest dimensions that would work.
void check_assumptions(std::vector<int64_t>& sizes);

}  // namespace mlcc
