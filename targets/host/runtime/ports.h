// A context's dimensions, and the shapes that they give the model's inputs and outputs.
#pragma once
#include <vector>

#include "description.h"

namespace mlcc {

// Inputs and outputs are numbered together as ports, inputs first.
inline int port_count() { return description.info.input_count + description.info.output_count; }
inline bool is_input(int port) { return port < description.info.input_count; }
inline const mlcc_tensor_info& port_info(int port) {
  return is_input(port) ? description.info.inputs[port] : description.info.outputs[port - description.info.input_count];
}

class Ports {
 public:
  Ports();

  void set_dimension(const char* name, int64_t value);
  // For the sizes that the context sets itself. The last run keeps its shapes.
  void keep_size(int index, int64_t value);
  // Dimensions are set one at a time, so they can be judged together only once they are used.
  void settle();
  // A port's shape in the last run, unless a dimension has been set since or `bound` asks for the most it can be.
  void get_shape(int port, bool bound, int64_t* shape, size_t* bytes);

  // The rest need settled dimensions.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  size_t most_bytes(int port) const { return bounds_.bytes[port]; }
  size_t true_bytes(int port) const { return (has_run_ ? last_run_ : bounds_).bytes[port]; }
  // Checks a caller's pointer. For null, it gives the place among the weights of what stands in.
  void* checked(int port, const void* pointer, const char* weights, size_t alignment) const;

  // `steps` gets a copy of the sizes to define its own in, so a run that is refused leaves none out of its range.
  template <class Steps> void take_steps(Steps steps) {
    has_run_ = false;
    running_ = sizes_;
    steps(running_.data());
    compute_shapes(description.all_shapes, running_, last_run_);
    has_run_ = true;
  }

 private:
  struct Shapes {
    std::vector<int64_t> extents;  // of all ports, one after another
    std::vector<size_t> bytes;     // of each port
  };

  void compute_shapes(decltype(ModelTables::all_shapes) write_extents, const std::vector<int64_t>& sizes,
                      Shapes& shapes) const;

  std::vector<int64_t> sizes_, running_;
  std::vector<size_t> first_extent_{0};  // of each port, and then their count
  Shapes bounds_, last_run_;
  bool is_settled_ = false;  // whether `bounds_` is for the present dimensions
  bool has_run_ = false;     // whether `last_run_` is
};

}  // namespace mlcc
