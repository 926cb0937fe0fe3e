// Encoding tensor maps, within the limits that the driver documents.
#include "tensor_map.h"

#include <cuda.h>

#include <cstring>

#include "device.h"

namespace emulator {
namespace {

int element_bytes(CUtensorMapDataType type) {
  constexpr int BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 0, 4};
  return unsigned(type) < std::size(BYTES) ? BYTES[type] : 0;
}

// These return the limit that was broken, or null.

const char* set_address(TensorLayout& layout, const CUtensorMap* map, void* address) {
  if (!map || !aligned(map, 64)) return "the map must be aligned to 64 bytes";
  if (!address || !aligned(address, 16)) return "the tensor's address must be aligned to 16 bytes, and not null";
  layout.address = static_cast<unsigned char*>(address);
  return nullptr;
}

const char* set_tensor(TensorLayout& layout, CUtensorMapDataType type, cuuint32_t rank, const cuuint64_t* sizes,
                       const cuuint64_t* byte_strides, const cuuint32_t* steps) {
  if (!(layout.element_bytes = element_bytes(type))) return "the data type is not supported";
  if (rank < (layout.im2col ? 3 : 1) || rank > 5) return "the rank must be 1 to 5, or 3 to 5 for im2col";
  if (!sizes || !byte_strides || !steps) return "sizes and strides must not be null";
  layout.rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  layout.rank = rank;
  for (unsigned axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 1 || sizes[axis] > 1ull << 32) return "each size must be 1 to 2^32";
    if (steps[axis] < 1 || steps[axis] > 8) return "each element stride must be 1 to 8";
    layout.last[axis] = sizes[axis] - 1, layout.steps[axis] = steps[axis];
  }
  if (steps[0] != 1) return "TMA has no element stride on the innermost axis";
  for (unsigned axis = 0; axis + 1 < rank; ++axis) {
    if (byte_strides[axis] % 16 || byte_strides[axis] >> 40) return "each stride must be a multiple of 16 below 2^40";
    layout.strides[axis] = byte_strides[axis];
  }
  return nullptr;
}

const char* set_tiled_box(TensorLayout& layout, const cuuint32_t* box) {
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (box[axis] < 1 || box[axis] > 256) return "each side of the box must be 1 to 256";
    layout.box[axis] = box[axis];
  }
  return nullptr;
}

const char* set_im2col_box(TensorLayout& layout, const int* lower, const int* upper, cuuint32_t channels,
                           cuuint32_t pixels) {
  if (channels < 1 || channels > 256) return "channels per pixel must be 1 to 256";
  if (pixels < 1 || pixels > 1024) return "pixels per column must be 1 to 1024";
  layout.box[0] = channels, layout.box[1] = pixels;
  const int spatial = layout.rank - 2, limit = 1 << (16 / spatial - 1);
  for (int i = 0; i < spatial; ++i) {
    if (std::min(lower[i], upper[i]) < -limit || std::max(lower[i], upper[i]) >= limit)
      return "corners must fit in 16, 8 or 5 signed bits at rank 3, 4 or 5";
    if (int64_t(layout.last[i + 1]) + upper[i] < lower[i]) return "the bounding box must not be empty";
    layout.lower[i] = lower[i], layout.upper[i] = upper[i];
  }
  return nullptr;
}

const char* set_tile_format(TensorLayout& layout, int interleave, unsigned swizzle, unsigned promotion, int fill) {
  if (interleave || fill) return "interleaving and NaN fill are not emulated";
  if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B) return "the swizzle must be none, 32, 64 or 128 bytes";
  if (promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B) return "the L2 promotion is unknown";
  layout.swizzle_bytes = swizzle ? 16 << swizzle : 0;
  if (layout.row_bytes() % 16) return "the box's inner side must be a multiple of 16 bytes";
  if (swizzle && layout.row_bytes() > layout.swizzle_bytes) return "the box's inner side must not exceed the swizzle";
  if (layout.box_bytes() > options.shared_bytes_per_block) return "the box must fit in shared memory";
  return nullptr;
}

CUresult finish_encoding(CUtensorMap* map, TensorLayout& layout, const char* broken_limit) {
  if (options.compute_capability < 90) broken_limit = "TMA needs compute capability 9.0";
  if (broken_limit) {
    const Call call;
    return CUresult(device().describe(cudaErrorInvalidValue, formatted("invalid tensor map: %s", broken_limit)));
  }
  layout.encoded = TensorLayout::ENCODED;
  std::memset(map, 0, sizeof *map);
  std::memcpy(map, &layout, sizeof layout);
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* byte_strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  TensorLayout layout{};
  const char* broken = set_address(layout, map, address);
  if (!broken) broken = set_tensor(layout, type, rank, sizes, byte_strides, element_strides);
  if (!broken) broken = set_tiled_box(layout, box);
  if (!broken) broken = set_tile_format(layout, interleave, swizzle, promotion, fill);
  return finish_encoding(map, layout, broken);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* byte_strides, const int* lower_corner,
                                 const int* upper_corner, cuuint32_t channels, cuuint32_t pixels,
                                 const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                 CUtensorMapFloatOOBfill fill) {
  TensorLayout layout{};
  layout.im2col = true;
  const char* broken = set_address(layout, map, address);
  if (!broken) broken = set_tensor(layout, type, rank, sizes, byte_strides, element_strides);
  if (!broken) broken = set_im2col_box(layout, lower_corner, upper_corner, channels, pixels);
  if (!broken) broken = set_tile_format(layout, interleave, swizzle, promotion, fill);
  return finish_encoding(map, layout, broken);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  TensorLayout layout{};
  if (map) std::memcpy(&layout, map, sizeof layout);
  const bool encoded = layout.encoded == TensorLayout::ENCODED;
  return finish_encoding(map, layout, encoded ? set_address(layout, map, address) : "the map was never encoded");
}
