// Shows how far each approximate instruction strays.
#include <arguments.cuh>

// A row of `out` for each function, applied to in[thread].
extern "C" __global__ void approximations(const __grid_constant__ Arguments p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, count = gridDim.x * blockDim.x;
  const float x = p.in[i];
  const float results[] = {ptx::exp2_approx(x), ptx::reciprocal_approx(x), ptx::rsqrt_approx(x), rsqrtf(x),
                           __fdividef(3, x),    ptx::log2_approx(x),       __sinf(x),            __cosf(x)};
  for (int row = 0; row < 8; ++row) p.out[row * count + i] = results[row];
}
