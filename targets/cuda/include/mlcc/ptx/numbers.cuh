// Conversions between floating-point formats, and the special-function unit.
#pragma once
#include "types.cuh"

namespace ptx {

// ---- Conversions: to nearest, ties to even. `low` is the element at the lower address ----------

DEVICE float to_float(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
DEVICE float to_float(BFloat16 x) { return __uint_as_float(uint32_t(x.bits) << 16); }
DEVICE Half to_half(float x) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
#if __CUDA_ARCH__ >= 800
DEVICE BFloat16 to_bfloat16(float x) {
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
DEVICE uint32_t pack_half2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE uint32_t pack_bfloat16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
DEVICE BFloat16 to_bfloat16(float x) {
  const uint32_t bits = __float_as_uint(x);
  return {uint16_t(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
DEVICE uint32_t pack_half2(float low, float high) { return to_half(low).bits | uint32_t(to_half(high).bits) << 16; }
DEVICE uint32_t pack_bfloat16x2(float low, float high) {
  return to_bfloat16(low).bits | uint32_t(to_bfloat16(high).bits) << 16;
}
#endif
DEVICE float2 unpack_half2(uint32_t pair) {
  float2 result;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(result.x), "=f"(result.y) : "r"(pair));
  return result;
}
DEVICE float2 unpack_bfloat16x2(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}
// It saturates, and keeps NaN. Needs sm_89.
DEVICE uint16_t pack_e4m3x2(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
// Exact. Needs sm_89.
DEVICE uint32_t e4m3x2_to_half2(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
// Keeps 10 mantissa bits, to nearest with ties away from zero. The tensor cores would truncate.
DEVICE float round_to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// ---- One instruction each, good to about 2^-22. Subnormals count as zero ------------------------

DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float log2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float rsqrt_approx(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Good to 2^-11 only: enough for a 16-bit result, not for float32.
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// a * b + c on two halves each, rounded once.
DEVICE uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// NaN if either operand is, where fmaxf and fminf return the other one.
#if __CUDA_ARCH__ >= 800
DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
DEVICE float max_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
DEVICE float min_nan(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }
#endif

}  // namespace ptx
