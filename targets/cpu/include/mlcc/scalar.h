// Index arithmetic, and a function for each of the IR's primitives (mlcc/ir/primitives.py) on one element.
#pragma once
#include <mlcc/vector.h>

namespace mlcc {

// ---- Indices, in the type that their bounds need. Divisors are positive; unsigned division is the cheaper one. ----

#define MLCC_INDEX_FUNCTIONS(Int, Unsigned)                                                               \
  INLINE constexpr Int min(Int a, Int b) { return b < a ? b : a; }                                        \
  INLINE constexpr Int max(Int a, Int b) { return a < b ? b : a; }                                        \
  INLINE constexpr Int quotient(Int top, Int bottom) { return Unsigned(top) / Unsigned(bottom); }         \
  INLINE constexpr Int remainder_of(Int top, Int bottom) { return Unsigned(top) % Unsigned(bottom); }     \
  INLINE constexpr Int ceil_divide(Int top, Int bottom) { return (Unsigned(top) + bottom - 1) / bottom; } \
  INLINE constexpr Int signed_quotient(Int top, Int bottom) { return top / bottom - (top % bottom < 0); } \
  INLINE constexpr Int signed_remainder_of(Int top, Int bottom) {                                         \
    return top - signed_quotient(top, bottom) * bottom;                                                   \
  }                                                                                                       \
  /* An index from data: whatever it holds, the access stays inside its tensor. */                        \
  INLINE Int wrap_and_clamp(int64_t index, Int extent) {                                                  \
    const int64_t position = index < 0 ? index + extent : index;                                          \
    return position < 0 ? 0 : position < extent ? position : max(extent - 1, 0);                          \
  }

MLCC_INDEX_FUNCTIONS(int, unsigned)
namespace wide {
MLCC_INDEX_FUNCTIONS(int64_t, uint64_t)
INLINE constexpr int lanes_within(int64_t remaining, int width) { return max(min(remaining, width), 0); }
}  // namespace wide

INLINE constexpr float infinity() { return __builtin_inff(); }
INLINE constexpr float not_a_number() { return __builtin_nanf(""); }

// Hides where a value came from, so that the operation that made it is not fused into the next.
template <class T> INLINE T rounded(T value) {
  asm("" : "+m"(value));
  return value;
}

// Integers wrap around, since kernels are compiled with -fwrapv, and never trap.
namespace math {

template <class T> constexpr bool IS_FLOAT = __is_same(T, float) || __is_same(T, double);

template <class T> INLINE T add(T a, T b) { return T(a + b); }
template <class T> INLINE T subtract(T a, T b) { return T(a - b); }
template <class T> INLINE T multiply(T a, T b) { return T(a * b); }
template <class T> INLINE T unfused_multiply(T a, T b) { return rounded(a * b); }
template <class T> INLINE T negate(T x) { return T(-x); }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T abs(T x) { return x < 0 ? negate(x) : x; }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> INLINE bool is_nan(T x) { return x != x; }
template <class T> INLINE T bit_and(T a, T b) { return a & b; }
template <class T> INLINE T bit_or(T a, T b) { return a | b; }
template <class T> INLINE T bit_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T bit_not(T x) { return T(~x); }
INLINE bool bit_not(bool x) { return !x; }

template <class T> INLINE bool is_minus_one(T x) { return x < 0 && x == T(-1); }
template <class T> INLINE T divide(T a, T b) {
  if constexpr (IS_FLOAT<T>) return a / b;
  else return b == 0 ? 0 : is_minus_one(b) ? negate(a) : T(a / b);
}
template <class T> INLINE T remainder(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : T(a % b); }

template <class T> INLINE T power(T base, T exponent) {
  if (exponent < 0 && abs(base) != 1) return 0;
  T result = 1;
  for (; exponent != 0; exponent /= 2, base = multiply(base, base))
    result = exponent % 2 ? multiply(result, base) : result;
  return result;
}

template <class T> INLINE bool shifts_all_out(T by) { return uint64_t(by) >= 8 * sizeof(T); }
template <class T> INLINE T shift_left(T x, T by) { return shifts_all_out(by) ? 0 : T(uint64_t(x) << by); }
template <class T> INLINE T shift_right(T x, T by) { return shifts_all_out(by) ? T(-(x < 0)) : T(x >> by); }

template <class To, class From> INLINE To cast(From x) {
  constexpr bool WRAPS = IS_FLOAT<From> && sizeof(To) < 4 && !__is_same(To, bool);  // As NumPy's conversion does.
  if constexpr (WRAPS) return To(int(x));
  else return To(x);
}

#define FROM_C_LIBRARY(name, function)                                \
  INLINE float name(float x) { return __builtin_##function##f(x); }   \
  INLINE double name(double x) { return __builtin_##function(x); }
FROM_C_LIBRARY(abs, fabs) FROM_C_LIBRARY(floor, floor) FROM_C_LIBRARY(ceil, ceil) FROM_C_LIBRARY(round, rint)
FROM_C_LIBRARY(sqrt, sqrt) FROM_C_LIBRARY(exp, exp) FROM_C_LIBRARY(expm1, expm1) FROM_C_LIBRARY(log, log)
FROM_C_LIBRARY(log1p, log1p) FROM_C_LIBRARY(erf, erf) FROM_C_LIBRARY(sin, sin) FROM_C_LIBRARY(cos, cos)
FROM_C_LIBRARY(tan, tan) FROM_C_LIBRARY(asin, asin) FROM_C_LIBRARY(acos, acos) FROM_C_LIBRARY(atan, atan)
FROM_C_LIBRARY(sinh, sinh) FROM_C_LIBRARY(cosh, cosh) FROM_C_LIBRARY(tanh, tanh) FROM_C_LIBRARY(asinh, asinh)
FROM_C_LIBRARY(acosh, acosh) FROM_C_LIBRARY(atanh, atanh)
#undef FROM_C_LIBRARY

INLINE float remainder(float a, float b) { return __builtin_fmodf(a, b); }
INLINE double remainder(double a, double b) { return __builtin_fmod(a, b); }
INLINE float power(float a, float b) { return __builtin_powf(a, b); }
INLINE double power(double a, double b) { return __builtin_pow(a, b); }
template <class T> INLINE T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

INLINE float round_to_float16(float x) { return widen(narrow(splat(x), Half()), Half())[0]; }
INLINE float round_to_bfloat16(float x) { return widen(narrow(splat(x), BFloat16()), BFloat16())[0]; }
INLINE float round_to_float8_e4m3fn(float x) { return round_to(splat(x), Float8E4M3())[0]; }
INLINE float round_to_float8_e5m2(float x) { return round_to(splat(x), Float8E5M2())[0]; }
INLINE int32_t nearest_integer(float x) { return bit_cast<int32_t>(x + 0x1.8p23f) - bit_cast<int32_t>(0x1.8p23f); }
INLINE int32_t to_bits(float x) { return bit_cast<int32_t>(x); }
INLINE int64_t to_bits(double x) { return bit_cast<int64_t>(x); }
INLINE float from_bits(int32_t x) { return bit_cast<float>(x); }
INLINE double from_bits(int64_t x) { return bit_cast<double>(x); }

// Uniform in [0, 1): the SplitMix64 finaliser of a counter.
INLINE float random(uint64_t stream, uint64_t position) {
  uint64_t x = (stream << 40) + position + 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return int32_t((x ^ x >> 31) >> 40) * 0x1p-24f;
}

}  // namespace math
}  // namespace mlcc
