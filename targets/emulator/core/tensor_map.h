// What the emulator keeps in the 128 opaque bytes of a tensor map, and a box of one.
#pragma once
#include <cstdint>

namespace emulator {

struct TensorLayout {
  static constexpr uint32_t ENCODED = 0x746d6170;

  uint32_t encoded;
  uint8_t rank, element_bytes, swizzle_bytes;
  bool im2col, rounds_to_tf32;
  uint8_t steps[5];
  uint16_t box[5];             // for im2col: channels, pixels
  int16_t lower[3], upper[3];  // for im2col: the bounding box's corners
  unsigned char* address;
  uint32_t last[5];     // each size, less one
  uint64_t strides[4];  // in bytes, of axes 1 and up

  int row_bytes() const { return box[0] * element_bytes; }
  int extent(int axis) const { return (box[axis] + steps[axis] - 1) / steps[axis]; }
  int64_t rows() const {
    if (im2col) return box[1];
    int64_t count = 1;
    for (int axis = 1; axis < rank; ++axis) count *= extent(axis);
    return count;
  }
  int64_t box_bytes() const { return rows() * row_bytes(); }
};
static_assert(sizeof(TensorLayout) <= 128);

struct Box {
  TensorLayout layout;
  int origin[5];
  int offsets[5];  // im2col's filter tap, by axis
};

// Where a byte of a swizzled tile lies. Shared memory is 1024-byte aligned, so offsets serve as addresses.
inline uint32_t swizzle(uint32_t offset, int swizzle_bytes) {
  return swizzle_bytes ? offset ^ (offset >> 3 & (swizzle_bytes - 16)) : offset;
}

}  // namespace emulator
