// The programs in this folder are known to be right on an H100, and are kept as they ran there but for
// their includes and dynamic_shared. This header gives them what they took from CUDA's own headers, and
// their names for the PTX wrappers.
#pragma once
#include <cuda.h>

#include <mlcc/ptx.cuh>
#pragma push_macro("gridDim")
#pragma push_macro("blockDim")
#undef gridDim
#undef blockDim
#include <cuda_runtime.h>
#pragma pop_macro("gridDim")
#pragma pop_macro("blockDim")

#include <cstdio>
#include <tuple>

// ---- cuda_fp16.h and cuda_bf16.h ----------------------------------------------------------------

struct half {
  ptx::Half value;
  half() = default;
  half(float x) : value(ptx::to_half(x)) {}
  operator float() const { return ptx::to_float(value); }
};
struct alignas(4) half2 {
  half x, y;
};
struct __nv_bfloat16 {
  ptx::BFloat16 value;
  __nv_bfloat16(float x = 0) : value(ptx::to_bfloat16(x)) {}
  operator float() const { return ptx::to_float(value); }
};
inline half __float2half(float x) { return x; }
inline half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
inline unsigned short __half_as_ushort(half x) { return x.value.bits; }

// ---- Launching a function of several parameters -------------------------------------------------

template <class... Parameters> struct BoundKernel {
  void (*function)(Parameters...);
  std::tuple<Parameters...> arguments;

  static void call(const void* bound) {
    std::apply(static_cast<const BoundKernel*>(bound)->function, static_cast<const BoundKernel*>(bound)->arguments);
  }
  static emulator::Kernel* handle() {
    static emulator::Kernel kernel("under calibration", call, sizeof(BoundKernel), 1024);
    return &kernel;
  }
};

// Kernels of one signature share a handle, so the limit on their shared memory must only grow.
template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*)(Parameters...), cudaFuncAttribute attribute, int value) {
  emulator::Kernel* handle = BoundKernel<Parameters...>::handle();
  return cudaFuncSetAttribute(handle, attribute, max(value, handle->most_shared_bytes));
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Parameters...),
                               const Arguments&... arguments) {
  BoundKernel<Parameters...> bound{function, {arguments...}};
  void* pointer = &bound;
  return cudaLaunchKernelExC(config, bound.handle(), &pointer);
}

// ---- Wrappers -----------------------------------------------------------------------------------

namespace ptx {

inline void tma_prefetch_2d(const void* map, int x, int y) { tma_prefetch(map, {x, y}); }
inline void tma_load_2d(void* dst, const void* map, uint64_t* bar, int x, int y) { tma_load(dst, map, bar, {x, y}); }
inline void tma_load_3d(void* dst, const void* map, uint64_t* bar, int x, int y, int z) {
  tma_load(dst, map, bar, {x, y, z});
}
inline void tma_load_2d_multicast(void* dst, const void* map, uint64_t* bar, int x, int y, uint16_t ranks) {
  tma_load_multicast(dst, map, bar, {x, y}, ranks);
}
inline void tma_store_2d(const void* map, const void* src, int x, int y) { tma_store(map, src, {x, y}); }
inline void tma_store_3d(const void* map, const void* src, int x, int y, int z) { tma_store(map, src, {x, y, z}); }

inline void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma<Format::Float16>(d, a, b0, b1);
}
inline uint64_t wgmma_advance(uint64_t descriptor, int halves) { return descriptor + halves / 8; }
template <int COUNT> void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate) {
  wgmma<Format::Float16>(d, a, b, accumulate);
}
inline void wgmma_tf32(float (&d)[32], uint64_t a, uint64_t b) { wgmma<Format::TFloat32>(d, a, b, true); }
inline void wgmma_bf16(float (&d)[32], uint64_t a, uint64_t b) { wgmma<Format::BFloat16>(d, a, b, true); }
inline void wgmma_register_a_transposed_b(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
  wgmma_register_a<Format::Float16, true>(d, a, b, true);
}

}  // namespace ptx
