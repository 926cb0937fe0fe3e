// A model on the GPU: its kernels and weights. It never changes, so threads share it freely.
#pragma once
#include <vector>

#include "launch.h"
#include "ports.h"

namespace mlcc {

class Model {
 public:
  // `folder` holds the weights file, if the model has one. Null means the library's own folder.
  explicit Model(const char* folder);

  const Device& device() const { return device_; }
  const Kernel& kernel(int index) const { return kernels_[index]; }
  char* weights() const { return static_cast<char*>(weights_.get()); }

 private:
  void load_kernel(int index);
  void upload_weights(const char* folder);

  Device device_;
  DeviceMemory weights_;
  std::vector<KernelLibrary> libraries_;
  std::vector<Kernel> kernels_;
};

}  // namespace mlcc
