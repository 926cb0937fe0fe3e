// CUDA's math library and arithmetic intrinsics. The C library's functions are declared here by hand,
// because <cmath> takes longer to parse than most kernels take to compile.
#pragma once
#include <limits.h>
#include <stddef.h>

#include "formats.h"

#ifndef INFINITY
#define INFINITY (__builtin_inff())
#define NAN (__builtin_nanf(""))
#endif

extern "C" {
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}

namespace emulator {
template <class T> struct OnlyFloat {};
template <> struct OnlyFloat<float> { using Type = float; };
}  // namespace emulator

// The float overloads are templates, so that they give way to <cmath>'s if a kernel includes it.
#define MLCC_UNARY(name)                     \
  extern "C" float name##f(float) noexcept;  \
  extern "C" double name(double) noexcept;   \
  template <class T> typename emulator::OnlyFloat<T>::Type name(T x) { return name##f(x); }
#define MLCC_BINARY(name)                           \
  extern "C" float name##f(float, float) noexcept;  \
  extern "C" double name(double, double) noexcept;  \
  template <class T> typename emulator::OnlyFloat<T>::Type name(T x, T y) { return name##f(x, y); }
MLCC_UNARY(acos) MLCC_UNARY(acosh) MLCC_UNARY(asin) MLCC_UNARY(asinh) MLCC_UNARY(atan) MLCC_UNARY(atanh)
MLCC_UNARY(cbrt) MLCC_UNARY(ceil) MLCC_UNARY(cos) MLCC_UNARY(cosh) MLCC_UNARY(erf) MLCC_UNARY(erfc)
MLCC_UNARY(exp) MLCC_UNARY(exp10) MLCC_UNARY(exp2) MLCC_UNARY(expm1) MLCC_UNARY(fabs) MLCC_UNARY(floor)
MLCC_UNARY(lgamma) MLCC_UNARY(log) MLCC_UNARY(log10) MLCC_UNARY(log1p) MLCC_UNARY(log2) MLCC_UNARY(nearbyint)
MLCC_UNARY(rint) MLCC_UNARY(round) MLCC_UNARY(sin) MLCC_UNARY(sinh) MLCC_UNARY(sqrt) MLCC_UNARY(tan)
MLCC_UNARY(tanh) MLCC_UNARY(tgamma) MLCC_UNARY(trunc)
MLCC_BINARY(atan2) MLCC_BINARY(copysign) MLCC_BINARY(fmax) MLCC_BINARY(fmin) MLCC_BINARY(fmod) MLCC_BINARY(hypot)
MLCC_BINARY(nextafter) MLCC_BINARY(pow) MLCC_BINARY(remainder)
#undef MLCC_UNARY
#undef MLCC_BINARY
extern "C" {
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
float ldexpf(float, int) noexcept;
double ldexp(double, int) noexcept;
long long llabs(long long) noexcept;
}
template <class T> typename emulator::OnlyFloat<T>::Type fma(T a, T b, T c) { return fmaf(a, b, c); }

template <class T> MLCC_INLINE bool isnan(T x) { return __builtin_isnan(x); }
template <class T> MLCC_INLINE bool isinf(T x) { return __builtin_isinf(x); }
template <class T> MLCC_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> MLCC_INLINE bool signbit(T x) { return __builtin_signbit(x); }
template <class T> MLCC_INLINE auto abs(T x) { return x <= 0 ? 0 - x : x; }
// A NaN gives way to the other operand, as in fminf and fmaxf.
template <class A, class B, class C = decltype(A() + B())> MLCC_INLINE C min(A a, B b) {
  return C(a) < C(b) || b != b ? C(a) : C(b);
}
template <class A, class B, class C = decltype(A() + B())> MLCC_INLINE C max(A a, B b) {
  return C(a) > C(b) || b != b ? C(a) : C(b);
}

// ---- Approximate instructions -------------------------------------------------------------------
// Each errs by as much as NVIDIA's manuals allow, so that a kernel which needs its last bits fails here too.

namespace emulator {

// A number from -most to most that is always the same for one operand.
MLCC_INLINE int error_for(float operand, int most) {
  const uint32_t hash = bit_cast<uint32_t>(operand) * 0x9e3779b1u >> 16;
  return int(hash * (2 * most + 1) >> 16) - most;
}

// Zero, subnormals, powers of two, infinity and NaN stay as they are, and no result leaves its binade.
MLCC_INLINE float off_by_ulps(float result, int ulps) {
  const uint32_t bits = bit_cast<uint32_t>(result), moved = bits + ulps;
  const bool is_ordinary = (bits & 0x7fffff) != 0 && (bits >> 23 & 0xff) - 1 < 0xfe;
  return is_ordinary && moved >> 23 == bits >> 23 ? bit_cast<float>(moved) : result;
}

MLCC_INLINE float approximate_exp2(float x) { return off_by_ulps(exp2(double(x)), error_for(x, 2)); }
MLCC_INLINE float approximate_reciprocal(float x) { return off_by_ulps(1 / x, error_for(x, 1)); }

// Near 1 the error is absolute: up to 2^-22.
inline float approximate_log2(float x) {
  const bool is_near_one = x > 0.5f && x < 2 && x != 1;
  return is_near_one ? log2f(x) + error_for(x, 3) * 0x1p-24f : off_by_ulps(log2f(x), error_for(x, 1));
}

// The hardware takes an angle in turns, as a float, so a large one has lost its low bits. The error is absolute.
inline float approximate_wave(double (*wave)(double), float x) {
  const float turns = x * 0.159154943f;
  return wave(turns * 6.283185307179586) + (x == 0 ? 0 : error_for(x, 1) * 0x1p-24);
}

}  // namespace emulator

// C linkage, to agree with the C libraries that declare functions of these names too.
extern "C" {
MLCC_INLINE double rsqrt(double x) noexcept { return 1 / sqrt(x); }
MLCC_INLINE float rsqrtf(float x) noexcept { return emulator::off_by_ulps(rsqrt(x), emulator::error_for(x, 2)); }
MLCC_INLINE float cospif(float x) noexcept { return cos(3.141592653589793 * x); }
MLCC_INLINE float sinpif(float x) noexcept { return sin(3.141592653589793 * x); }
MLCC_INLINE float __expf(float x) noexcept { return emulator::approximate_exp2(x * 1.44269504f); }
MLCC_INLINE float __logf(float x) noexcept { return emulator::approximate_log2(x) * 0.693147181f; }
MLCC_INLINE float __log2f(float x) noexcept { return emulator::approximate_log2(x); }
MLCC_INLINE float __sinf(float x) noexcept { return emulator::approximate_wave(sin, x); }
MLCC_INLINE float __cosf(float x) noexcept { return emulator::approximate_wave(cos, x); }
MLCC_INLINE float __powf(float x, float y) noexcept { return emulator::approximate_exp2(y * __log2f(x)); }
}

// The hardware multiplies by a reciprocal, which is flushed to zero beyond 2^126 and exact for a power of two.
MLCC_INLINE float __fdividef(float a, float b) {
  if (fabsf(b) > 0x1p126f) return a * copysignf(0, b);
  return emulator::off_by_ulps(a * (1 / b), emulator::bit_cast<uint32_t>(b) << 9 ? emulator::error_for(b, 1) : 0);
}

// ---- Floating-point intrinsics ------------------------------------------------------------------

MLCC_INLINE float __frcp_rn(float x) { return 1 / x; }
MLCC_INLINE float __fsqrt_rn(float x) { return sqrtf(x); }
MLCC_INLINE float __frsqrt_rn(float x) { return rsqrt(x); }
MLCC_INLINE float __fdiv_rn(float a, float b) { return a / b; }
MLCC_INLINE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
// Spelled as fused operations, so that the compiler cannot fuse them with their neighbours.
MLCC_INLINE float __fmul_rn(float a, float b) { return fmaf(a, b, -0.f); }
MLCC_INLINE double __dmul_rn(double a, double b) { return fma(a, b, -0.); }
MLCC_INLINE float __fadd_rn(float a, float b) { return fmaf(a, 1, b); }
MLCC_INLINE float __fsub_rn(float a, float b) { return fmaf(b, -1, a); }
MLCC_INLINE float __saturatef(float x) { return min(max(x, 0.f), 1.f); }

MLCC_INLINE unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
MLCC_INLINE int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
MLCC_INLINE float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
MLCC_INLINE float __int_as_float(int x) { return emulator::bit_cast<float>(x); }
MLCC_INLINE long long __double_as_longlong(double x) { return emulator::bit_cast<long long>(x); }
MLCC_INLINE double __longlong_as_double(long long x) { return emulator::bit_cast<double>(x); }

// Unlike a cast on the host, these saturate.
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? INT_MAX : x <= -0x1p31f ? INT_MIN : int(x); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline long long __double2ll_rz(double x) { return x >= 0x1p63 ? LLONG_MAX : x > -0x1p63 ? (long long)x : LLONG_MIN; }
inline long long __float2ll_rz(float x) { return __double2ll_rz(x); }

// ---- Integer intrinsics -------------------------------------------------------------------------

MLCC_INLINE unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
MLCC_INLINE int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
MLCC_INLINE unsigned long long __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
MLCC_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
MLCC_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
MLCC_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
MLCC_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
MLCC_INLINE int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
