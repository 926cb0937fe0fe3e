// What every test kernel takes. `Machine.launch` packs it.
#pragma once
#include <mlcc/ptx.cuh>

struct Arguments {
  ptx::TensorMap maps[2];
  float* out;
  const float* in;
  int values[12];
};

template <class T> DEVICE T* shared_at(int offset) { return reinterpret_cast<T*>(ptx::shared_base() + offset); }

// An mbarrier for one arrival, ready for the whole block to use.
DEVICE uint64_t* new_mbarrier(int offset) {
  uint64_t* bar = shared_at<uint64_t>(offset);
  if (threadIdx.x == 0) ptx::mbar_init(bar, 1), ptx::mbar_init_fence();
  __syncthreads();
  return bar;
}

// Writes a warpgroup's accumulators as a row-major matrix of 64 rows.
template <int COUNT> DEVICE void store_accumulators(float* out, const float (&d)[COUNT]) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < COUNT; ++i) out[(row + i % 4 / 2 * 8) * 2 * COUNT + column + i / 4 * 8 + i % 2] = d[i];
}
