// Kernels that are right when values[0] is 0, and have a planted bug otherwise.
#include <arguments.cuh>

namespace planted {

DEVICE int bug(const Arguments& p) { return p.values[0]; }

// Reverses 128 floats through shared memory.
extern "C" __global__ __launch_bounds__(128) void block_barrier(const __grid_constant__ Arguments p) {
  shared_at<float>(0)[threadIdx.x] = p.in[threadIdx.x];
  if (!bug(p)) __syncthreads();
  p.out[threadIdx.x] = shared_at<float>(0)[127 - threadIdx.x];
}

extern "C" __global__ void warp_barrier(const __grid_constant__ Arguments p) {
  shared_at<float>(0)[threadIdx.x] = p.in[threadIdx.x ^ 96];
  if (!bug(p)) __syncwarp();
  p.out[threadIdx.x] = shared_at<float>(0)[threadIdx.x ^ 31];
}

extern "C" __global__ void copy_wait(const __grid_constant__ Arguments p) {
  ptx::cp_async_4(shared_at<float>(0) + threadIdx.x, p.in + threadIdx.x, 4);
  ptx::cp_async_commit();
  bug(p) ? ptx::cp_async_wait<1>() : ptx::cp_async_wait<0>();
  __syncthreads();
  p.out[threadIdx.x] = shared_at<float>(0)[127 - threadIdx.x];
  __syncthreads();
}

extern "C" __global__ void mbarrier_wait(const __grid_constant__ Arguments p) {
  uint64_t* bar = new_mbarrier(512);
  if (threadIdx.x == 0) {
    ptx::mbar_arrive_expect(bar, bug(p) == 3 ? 528 : 512);
    ptx::bulk_load_streaming(ptx::shared_base(), p.in, 512, bar);
  }
  __syncthreads();
  if (bug(p) != 1 && bug(p) != 2) ptx::mbar_wait(bar, 0);
  p.out[threadIdx.x] = shared_at<float>(0)[127 - threadIdx.x];
  __syncthreads();
  if (bug(p) == 1) ptx::mbar_wait(bar, 0);
}

// Multiplies tiles of ones, so that every result is 8, and then reuses their memory.
extern "C" __global__ void multiply_wait(const __grid_constant__ Arguments p) {
  auto fill_tile = [](float value) {
    for (int i = threadIdx.x; i < 2048; i += 128) shared_at<float>(0)[i] = value;
    ptx::fence_proxy_async(), __syncthreads();
  };
  fill_tile(1);
  float d[4];
  const uint64_t tile = ptx::wgmma_descriptor(ptx::shared_base());
  ptx::wgmma_fence(), ptx::wgmma<ptx::Format::TFloat32>(d, tile, tile, false), ptx::wgmma_commit();
  if (bug(p) == 0) ptx::wgmma_wait<0>();
  fill_tile(2);
  if (bug(p) == 1) ptx::wgmma_wait<0>();
  p.out[threadIdx.x] = d[0];
}

// Stores 128 floats by TMA, and then reuses their memory.
extern "C" __global__ void store_wait(const __grid_constant__ Arguments p) {
  shared_at<float>(0)[threadIdx.x] = p.in[127 - threadIdx.x];
  ptx::fence_proxy_async(), __syncthreads();
  if (threadIdx.x != 0) return;
  ptx::tma_store(&p.maps[0], ptx::shared_base(), {0}), ptx::tma_store_commit();
  if (bug(p) == 0) ptx::tma_store_wait_read<0>();
  *shared_at<float>(0) = -1;
  if (bug(p) == 1) ptx::tma_store_wait_read<0>();
}

extern "C" __global__ void addresses(const __grid_constant__ Arguments p) {
  const int i = threadIdx.x;
  shared_at<float>(0)[i + (bug(p) == 1)] = p.in[i - (bug(p) == 2)];
  __syncthreads();
  p.out[i + (bug(p) == 3)] = shared_at<float>(0)[127 - i];
  if (i == 0 && bug(p) == 4) p.out[0] = reinterpret_cast<const float4*>(p.in + 2)->x;
  if (i == 0 && bug(p) == 5) *shared_at<float2>(4) = {1, 2};
  if (i == 0 && bug(p) == 6) ptx::cp_async_16(ptx::shared_base(), p.in + 1, 16);
  if (i == 0 && bug(p) == 7) atomicAdd(p.out + 128, 1);
  if (i == 0 && bug(p) == 8) p.out[0] = 1 / p.values[1];
}

extern "C" __global__ void deadlock(const __grid_constant__ Arguments p) {
  uint64_t* bar = new_mbarrier(0);
  if (bug(p) == 1) threadIdx.x < 32 ? ptx::mbar_wait(bar, 0) : __syncthreads();
  if (bug(p) == 2 && threadIdx.x < 64) ptx::named_barrier(1, 96);
  if (bug(p) == 3 && threadIdx.x == 0)
    while (!ptx::mbar_try_wait(bar, 0)) {}
  if (bug(p) == 4) threadIdx.x % 2 ? __syncthreads() : __syncwarp();
  if (bug(p) == 5) ptx::mbar_arrive(bar + 1);
  p.out[threadIdx.x] = p.in[127 - threadIdx.x];
}

// In a cluster of two, the first block signals the second.
extern "C" __global__ void cluster_barrier(const __grid_constant__ Arguments p) {
  uint64_t* bar = new_mbarrier(0);
  if (bug(p) != 1) ptx::cluster_sync();
  if (ptx::cluster_rank() == 0 && threadIdx.x == 0) ptx::mbar_arrive_peer(bar, 1);
  if (ptx::cluster_rank() == 1 && bug(p) != 2) ptx::mbar_wait(bar, 0);
}

// Copies `in` to `out`. values[0] says how it is ordered after the previous launch.
enum Ordering { EveryThread, ThroughBarrier, ThroughMbarrier, OneThreadOnly, AtEnd, AtEndHavingTriggered, Never };
extern "C" __global__ void dependent_copy(const __grid_constant__ Arguments p) {
  const int how = p.values[0];
  uint64_t* bar = new_mbarrier(0);
  if (how == EveryThread) ptx::pdl_wait();
  else if (how <= OneThreadOnly && threadIdx.x == 0) ptx::pdl_wait(), ptx::mbar_arrive(bar);
  if (how == ThroughBarrier) __syncthreads();
  if (how == ThroughMbarrier) ptx::mbar_wait(bar, 0);
  if (how == AtEndHavingTriggered) ptx::pdl_launch_dependents();
  p.out[threadIdx.x] = p.in[threadIdx.x];
  if (how == AtEnd || how == AtEndHavingTriggered) ptx::pdl_wait();
}

extern "C" __global__ void tma_before_wait(const __grid_constant__ Arguments p) {
  uint64_t* bar = new_mbarrier(512);
  if (!bug(p)) ptx::pdl_wait();
  ptx::mbar_arrive_expect(bar, 512), ptx::tma_load(ptx::shared_base(), &p.maps[0], bar, {0});
  ptx::pdl_wait(), ptx::mbar_wait(bar, 0);
}

// Writes the order in which its blocks' warps ran.
extern "C" __global__ void running_order(const __grid_constant__ Arguments p) {
  if (threadIdx.x % 32 == 0) p.out[1 + int(atomicAdd(p.out, 1))] = blockIdx.x * 4 + threadIdx.x / 32;
}

}  // namespace planted
