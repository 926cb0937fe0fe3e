// Measuring a model on the GPU. Inputs and outputs are the host's, and results are in microseconds.
#pragma once
#include "context.h"

namespace mlcc {

// Each round's time per run. Without `outputs`, the inputs are copied once and only the GPU's work is timed.
void time_runs(Context& context, Inputs inputs, Outputs outputs, int rounds, int replays, double* times);

// The time that each launch adds to a run; 0 for one that is skipped at the context's sizes.
void time_launches(Context& context, Inputs inputs, double seconds, double* times);

}  // namespace mlcc
