// A model on the CPU: its weights, where they were loaded, and its threads.
#pragma once
#include <mutex>
#include <optional>

#include "pool.h"
#include "stored_weights.h"

namespace mlcc {

class Model {
 public:
  explicit Model(WeightsSource source);

  void set_threads(int threads);
  Pool& pool();  // From its first use on, the number of threads is fixed.
  const char* weights() const { return weights_.data(); }

 private:
  StoredWeights weights_;
  std::mutex mutex_;
  int threads_ = 0;
  std::optional<Pool> pool_;
};

}  // namespace mlcc
