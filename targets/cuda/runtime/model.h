// A model on the GPU: its kernels and weights. It never changes, so threads share it freely.
#pragma once
#include <vector>

#include "launch.h"
#include "ports.h"
#include "stored_weights.h"

namespace mlcc {

class Model {
 public:
  explicit Model(WeightsSource source);

  const Device& device() const { return device_; }
  const Kernel& kernel(int index) const { return kernels_[index]; }
  const Cublas* cublas() const { return cublas_.get(); }
  char* weights() const { return static_cast<char*>(weights_.get()); }

 private:
  void load_kernel(int index);
  void upload_weights(WeightsSource source);

  Device device_;
  std::unique_ptr<const Cublas> cublas_;
  DeviceMemory weights_;
  std::vector<KernelLibrary> libraries_;
  std::vector<Kernel> kernels_;
};

}  // namespace mlcc
