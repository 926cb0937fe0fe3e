// A model on the GPU: its kernels and weights. It never changes, so threads share it freely.
#pragma once
#include <vector>

#include "launch.h"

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

// Inputs and outputs are numbered together as ports, inputs first.
inline int port_count() { return description.info.input_count + description.info.output_count; }
inline bool is_input(int port) { return port < description.info.input_count; }
inline const mlcc_tensor_info& port_info(int port) {
  return is_input(port) ? description.info.inputs[port] : description.info.outputs[port - description.info.input_count];
}

}  // namespace mlcc
