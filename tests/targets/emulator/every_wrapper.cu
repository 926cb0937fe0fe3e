// Calls every wrapper of ptx.cuh once, for both compilers to accept. It is not meant to run.
#include <mlcc/ptx.cuh>

namespace every_wrapper {
using namespace ptx;

struct Parameters {
  TensorMap map;
  float* data;
  uint32_t* words;
};

template <Format F, bool TRANSPOSE_B, int N> DEVICE void multiply(float* out, const uint32_t (&a)[4]) {
  float d[N / 2] = {};
  const uint64_t descriptor = wgmma_descriptor(shared_base(), 16, 512, 64);
  pin_registers(d), wgmma_fence();
  wgmma<F, TRANSPOSE_B>(d, descriptor, descriptor + 2, true);
  if constexpr (N % 16 == 0 && N <= 128) wgmma_register_a<F, TRANSPOSE_B>(d, a, descriptor, true);
  wgmma_commit(), wgmma_wait<0>(), pin_registers(d);
  out[N] = d[0] + d[N / 2 - 1];
}
template <Format F, bool TRANSPOSE_B, int... N> DEVICE void multiply_each(float* out, const uint32_t (&a)[4]) {
  (multiply<F, TRANSPOSE_B, N>(out, a), ...);
}

template <int RANK> DEVICE void copy(const void* map, uint64_t* bar, const int (&at)[RANK]) {
  tma_prefetch(map, at), tma_load(shared_base(), map, bar, at), tma_store(map, shared_base(), at);
  tma_load_multicast(shared_base(), map, bar, at, 3);
}

DEVICE void on_any_target(const Parameters& p) {
  unsigned char* shared = shared_base();
  pdl_wait(), pdl_launch_dependents(), named_barrier(1, 64), named_barrier_arrive(2, 64);
  prefetch_l2(p.data), bulk_prefetch_l2(p.data, 64);
  float x = to_float(to_half(p.data[0])) + to_float(to_bfloat16(p.data[1]));
  x = unpack_half2(pack_half2(x, 1)).x + unpack_bfloat16x2(pack_bfloat16x2(1, x)).y;
  x = max_nan(exp2_approx(log2_approx(x)), min_nan(tanh_approx(x), reciprocal_approx(rsqrt_approx(x))));
  for (int spins = 0; load_acquire(p.words) == load_relaxed(reinterpret_cast<uint4*>(p.words)).w;) count_spin(spins);
  if (elect_one()) add_release(p.words, smem_addr(shared)), store_relaxed(p.words + 1, 1);
  cp_async_4(shared, p.data, 4), cp_async_8(shared, p.data, 8), cp_async_16(shared, p.data, 16);
  cp_async_commit(), cp_async_wait<0>();
  auto* bar = reinterpret_cast<uint64_t*>(shared);
  if (named_barrier_or(3, 64, x > fresh_thread_index())) x = 0;
  uint32_t a[4], b[2];
  float d[4] = {x};
  ldmatrix_x4(a, shared), ldmatrix_x2(b, shared), mma<Format::Float16>(d, a, b[0], b[1]);
  ldmatrix_x4_trans(a, shared), ldmatrix_x2_trans(b, shared);
#if __CUDA_ARCH__ >= 800
  mbar_init(bar, 1), mbar_arrive(bar), mbar_await(bar, 0), mbar_invalidate(bar);
  mma<Format::BFloat16>(d, a, b[0], b[1]), mma<Format::TFloat32>(d, a, b[0], b[1]), d[0] += round_to_tf32(p.data[2]);
#endif
  int exact[4] = {};
  mma<Format::Int8>(exact, a, b[0], fma_half2(b[1], a[0], a[1])), d[0] += exact[0];
#if __CUDA_ARCH__ >= 890
  mma<Format::Float8>(d, a, b[0], e4m3x2_to_half2(pack_e4m3x2(d[1], d[2])));
#endif
  p.data[0] = d[0];
}

DEVICE void on_hopper(const Parameters& p) {
  unsigned char* shared = shared_base();
  auto* bar = reinterpret_cast<uint64_t*>(shared);
  mbar_init(bar, 1), mbar_init_fence(), mbar_arrive(bar), mbar_arrive_expect(bar, 16), mbar_wait(bar, 0);
  cluster_arrive(), cluster_wait(), cluster_arrive_relaxed(), cluster_wait(), cluster_sync();
  if (mbar_try_wait(bar, 1)) mbar_arrive_peer(bar, cluster_rank());
  store_async_peer(reinterpret_cast<float4*>(shared), {1, 2, 3, 4}, bar, 1);
  store_async_peer(reinterpret_cast<float2*>(shared), {1, 2}, bar, 1);
  prefetch_tensor_map(&p.map), bulk_load_streaming(shared, p.data, 16, bar), fence_proxy_async();
  acquire_tensor_map(p.data), fence_proxy_async_global(), bulk_load(shared, p.data, 16, bar);
  copy(&p.map, bar, {0}), copy(&p.map, bar, {0, 1}), copy(&p.map, bar, {0, 1, 2});
  copy(&p.map, bar, {0, 1, 2, 3}), copy(&p.map, bar, {0, 1, 2, 3, 4});
  tma_load_im2col(shared, &p.map, bar, 0, 1, 2, 3, 4, 5);
  tma_load_im2col_3d(shared, &p.map, bar, 0, 1, 2, 3, 4, 5, 6, 7);
  tma_store_commit(), tma_store_wait_read<1>(), tma_store_wait<0>();
  const uint32_t a[4] = {p.words[0], p.words[1], p.words[2], p.words[3]};
  stmatrix_x4(shared, a);
  multiply_each<Format::Float16, false, 8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256>(
      p.data, a);
  multiply<Format::Float16, true, 16>(p.data, a), multiply<Format::TFloat32, false, 16>(p.data, a);
  multiply<Format::BFloat16, true, 16>(p.data, a), multiply<Format::BFloat16, false, 16>(p.data, a);
  threadIdx.x < 128 ? shrink_registers<168>() : grow_registers<256>();
}

extern "C" __global__ void __launch_bounds__(256, 1) call_every_wrapper(const __grid_constant__ Parameters p) {
  on_any_target(p);
#if __CUDA_ARCH__ == 900
  on_hopper(p);
#endif
}

}  // namespace every_wrapper
