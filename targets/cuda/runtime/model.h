// A model on the GPU: its kernels and weights. It never changes, so threads share it freely.
#pragma once
#include <vector>

#include "launch.h"
#include "nccl.h"
#include "ports.h"
#include "stored_weights.h"

namespace mlcc {

class Model {
 public:
  Model(WeightsSource source, const mlcc_transport* transport);

  const Device& device() const { return device_; }
  const Kernel& kernel(int index) const { return kernels_[index]; }
  const Cublas* cublas() const { return cublas_.get(); }
  char* weights() const { return static_cast<char*>(weights_.get()); }
  char* host_weights() const { return static_cast<char*>(host_weights_.get()); }
  // These two do change, so a sharded model takes one run at a time.
  Peers& peers() const { return peers_; }
  Nccl* nccl() const { return nccl_.get(); }

 private:
  void load_kernel(int index);

  mutable Peers peers_;
  Device device_;
  std::unique_ptr<Nccl> nccl_;
  std::unique_ptr<const Cublas> cublas_;
  DeviceMemory weights_;
  PinnedMemory host_weights_;
  std::vector<KernelLibrary> libraries_;
  std::vector<Kernel> kernels_;
};

}  // namespace mlcc
