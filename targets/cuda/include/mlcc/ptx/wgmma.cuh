// A warpgroup's tensor-core instruction (sm_90): D[64][N] (+)= A[64][K] B[K][N], where K is 32 bytes.
// All 128 threads issue it. Warp w holds rows 16w..16w+15: d[4j + i] = D[16w + g + 8(i/2)][8j + 2q + i%2].
#pragma once
#include "memory.cuh"
#include "types.cuh"

namespace ptx {

// Describes an operand made of rows of `swizzle_bytes` (128, 64 or 32), in a tile aligned to 8 rows.
// `start` is the UNSWIZZLED address of its first element, since the hardware swizzles the final address;
// add bytes / 16 to a descriptor to move it on. Groups of 8 rows lie `stride_bytes` apart.
//   k contiguous: a row is one m or n, and `leading_bytes` is unused.
//   n contiguous: a row is one k, and the next `swizzle_bytes` of n lie `leading_bytes` on.
// With a swizzle of 0, rows are 16 bytes; `leading_bytes` steps along k and `stride_bytes` along m or n.
DEVICE uint64_t wgmma_descriptor(const void* start, uint32_t leading_bytes = 16, uint32_t stride_bytes = 1024,
                                 int swizzle_bytes = 128) {
  const uint64_t mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes == 32 ? 3 : 0;
  return (smem_addr(start) & 0x3ffff) >> 4 | uint64_t(leading_bytes >> 4) << 16 | uint64_t(stride_bytes >> 4) << 32 |
         mode << 62;
}

// Before the first wgmma, and whenever ordinary code has touched its registers since the last.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Emits nothing. Stops the compiler from moving uses of `d` across a wgmma_fence or wgmma_wait.
template <int COUNT> DEVICE void pin_registers(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int COUNT> DEVICE void pin_registers(int (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

// The parts of the instruction's text that depend on the format, spliced in by the "C" constraint.
template <Format F, bool TRANSPOSE_B> struct WgmmaText;
#define MLCC_WGMMA_TEXT(F, TRANSPOSE_B, TYPES, SHARED_A_FLAGS, REGISTER_A_FLAGS)                          \
  template <> struct WgmmaText<Format::F, TRANSPOSE_B> {                                                  \
    static constexpr char types[] = TYPES, shared_a[] = SHARED_A_FLAGS, register_a[] = REGISTER_A_FLAGS;  \
  };
MLCC_WGMMA_TEXT(Float16, false, "k16.f32.f16.f16", ", 1, 1, 0, 0", ", 1, 1, 0")
MLCC_WGMMA_TEXT(Float16, true, "k16.f32.f16.f16", ", 1, 1, 0, 1", ", 1, 1, 1")
MLCC_WGMMA_TEXT(BFloat16, false, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", ", 1, 1, 0")
MLCC_WGMMA_TEXT(BFloat16, true, "k16.f32.bf16.bf16", ", 1, 1, 0, 1", ", 1, 1, 1")
MLCC_WGMMA_TEXT(TFloat32, false, "k8.f32.tf32.tf32", ", 1, 1", ", 1, 1")  // It has no transposed form.
MLCC_WGMMA_TEXT(Float8, false, "k32.f32.e4m3.e4m3", ", 1, 1", ", 1, 1")  // Nor have these. Its sums have 14 bits.
MLCC_WGMMA_TEXT(Int8, false, "k32.s32.u8.s8", "", "")  // Above 32, N is a multiple of 16.
#undef MLCC_WGMMA_TEXT

// MLCC_SLOTS_n and MLCC_SUMS_n spell out the n / 2 accumulators of an instruction n wide.
#define MLCC_SLOTS_8 "%0,%1,%2,%3"
#define MLCC_SLOTS_16 MLCC_SLOTS_8 ",%4,%5,%6,%7"
#define MLCC_SLOTS_24 MLCC_SLOTS_16 ",%8,%9,%10,%11"
#define MLCC_SLOTS_32 MLCC_SLOTS_24 ",%12,%13,%14,%15"
#define MLCC_SLOTS_40 MLCC_SLOTS_32 ",%16,%17,%18,%19"
#define MLCC_SLOTS_48 MLCC_SLOTS_40 ",%20,%21,%22,%23"
#define MLCC_SLOTS_64 MLCC_SLOTS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MLCC_SLOTS_80 MLCC_SLOTS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MLCC_SLOTS_96 MLCC_SLOTS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MLCC_SLOTS_112 MLCC_SLOTS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MLCC_SLOTS_128 MLCC_SLOTS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MLCC_SLOTS_144 MLCC_SLOTS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MLCC_SLOTS_160 MLCC_SLOTS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MLCC_SLOTS_176 MLCC_SLOTS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MLCC_SLOTS_192 MLCC_SLOTS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MLCC_SLOTS_208 MLCC_SLOTS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define MLCC_SLOTS_224 MLCC_SLOTS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define MLCC_SLOTS_256 MLCC_SLOTS_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define MLCC_SUMS_8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define MLCC_SUMS_16(C, i) MLCC_SUMS_8(C, i), MLCC_SUMS_8(C, i + 4)
#define MLCC_SUMS_24(C, i) MLCC_SUMS_16(C, i), MLCC_SUMS_8(C, i + 8)
#define MLCC_SUMS_32(C, i) MLCC_SUMS_16(C, i), MLCC_SUMS_16(C, i + 8)
#define MLCC_SUMS_40(C, i) MLCC_SUMS_32(C, i), MLCC_SUMS_8(C, i + 16)
#define MLCC_SUMS_48(C, i) MLCC_SUMS_32(C, i), MLCC_SUMS_16(C, i + 16)
#define MLCC_SUMS_64(C, i) MLCC_SUMS_32(C, i), MLCC_SUMS_32(C, i + 16)
#define MLCC_SUMS_80(C, i) MLCC_SUMS_64(C, i), MLCC_SUMS_16(C, i + 32)
#define MLCC_SUMS_96(C, i) MLCC_SUMS_64(C, i), MLCC_SUMS_32(C, i + 32)
#define MLCC_SUMS_112(C, i) MLCC_SUMS_64(C, i), MLCC_SUMS_48(C, i + 32)
#define MLCC_SUMS_128(C, i) MLCC_SUMS_64(C, i), MLCC_SUMS_64(C, i + 32)
#define MLCC_SUMS_144(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_16(C, i + 64)
#define MLCC_SUMS_160(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_32(C, i + 64)
#define MLCC_SUMS_176(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_48(C, i + 64)
#define MLCC_SUMS_192(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_64(C, i + 64)
#define MLCC_SUMS_208(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_80(C, i + 64)
#define MLCC_SUMS_224(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_96(C, i + 64)
#define MLCC_SUMS_256(C, i) MLCC_SUMS_128(C, i), MLCC_SUMS_128(C, i + 64)

// Both operands in shared memory: A as [m][k], and B as [n][k] or, transposed, as [k][n].
// N is 2 * COUNT. TFloat32 ignores the low 13 bits of each operand.
#define MLCC_WGMMA(C, N, A, B, ACCUMULATE, TYPES, FLAGS)                                                      \
  if constexpr (2 * COUNT == N)                                                                               \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0; wgmma.mma_async.sync.aligned.m64n" #N    \
                 "%" #TYPES " {" MLCC_SLOTS_##N "}, %" #A ", %" #B ", p%" #FLAGS ";}"                         \
                 : MLCC_SUMS_##N(C, 0)                                                                        \
                 : "l"(a), "l"(b), "r"(int(accumulate)), "C"(Text::types), "C"(Text::shared_a) : "memory");   \
  else
#define MLCC_WGMMA_OF(SUM, C)                                                                    \
  template <Format F, bool TRANSPOSE_B = false, int COUNT>                                       \
  DEVICE void wgmma(SUM (&d)[COUNT], uint64_t a, uint64_t b, bool accumulate) {                  \
    using Text = WgmmaText<F, TRANSPOSE_B>;                                                      \
    MLCC_WGMMA(C, 8, 4, 5, 6, 7, 8) MLCC_WGMMA(C, 16, 8, 9, 10, 11, 12)                          \
    MLCC_WGMMA(C, 24, 12, 13, 14, 15, 16) MLCC_WGMMA(C, 32, 16, 17, 18, 19, 20)                  \
    MLCC_WGMMA(C, 40, 20, 21, 22, 23, 24) MLCC_WGMMA(C, 48, 24, 25, 26, 27, 28)                  \
    MLCC_WGMMA(C, 64, 32, 33, 34, 35, 36) MLCC_WGMMA(C, 80, 40, 41, 42, 43, 44)                  \
    MLCC_WGMMA(C, 96, 48, 49, 50, 51, 52) MLCC_WGMMA(C, 112, 56, 57, 58, 59, 60)                 \
    MLCC_WGMMA(C, 128, 64, 65, 66, 67, 68) MLCC_WGMMA(C, 144, 72, 73, 74, 75, 76)                \
    MLCC_WGMMA(C, 160, 80, 81, 82, 83, 84) MLCC_WGMMA(C, 176, 88, 89, 90, 91, 92)                \
    MLCC_WGMMA(C, 192, 96, 97, 98, 99, 100) MLCC_WGMMA(C, 208, 104, 105, 106, 107, 108)          \
    MLCC_WGMMA(C, 224, 112, 113, 114, 115, 116) MLCC_WGMMA(C, 256, 128, 129, 130, 131, 132)      \
    static_assert(COUNT == 0, "no wgmma of this width is spelled out");                          \
  }
MLCC_WGMMA_OF(float, "+f")
MLCC_WGMMA_OF(int, "+r")
#undef MLCC_WGMMA_OF
#undef MLCC_WGMMA

// The same with A in registers, each warp's 16 rows laid out as for mma. `a` must stay untouched until
// wgmma_wait.
template <Format F, bool TRANSPOSE_B = false, int COUNT>
DEVICE void wgmma_register_a(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  using Text = WgmmaText<F, TRANSPOSE_B>;
#define MLCC_WGMMA(N, A, B, ACCUMULATE, TYPES, FLAGS)                                                      \
  if constexpr (2 * COUNT == N)                                                                            \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
                 "%" #TYPES " {" MLCC_SLOTS_##N "}, {" A "}, %" #B ", p%" #FLAGS ";}"                    \
                 : MLCC_SUMS_##N("+f", 0)                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)),               \
                   "C"(Text::types), "C"(Text::register_a)                                                 \
                 : "memory");                                                                              \
  else
  MLCC_WGMMA(16, "%8,%9,%10,%11", 12, 13, 14, 15) MLCC_WGMMA(32, "%16,%17,%18,%19", 20, 21, 22, 23)
  MLCC_WGMMA(48, "%24,%25,%26,%27", 28, 29, 30, 31) MLCC_WGMMA(64, "%32,%33,%34,%35", 36, 37, 38, 39)
  MLCC_WGMMA(80, "%40,%41,%42,%43", 44, 45, 46, 47) MLCC_WGMMA(96, "%48,%49,%50,%51", 52, 53, 54, 55)
  MLCC_WGMMA(112, "%56,%57,%58,%59", 60, 61, 62, 63) MLCC_WGMMA(128, "%64,%65,%66,%67", 68, 69, 70, 71)
  static_assert(COUNT == 0, "no wgmma of this width is spelled out");
#undef MLCC_WGMMA
}

}  // namespace ptx
