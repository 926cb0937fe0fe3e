// Kernels that show what an instruction did, for the forms that the calibration programs do not reach.
#include <arguments.cuh>

using ptx::Format;

// A row of `out` for each function, applied to in[thread].
extern "C" __global__ void numbers(const __grid_constant__ Arguments p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, count = gridDim.x * blockDim.x;
  const float x = p.in[i];
  const float results[] = {ptx::to_float(ptx::to_half(x)),
                           ptx::unpack_half2(ptx::pack_half2(0, x)).y,
                           ptx::to_float(ptx::to_bfloat16(x)),
                           ptx::unpack_bfloat16x2(ptx::pack_bfloat16x2(x, 0)).x,
                           ptx::round_to_tf32(x),
                           ptx::max_nan(x, 1),
                           ptx::min_nan(1, x),
                           ptx::tanh_approx(x)};
  for (int row = 0; row < 8; ++row) p.out[row * count + i] = results[row];
}

extern "C" __global__ void warp_functions(const __grid_constant__ Arguments p) {
  const int lane = threadIdx.x % 32;
  float* out = p.out + threadIdx.x;
  out[0] = __shfl_sync(~0u, lane, 3, 8);
  out[64] = __shfl_up_sync(~0u, double(lane), 2, 16);
  out[128] = __shfl_down_sync(~0u, int64_t(lane) << 40, 5) >> 40;
  out[192] = __shfl_xor_sync(lane < 16 ? 0xffffu : 0xffff0000u, float(lane), 9);
  out[256] = __popc(__ballot_sync(~0u, lane % 3 == 0)) + 100 * __any_sync(~0u, lane == 7) + __all_sync(~0u, lane != 7);
  out[320] = __syncthreads_count(threadIdx.x % 2) + 100 * __syncthreads_or(threadIdx.x == 63);
  if (threadIdx.x >= 40) return;
  __syncthreads();  // Those that have left do not hold it up.
  out[384] = ptx::elect_one();
}

// Loads the box at values[2..] (rank values[0], values[1] bytes) and writes out shared memory as it lies.
// A negative rank means im2col, with the offsets after the coordinates.
extern "C" __global__ void load_box(const __grid_constant__ Arguments p) {
  const int bytes = p.values[1], *at = p.values + 2;
  uint64_t* bar = new_mbarrier(bytes);
  void* tile = ptx::shared_base();
  const void* map = &p.maps[0];
  ptx::mbar_arrive_expect(bar, bytes);
  if (p.values[0] == 1) ptx::tma_load(tile, map, bar, {at[0]});
  if (p.values[0] == 2) ptx::tma_load(tile, map, bar, {at[0], at[1]});
  if (p.values[0] == 5) ptx::tma_load(tile, map, bar, {at[0], at[1], at[2], at[3], at[4]});
  if (p.values[0] == -5)
    ptx::tma_load_im2col_3d(tile, map, bar, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]);
  ptx::mbar_wait(bar, 0);
  for (int i = 0; i < bytes / 4; ++i) p.out[i] = shared_at<float>(0)[i];
}

extern "C" __global__ void store_box(const __grid_constant__ Arguments p) {
  for (int i = 0; i < 64; ++i) shared_at<float>(0)[i] = 1;
  ptx::fence_proxy_async();
  ptx::tma_store(&p.maps[0], ptx::shared_base(), {p.values[0], p.values[1]});
  ptx::tma_store_commit(), ptx::tma_store_wait<0>();
}

// out[64][128] = A B, through TMA tiles whose rows have values[0] bytes. A is [64][k], with k one such row.
template <Format F, bool TRANSPOSE_B, bool REGISTER_A> DEVICE void multiply_tiles(const Arguments& p) {
  const int row_bytes = p.values[0], halves = row_bytes / 2, group_bytes = 8 * row_bytes;
  unsigned char *a = ptx::shared_base(), *b = a + 8192;
  uint64_t* bar = new_mbarrier(8192 + 16384);
  if (threadIdx.x == 0) {
    ptx::mbar_arrive_expect(bar, (64 + 128) * row_bytes);
    ptx::tma_load(a, &p.maps[0], bar, {0, 0});
    if (!TRANSPOSE_B) ptx::tma_load(b, &p.maps[1], bar, {0, 0});
    for (int n = 0; TRANSPOSE_B && n < 128; n += halves) ptx::tma_load(b + n * row_bytes, &p.maps[1], bar, {n, 0});
  }
  ptx::mbar_wait(bar, 0);
  float d[64];
  for (int byte = 0; byte < row_bytes; byte += 32) {
    const uint64_t right =
        TRANSPOSE_B ? ptx::wgmma_descriptor(b + byte / 2 * row_bytes, halves * row_bytes, group_bytes, row_bytes)
                    : ptx::wgmma_descriptor(b, 16, group_bytes, row_bytes) + byte / 16;
    uint32_t fragment[4];
    const int lane = threadIdx.x % 32, offset = (threadIdx.x / 32 * 16 + lane % 16) * row_bytes + byte + lane / 16 * 16;
    ptx::ldmatrix_x4(fragment, a + (offset ^ (offset >> 3 & (row_bytes - 16))));
    ptx::wgmma_fence();
    if (REGISTER_A) ptx::wgmma_register_a<F, TRANSPOSE_B>(d, fragment, right, byte > 0);
    else ptx::wgmma<F, TRANSPOSE_B>(d, ptx::wgmma_descriptor(a + byte, 16, group_bytes, row_bytes), right, byte > 0);
    ptx::wgmma_commit(), ptx::wgmma_wait<0>();
  }
  store_accumulators(p.out, d);
}

extern "C" __global__ void multiply(const __grid_constant__ Arguments p) {
  if (p.values[1] == 0) multiply_tiles<Format::Float16, false, false>(p);
  if (p.values[1] == 1) multiply_tiles<Format::BFloat16, true, false>(p);
  if (p.values[1] == 2) multiply_tiles<Format::Float16, true, true>(p);
  if (p.values[1] == 3) multiply_tiles<Format::TFloat32, false, true>(p);
}

// out[16][8] = A B, where `in` holds A's 16 rows of 32 bytes and then B's 8 columns of 32 bytes.
extern "C" __global__ void warp_multiply(const __grid_constant__ Arguments p) {
  const int lane = threadIdx.x;
  for (int i = 2 * lane; i < 192; i += 64) ptx::cp_async_8(shared_at<float>(0) + i, p.in + i, 8);
  ptx::cp_async_commit(), ptx::cp_async_wait<0>(), __syncwarp();
  uint32_t a[4], b[2];
  ptx::ldmatrix_x4(a, ptx::shared_base() + lane % 16 * 32 + lane / 16 * 16);
  ptx::ldmatrix_x2(b, ptx::shared_base() + 512 + lane % 8 * 32 + lane / 8 % 2 * 16);
  float d[4] = {};
  p.values[0] ? ptx::mma<Format::TFloat32>(d, a, b[0], b[1]) : ptx::mma<Format::BFloat16>(d, a, b[0], b[1]);
  store_accumulators(p.out, d);
}

// Each block of a cluster sends its rank and index to the next.
extern "C" __global__ void pass_around_cluster(const __grid_constant__ Arguments p) {
  uint64_t* bar = new_mbarrier(8);
  ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
  if (threadIdx.x != 0) return;
  const int rank = ptx::cluster_rank();
  ptx::store_async_peer(shared_at<float2>(0), {float(rank), float(blockIdx.x)}, bar, (rank + 1) % p.values[0]);
  ptx::mbar_arrive_expect(bar, 8), ptx::mbar_wait(bar, 0);
  reinterpret_cast<float2*>(p.out)[blockIdx.x] = *shared_at<float2>(0);
}

// The first warp produces and the second consumes.
extern "C" __global__ void hand_over(const __grid_constant__ Arguments p) {
  if (threadIdx.x < 32) shared_at<float>(0)[threadIdx.x] = threadIdx.x, ptx::named_barrier_arrive(3, 64);
  else ptx::named_barrier(3, 64), p.out[threadIdx.x - 32] = shared_at<float>(0)[63 - threadIdx.x];
}

// Blocks publish their index, meet at a grid barrier (the counter is `in`), and read their neighbour's.
extern "C" __global__ void grid_barrier(const __grid_constant__ Arguments p) {
  auto* counter = reinterpret_cast<uint32_t*>(const_cast<float*>(p.in));
  if (threadIdx.x == 0) {
    p.out[blockIdx.x] = blockIdx.x;
    ptx::add_release(counter, 1);
    for (int spins = 0; ptx::load_acquire(counter) < gridDim.x; __nanosleep(20)) ptx::count_spin(spins);
  }
  __syncthreads();
  if (threadIdx.x == 33) p.out[gridDim.x + blockIdx.x] = __ldcg(p.out + (blockIdx.x + 1) % gridDim.x);
}

// Every thread of a 3-D grid adds values[0] to its block's element.
extern "C" __global__ void count_threads(const __grid_constant__ Arguments p) {
  atomicAdd(p.out + (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, p.values[0]);
}

// Registers go in and out as they are, so that the test alone knows their layout. `in` has 6 words for each thread of
// mma, or else the image of shared memory for wgmma: A's 64 rows and B's 8 columns, of 128 bytes each.
template <Format F> DEVICE void multiply_registers(const Arguments& p) {
  const auto* in = reinterpret_cast<const uint32_t*>(p.in);
  auto& out = reinterpret_cast<ptx::Sum<F>(*)[4]>(p.out)[threadIdx.x];
  ptx::Sum<F> d[4] = {out[0], out[1], out[2], out[3]};
  if (blockDim.x == 32) {
    const uint32_t* own = in + 6 * threadIdx.x;
    ptx::mma<F>(d, {own[0], own[1], own[2], own[3]}, own[4], own[5]);
  } else {
    for (int i = threadIdx.x; i < 72 * 32; i += 128) shared_at<uint32_t>(0)[i] = in[i];
    ptx::fence_proxy_async(), __syncthreads(), ptx::wgmma_fence();
    ptx::wgmma<F>(d, ptx::wgmma_descriptor(ptx::shared_base()), ptx::wgmma_descriptor(ptx::shared_base() + 8192), true);
    ptx::wgmma_commit(), ptx::wgmma_wait<0>();
  }
  for (int i = 0; i < 4; ++i) out[i] = d[i];
}

extern "C" __global__ void multiply_bytes(const __grid_constant__ Arguments p) {
  p.values[0] ? multiply_registers<Format::Float8>(p) : multiply_registers<Format::Int8>(p);
}
