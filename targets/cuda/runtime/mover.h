// Copies and clears a context's memory on its own stream.
#pragma once
#include "boxes.h"
#include "device.h"

namespace mlcc {

class StreamMover final : public Mover {
 public:
  explicit StreamMover(cudaStream_t stream) : stream_(stream) {}

  void copy(Lines to, Lines from, size_t bytes, size_t count) override;
  void clear(Lines lines, size_t bytes, size_t count) override;
  void wait() override;

 private:
  void copy_apart(Lines to, Lines from, size_t bytes, size_t count);

  cudaStream_t stream_;
  DeviceMemory spare_;  // for a copy that overlaps its source
  size_t spare_bytes_ = 0;
};

}  // namespace mlcc
