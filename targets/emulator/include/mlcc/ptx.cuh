// The host twin of every PTX wrapper. The real header, whose guard this one takes, gives their meaning.
#ifndef MLCC_PTX_CUH
#define MLCC_PTX_CUH
#include <emulator/language.h>

#define DEVICE inline

namespace ptx {

// ---- Numbers ------------------------------------------------------------------------------------

MLCC_INLINE float to_float(Half x) { return emulator::from_half(x.bits); }
MLCC_INLINE float to_float(BFloat16 x) { return emulator::from_bfloat16(x.bits); }
MLCC_INLINE Half to_half(float x) { return {emulator::half_bits(x)}; }
MLCC_INLINE BFloat16 to_bfloat16(float x) { return {emulator::bfloat16_bits(x)}; }
inline uint32_t pack_half2(float low, float high) { return to_half(low).bits | uint32_t(to_half(high).bits) << 16; }
inline uint32_t pack_bfloat16x2(float low, float high) {
  return to_bfloat16(low).bits | uint32_t(to_bfloat16(high).bits) << 16;
}
inline float2 unpack_half2(uint32_t pair) { return {emulator::from_half(pair), emulator::from_half(pair >> 16)}; }
inline float2 unpack_bfloat16x2(uint32_t pair) {
  return {emulator::from_bfloat16(pair), emulator::from_bfloat16(pair >> 16)};
}
inline uint16_t pack_e4m3x2(float low, float high) { return emulator::e4m3_bits(low) | emulator::e4m3_bits(high) << 8; }
inline uint32_t e4m3x2_to_half2(uint16_t pair) {
  return pack_half2(emulator::from_e4m3(pair), emulator::from_e4m3(pair >> 8));
}
// A double holds the result all but exactly. Rounding it to odd on the way keeps the two roundings from adding up.
inline uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  auto fma = [&](int shift) {
    using emulator::from_half;
    const double exact = double(from_half(a >> shift)) * from_half(b >> shift) + from_half(c >> shift);
    const uint64_t bits = emulator::bit_cast<uint64_t>(exact), dropped = (uint64_t(1) << 29) - 1;
    return float(emulator::bit_cast<double>(bits & dropped ? (bits & ~dropped) | (dropped + 1) : bits));
  };
  return pack_half2(fma(0), fma(16));
}
inline float round_to_tf32(float x) { return __uint_as_float(emulator::rounded_tf32(__float_as_uint(x))); }

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float exp2_approx(float x) { return flush_subnormal(emulator::approximate_exp2(x)); }
inline float log2_approx(float x) { return emulator::approximate_log2(flush_subnormal(x)); }
inline float reciprocal_approx(float x) {
  return flush_subnormal(emulator::approximate_reciprocal(flush_subnormal(x)));
}
inline float rsqrt_approx(float x) { return rsqrtf(flush_subnormal(x)); }
// Rounding to 11 significant bits errs by up to 2^-11, the bound that PTX states for the instruction.
inline float tanh_approx(float x) { return round_to_tf32(tanhf(x)); }
MLCC_INLINE float max_nan(float a, float b) { return a > b || a != a ? a : b; }
MLCC_INLINE float min_nan(float a, float b) { return a < b || a != a ? a : b; }

// ---- Memory -------------------------------------------------------------------------------------

using emulator::shared_base;
inline uint32_t smem_addr(const void* p) { return emulator::shared_address(p); }

inline void add_release(uint32_t* p, uint32_t v) { atomicAdd(p, v); }
inline void store_relaxed(uint32_t* p, uint32_t v) { atomicExch(p, v); }
// These loads are how a kernel polls, so each lets the other warps run first.
inline uint32_t load_acquire(const uint32_t* p) { return emulator::yield(), emulator::atomic_load(p, 4); }
inline uint4 load_relaxed(const uint4* p) {
  emulator::yield();
  auto word = [](const uint32_t& at) { return uint32_t(emulator::atomic_load(&at, 4)); };
  return {word(p->x), word(p->y), word(p->z), word(p->w)};
}
inline void fence_acquire() {}
inline void prefetch_l2(const void*) {}
inline void bulk_prefetch_l2(const void* p, uint32_t bytes) { emulator::bulk_prefetch(p, bytes); }

inline void cp_async_4(void* dst, const void* src, int bytes) { emulator::cp_async(dst, src, 4, bytes); }
inline void cp_async_8(void* dst, const void* src, int bytes) { emulator::cp_async(dst, src, 8, bytes); }
inline void cp_async_16(void* dst, const void* src, int bytes) { emulator::cp_async(dst, src, 16, bytes); }
using emulator::cp_async_commit;
template <int PENDING> void cp_async_wait() { emulator::cp_async_wait(PENDING); }

// ---- Barriers -----------------------------------------------------------------------------------

inline unsigned fresh_thread_index() { return threadIdx.x; }
inline bool elect_one() { return __ffs(emulator::ballot(~0u, true)) - 1 == emulator::lane_index(); }
inline void named_barrier(int id, int threads) { emulator::block_barrier(id, threads, false); }
inline bool named_barrier_or(int id, int threads, bool vote) { return emulator::block_barrier(id, threads, vote); }
inline void named_barrier_arrive(int id, int threads) { emulator::block_barrier_arrive(id, threads); }
template <int REGISTERS> void shrink_registers() {}
template <int REGISTERS> void grow_registers() {}
inline void count_spin(int& spins) {
  if (++spins == 1 << 21) emulator::trap("deadlock: a spin-wait did not end");
  emulator::yield();
}

using emulator::pdl_launch_dependents;
using emulator::pdl_wait;

inline void mbar_init(uint64_t* bar, int arrivals) { emulator::mbarrier_init(bar, arrivals); }
inline void mbar_invalidate(uint64_t* bar) { emulator::mbarrier_invalidate(bar); }
inline void mbar_init_fence() {}
inline void mbar_arrive(uint64_t* bar) { emulator::mbarrier_arrive(bar, emulator::OWN_BLOCK, 0); }
inline void mbar_arrive_expect(uint64_t* bar, uint32_t bytes) {
  emulator::mbarrier_arrive(bar, emulator::OWN_BLOCK, bytes);
}
inline bool mbar_try_wait(uint64_t* bar, uint32_t parity) { return emulator::mbarrier_try_wait(bar, parity); }
inline void mbar_wait(uint64_t* bar, uint32_t parity) { emulator::mbarrier_wait(bar, parity); }
inline void mbar_await(uint64_t* bar, uint32_t parity) { mbar_wait(bar, parity); }

using emulator::cluster_arrive;
using emulator::cluster_rank;
using emulator::cluster_wait;
inline void cluster_arrive_relaxed() { cluster_arrive(); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }
inline void mbar_arrive_peer(uint64_t* bar, int rank) { emulator::mbarrier_arrive(bar, rank, 0); }
inline void store_async_peer(float4* dst, float4 v, uint64_t* bar, int rank) {
  emulator::store_to_peer(dst, &v, sizeof v, bar, rank);
}
inline void store_async_peer(float2* dst, float2 v, uint64_t* bar, int rank) {
  emulator::store_to_peer(dst, &v, sizeof v, bar, rank);
}

// ---- TMA ----------------------------------------------------------------------------------------

inline void prefetch_tensor_map(const void*) {}
inline void acquire_tensor_map(const void*) {}
template <int RANK> void tma_prefetch(const void* map, const int (&coordinates)[RANK]) {
  emulator::tma_prefetch({map, RANK, coordinates, nullptr});
}
template <int RANK> void tma_load(void* dst, const void* map, uint64_t* bar, const int (&coordinates)[RANK]) {
  emulator::tma_load(dst, {map, RANK, coordinates, nullptr}, bar, 0);
}
template <int RANK>
void tma_load_multicast(void* dst, const void* map, uint64_t* bar, const int (&coordinates)[RANK], uint16_t ranks) {
  if (ranks) emulator::tma_load(dst, {map, RANK, coordinates, nullptr}, bar, ranks);
}
template <int RANK> void tma_store(const void* map, const void* src, const int (&coordinates)[RANK]) {
  emulator::tma_store({map, RANK, coordinates, nullptr}, src);
}
inline void tma_load_im2col(void* dst, const void* map, uint64_t* bar, int c, int w, int h, int n, uint16_t dw,
                            uint16_t dh) {
  const int coordinates[] = {c, w, h, n};
  const uint16_t offsets[] = {dw, dh};
  emulator::tma_load(dst, {map, 4, coordinates, offsets}, bar, 0);
}
inline void tma_load_im2col_3d(void* dst, const void* map, uint64_t* bar, int c, int w, int h, int d, int n,
                               uint16_t dw, uint16_t dh, uint16_t dd) {
  const int coordinates[] = {c, w, h, d, n};
  const uint16_t offsets[] = {dw, dh, dd};
  emulator::tma_load(dst, {map, 5, coordinates, offsets}, bar, 0);
}
using emulator::bulk_load;
inline void bulk_load_streaming(void* dst, const void* src, uint32_t bytes, uint64_t* bar) {
  emulator::bulk_load(dst, src, bytes, bar);
}
inline void fence_proxy_async() {}
inline void fence_proxy_async_global() {}
using emulator::tma_store_commit;
template <int PENDING> void tma_store_wait_read() { emulator::tma_store_wait(PENDING, false); }
template <int PENDING> void tma_store_wait() { emulator::tma_store_wait(PENDING, true); }

// ---- Tensor cores -------------------------------------------------------------------------------

inline void ldmatrix_x4(uint32_t (&r)[4], const void* row) { emulator::load_matrices(r, 4, row, false); }
inline void ldmatrix_x4_trans(uint32_t (&r)[4], const void* row) { emulator::load_matrices(r, 4, row, true); }
inline void ldmatrix_x2(uint32_t (&r)[2], const void* row) { emulator::load_matrices(r, 2, row, false); }
inline void ldmatrix_x2_trans(uint32_t (&r)[2], const void* row) { emulator::load_matrices(r, 2, row, true); }
inline void stmatrix_x4(void* row, const uint32_t (&r)[4]) { emulator::store_matrices(row, r); }
template <Format F> void mma(Sum<F> (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(F, d, a, b0, b1);
}

inline uint64_t wgmma_descriptor(const void* start, uint32_t leading_bytes = 16, uint32_t stride_bytes = 1024,
                                 int swizzle_bytes = 128) {
  const uint64_t mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes == 32 ? 3 : 0;
  return (smem_addr(start) & 0x3ffff) >> 4 | uint64_t(leading_bytes >> 4) << 16 | uint64_t(stride_bytes >> 4) << 32 |
         mode << 62;
}
inline void wgmma_fence() {}
using emulator::wgmma_commit;
template <int PENDING> void wgmma_wait() { emulator::wgmma_wait(PENDING); }
template <class Sum, int COUNT> void pin_registers(Sum (&)[COUNT]) {}

template <Format F, bool TRANSPOSE_B, int COUNT> constexpr emulator::WgmmaShape wgmma_shape() {
  static_assert(COUNT % 4 == 0 && COUNT <= 128, "N is a multiple of 8, up to 256");
  static_assert(F != Format::Int8 || COUNT <= 16 || COUNT % 8 == 0, "above 32, an integer N is a multiple of 16");
  static_assert(ELEMENT_BYTES<F> == 2 || !TRANSPOSE_B, "only 16-bit formats have a transposed form");
  return {F, 2 * COUNT, TRANSPOSE_B};
}
template <Format F, bool TRANSPOSE_B = false, int COUNT>
void wgmma(Sum<F> (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate) {
  emulator::wgmma(wgmma_shape<F, TRANSPOSE_B, COUNT>(), reinterpret_cast<float*>(d), nullptr, a, b, accumulate);
}
template <Format F, bool TRANSPOSE_B = false, int COUNT>
void wgmma_register_a(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  emulator::wgmma(wgmma_shape<F, TRANSPOSE_B, COUNT>(), d, a, 0, b, accumulate);
}

}  // namespace ptx
#endif
