// What a megakernel needs in each context: its blocks' queues, their counters, and the tensor maps that never change.
#pragma once
#include <vector>

#include "model.h"

namespace mlcc {

class Queues {
 public:
  // Returns when all is on the device.
  Queues(const Model& model, char* arena, cudaStream_t stream);

  unsigned blocks() const { return blocks_; }
  void* address(QueueMemory which) const;

  // Fails, once, if a wait gave up in a run that has ended since the last call.
  void check_waits();

 private:
  DeviceMemory deal_tasks(const Model& model, cudaStream_t stream) const;

  unsigned blocks_;
  DeviceMemory tasks_, counters_, maps_;
  Owner<void*, cudaFreeHost> failure_;
};

}  // namespace mlcc
