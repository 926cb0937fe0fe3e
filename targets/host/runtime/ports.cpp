#include "ports.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "assumptions.h"

namespace mlcc {

Ports::Ports() {
  for (int i = 0; i < description.info.dimension_count; ++i) sizes_.push_back(description.info.dimensions[i].usual);
  for (int port = 0; port < port_count(); ++port) first_extent_.push_back(first_extent_.back() + port_info(port).rank);
  sizes_.resize(description.size_count);
}

void Ports::set_dimension(const char* name, int64_t value) {
  for (int i = 0; i < description.info.dimension_count; ++i) {
    const mlcc_dimension_info& dimension = description.info.dimensions[i];
    if (std::strcmp(dimension.name, name)) continue;
    if (value < dimension.low || value > dimension.high)
      fail(MLCC_INVALID_ARGUMENT,
           "dimension '%s' is %" PRId64 ", but the model was compiled for %" PRId64 " to %" PRId64, name, value,
           dimension.low, dimension.high);
    is_settled_ &= sizes_[i] == value;
    has_run_ = false;
    sizes_[i] = value;
    return;
  }
  fail(MLCC_INVALID_ARGUMENT, "the model has no variable dimension named '%s'", name);
}

void Ports::keep_size(int index, int64_t value) {
  is_settled_ &= sizes_[index] == value;
  sizes_[index] = value;
}

void Ports::settle() {
  if (is_settled_) return;
  check_assumptions(sizes_);
  compute_shapes(description.all_bounds, sizes_, bounds_);
  is_settled_ = true;
}

void Ports::compute_shapes(decltype(ModelTables::all_shapes) write_extents, const std::vector<int64_t>& sizes,
                           Shapes& shapes) const {
  shapes.extents.resize(first_extent_.back());
  write_extents(sizes.data(), shapes.extents.data());
  for (int64_t& extent : shapes.extents) extent = std::max<int64_t>(extent, 0);


  const SamplerTables* sampler = description.state.sampler;
  if (sampler && sizes[sampler->mode] && port_info(sampler->logits).rank == 3)
    shapes.extents[first_extent_[sampler->logits] + 1] = 1;  // Only the last position's are computed.

  shapes.bytes.clear();
  for (int port = 0; port < port_count(); ++port) {
    size_t& bytes = shapes.bytes.emplace_back(port_info(port).element_bytes);
    for (size_t i = first_extent_[port]; i < first_extent_[port + 1]; ++i) bytes *= shapes.extents[i];
  }
}

void Ports::get_shape(int port, bool bound, int64_t* shape, size_t* bytes) {
  const bool is_known = has_run_ && !bound;
  if (!is_known) settle();
  const Shapes& shapes = is_known ? last_run_ : bounds_;
  if (shape) std::copy_n(shapes.extents.begin() + first_extent_[port], port_info(port).rank, shape);
  if (bytes) *bytes = shapes.bytes[port];
}

void* Ports::checked(int port, const void* pointer, const char* weights, size_t alignment) const {
  const mlcc_tensor_info& info = port_info(port);
  const char* role = is_input(port) ? "input" : "output";
  if (most_bytes(port) == 0) {
    pointer = weights;  // Even an empty tensor's map needs an address.
  } else if (!pointer && info.optional) {
    const DefaultValue& value = description.defaults[port];
    if (size_t(value.bytes) != most_bytes(port))
      fail(MLCC_INVALID_ARGUMENT, "input '%s' is needed: its default value does not fit these dimensions", info.name);
    pointer = weights + value.offset;
  } else if (!pointer) {
    fail(MLCC_INVALID_ARGUMENT, "the pointer for %s '%s' is null", role, info.name);
  } else if (reinterpret_cast<uintptr_t>(pointer) % alignment) {
    fail(MLCC_INVALID_ARGUMENT, "%s '%s' is at %p, which is not aligned to %d bytes: copy it to a fresh allocation",
         role, info.name, pointer, int(alignment));
  }
  return const_cast<void*>(pointer);
}

}  // namespace mlcc
