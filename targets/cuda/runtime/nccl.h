// Exchanges between GPUs, by NCCL. Only a sharded model opens it, so building needs none of its files.
#pragma once
#include "peers.h"

namespace mlcc {

class Nccl {
 public:
  // The ranks agree through `peers` on where to meet. This thread must be on its own GPU.
  explicit Nccl(Peers& peers);
  ~Nccl();

  void start(const std::vector<mlcc_message>& messages, mlcc_stream stream);
  // Fails if an exchange has. It does not wait.
  void check();
  // Ends the exchanges that wait on the GPU for a rank that will not come.
  void abort();

 private:
  struct Functions;
  void release(int (*how)(void*));

  std::unique_ptr<Functions> functions_;
  void* communicators_[MLCC_GROUPS + 1] = {};  // of each group, and then of all ranks
};

}  // namespace mlcc
