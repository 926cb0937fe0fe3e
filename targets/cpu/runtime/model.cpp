#include "model.h"

#include "description.h"
#include "failure.h"

namespace mlcc {

// By this, a loader knows without loading it that the library needs no GPU.
__attribute__((used, section(".mlcc_cpu"))) static const char MARK = 1;

// The runtime is compiled for the baseline, so nothing before this check can be an illegal instruction.
Model::Model(WeightsSource source, const mlcc_transport* transport) : peers_(transport), weights_(source) {
  if (!description.is_supported())
    fail(MLCC_WRONG_DEVICE, "the model was compiled for %s, whose instructions this processor lacks: compile it with "
         "-t cpu on this machine, or for a lower level", description.info.target);
}

void Model::set_threads(int threads) {
  if (threads < 0 || threads > MOST_THREADS)
    fail(MLCC_INVALID_ARGUMENT, "threads is %d, but must be 1 to %d, or 0 for the default", threads, MOST_THREADS);
  const std::lock_guard lock(mutex_);
  if (pool_) fail(MLCC_INVALID_ARGUMENT, "the number of threads must be set before the first context is created");
  threads_ = threads;
}

Pool& Model::pool() {
  const std::lock_guard lock(mutex_);
  return pool_ ? *pool_ : pool_.emplace(threads_ ? threads_ : default_threads());
}

}  // namespace mlcc
