// A warp's tensor-core instruction, and the loads and stores of its fragments.
#pragma once
#include "memory.cuh"
#include "types.cuh"

namespace ptx {

// Four (or two) 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
// r[i] holds elements [g][2q], [g][2q+1] of matrix i; with _trans, [2q][g], [2q+1][g].
DEVICE void ldmatrix_x4(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(smem_addr(row)) : "memory");
}
DEVICE void ldmatrix_x4_trans(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(smem_addr(row)) : "memory");
}
DEVICE void ldmatrix_x2(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1]) : "r"(smem_addr(row)) : "memory");
}
DEVICE void ldmatrix_x2_trans(uint32_t (&r)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1]) : "r"(smem_addr(row)) : "memory");
}
// The reverse of ldmatrix_x4. Needs sm_90.
DEVICE void stmatrix_x4(void* row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(smem_addr(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// D[16][8] += A[16][K] B[K][8], with d[i] = D[g + 8(i/2)][2q + i%2].
//   16-bit, K = 16:   a[i] = A[g + 8(i%2)][2q + 8(i/2) + {0,1}],  b_i = B[2q + 8i + {0,1}][g]
//   TFloat32, K = 8:  a[i] = A[g + 8(i%2)][q + 4(i/2)],           b_i = B[q + 4i][g]
//   8-bit, K = 32:    a[i] = A[g + 8(i%2)][4q + 16(i/2) + {0..3}], b_i = B[4q + 16i + {0..3}][g]
// In bytes all are the same. TFloat32 ignores the low 13 bits of each operand.
#if __CUDA_ARCH__ >= 800
template <Format F> DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MLCC_MMA(K, TYPE)                                                                                       \
  asm("mma.sync.aligned.m16n8" K ".row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "   \
      "{%0,%1,%2,%3};"                                                                                          \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (F == Format::Float16) MLCC_MMA("k16", "f16");
  else if constexpr (F == Format::BFloat16) MLCC_MMA("k16", "bf16");
  else if constexpr (F == Format::Float8) MLCC_MMA("k32", "e4m3");  // Needs sm_89, where its sums have 14 bits.
  else MLCC_MMA("k8", "tf32");
#undef MLCC_MMA
}

template <Format F> DEVICE void mma(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(F == Format::Int8);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#else
// Turing's instructions are half as deep, and for bytes half as high too. Their fragments are parts of those above.
template <Format F> DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(F == Format::Float16);
#pragma unroll
  for (int k = 0; k < 2; ++k)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
}

template <Format F> DEVICE void mma(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(F == Format::Int8);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));
}
#endif

}  // namespace ptx
