// The blocks of a persistent kernel each take several tiles, a whole grid apart.
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc {

// In place of a constant stride, for a grid that the host sizes to the GPU that it finds.
constexpr int ANY_GRID = -1;

// A tile is shared by WIDTH adjacent blocks.
template <int STRIDE, int WIDTH = 1> DEVICE int tile_stride() { return STRIDE == ANY_GRID ? gridDim.x / WIDTH : STRIDE; }

}  // namespace mlcc
