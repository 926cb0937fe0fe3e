// A model on the CPU: its weights, where they were loaded, and its threads.
#pragma once
#include <mutex>
#include <optional>

#include "peers.h"
#include "pool.h"
#include "stored_weights.h"

namespace mlcc {

class Model {
 public:
  Model(WeightsSource source, const mlcc_transport* transport);

  void set_threads(int threads);
  Pool& pool();  // From its first use on, the number of threads is fixed.
  const StoredWeights& weights() const { return weights_; }
  Peers& peers() { return peers_; }

 private:
  Peers peers_;
  StoredWeights weights_;
  std::mutex mutex_;
  int threads_ = 0;
  std::optional<Pool> pool_;
};

}  // namespace mlcc
