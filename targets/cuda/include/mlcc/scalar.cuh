// Index arithmetic, and a device function for each of the IR's primitives (mlcc/ir/primitives.py).
#pragma once
#include <mlcc/vector.cuh>

namespace mlcc {

// ---- Indices. Divisors are positive; unsigned division is the cheaper one. -----------------------

DEVICE constexpr int quotient(int top, int bottom) { return unsigned(top) / unsigned(bottom); }
DEVICE constexpr int remainder_of(int top, int bottom) { return unsigned(top) % unsigned(bottom); }
DEVICE constexpr int signed_quotient(int top, int bottom) {
  return top < 0 ? ~quotient(~top, bottom) : quotient(top, bottom);
}
DEVICE constexpr int signed_remainder_of(int top, int bottom) { return top - signed_quotient(top, bottom) * bottom; }
DEVICE constexpr int ceil_divide(int top, int bottom) { return quotient(top + bottom - 1, bottom); }

// The compiler moves arithmetic down to its first use, even past a wait. This keeps it where it was written.
DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
DEVICE int64_t pinned(int64_t value) {
#ifdef __CUDACC__
  asm volatile("" : "+l"(value));
#endif
  return value;
}
template <class T> DEVICE T* pinned(T* global_address) {
#ifdef __CUDACC__
  asm volatile("" : "+l"(global_address));
  __builtin_assume(__isGlobal(global_address));
#endif
  return global_address;
}

// An index from data: whatever it holds, the access stays inside its tensor.
template <class T> DEVICE int wrap_and_clamp(T index, int extent) {
  int64_t position = int64_t(index);
  if (position < 0) position += extent;
  if (position >= extent) position = extent - 1;
  return position < 0 ? 0 : int(position);
}

// The same in 64 bits, for the indices whose bounds need them (widths.py).
namespace wide {

DEVICE constexpr int64_t quotient(int64_t top, int64_t bottom) { return uint64_t(top) / uint64_t(bottom); }
DEVICE constexpr int64_t remainder_of(int64_t top, int64_t bottom) { return uint64_t(top) % uint64_t(bottom); }
DEVICE constexpr int64_t signed_quotient(int64_t top, int64_t bottom) {
  return top < 0 ? ~quotient(~top, bottom) : quotient(top, bottom);
}
DEVICE constexpr int64_t signed_remainder_of(int64_t top, int64_t bottom) {
  return top - signed_quotient(top, bottom) * bottom;
}
DEVICE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
DEVICE constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

template <class T> DEVICE int64_t wrap_and_clamp(T index, int64_t extent) {
  const int64_t position = int64_t(index);
  return max(min(position < 0 ? position + extent : position, extent - 1), 0);
}

// How many of `width` lanes are among the `remaining` elements.
DEVICE constexpr int lanes_within(int64_t remaining, int width) { return int(max(min(remaining, width), 0)); }

}  // namespace wide

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

// ---- Primitives ---------------------------------------------------------------------------------

#define FROM_C_LIBRARY(name, function)                                \
  static DEVICE float name(float x) { return ::function##f(x); }      \
  static DEVICE double name(double x) { return ::function(x); }

// The templates serve integers, which wrap around and never trap.
struct ExactMath {
  template <class T> static DEVICE T add(T a, T b) { return T(uint64_t(a) + uint64_t(b)); }
  template <class T> static DEVICE T subtract(T a, T b) { return T(uint64_t(a) - uint64_t(b)); }
  template <class T> static DEVICE T multiply(T a, T b) { return T(uint64_t(a) * uint64_t(b)); }
  template <class T> static DEVICE T negate(T x) { return subtract(T(0), x); }
  template <class T> static DEVICE bool is_negative(T x) {
    if constexpr (T(-1) < T(1)) return x < T(0);
    else return false;
  }
  template <class T> static DEVICE bool is_minus_one(T x) { return is_negative(x) && x == T(-1); }
  template <class T> static DEVICE T divide(T a, T b) { return b == 0 ? T(0) : is_minus_one(b) ? negate(a) : T(a / b); }
  template <class T> static DEVICE T remainder(T a, T b) { return b == 0 || is_minus_one(b) ? T(0) : T(a % b); }
  template <class T> static DEVICE T power(T base, T exponent) {
    if (is_negative(exponent)) return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : T(1)) : T(0);
    T result = 1;
    for (; exponent; exponent /= 2, base = multiply(base, base))
      if (exponent & 1) result = multiply(result, base);
    return result;
  }
  template <class T> static DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
  template <class T> static DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
  template <class T> static DEVICE T abs(T x) { return is_negative(x) ? negate(x) : x; }
  template <class T> static DEVICE T sign(T x) { return x > T(0) ? T(1) : is_negative(x) ? T(-1) : x; }
  template <class T> static DEVICE bool is_nan(T x) { return x != x; }
  template <class T> static DEVICE T bit_and(T a, T b) { return a & b; }
  template <class T> static DEVICE T bit_or(T a, T b) { return a | b; }
  template <class T> static DEVICE T bit_xor(T a, T b) { return a ^ b; }
  template <class T> static DEVICE T bit_not(T x) { return T(~x); }
  template <class T> static DEVICE T shift_left(T x, T by) {
    return uint64_t(by) < 8 * sizeof(T) ? T(uint64_t(x) << by) : T(0);
  }
  template <class T> static DEVICE T shift_right(T x, T by) {
    return uint64_t(by) < 8 * sizeof(T) ? T(x >> by) : T(is_negative(x) ? -1 : 0);
  }

  template <class To, class From> static DEVICE To cast(From x) {
    // A float goes to a narrow integer by way of a wide one, so that it wraps as it does on a CPU.
    constexpr bool WRAPS = From(0.5) != From(0) && To(0.5) == To(0) && sizeof(To) < 4;
    if constexpr (WRAPS) return To(int(x));
    else return To(x);
  }

  static DEVICE bool add(bool a, bool b) { return a || b; }
  static DEVICE bool bit_not(bool x) { return !x; }
  static DEVICE float add(float a, float b) { return a + b; }
  static DEVICE double add(double a, double b) { return a + b; }
  static DEVICE float multiply(float a, float b) { return a * b; }
  static DEVICE double multiply(double a, double b) { return a * b; }
  static DEVICE float unfused_multiply(float a, float b) { return __fmul_rn(a, b); }
  static DEVICE double unfused_multiply(double a, double b) { return __dmul_rn(a, b); }
  static DEVICE float negate(float x) { return -x; }
  static DEVICE double negate(double x) { return -x; }
  static DEVICE float divide(float a, float b) { return a / b; }
  static DEVICE double divide(double a, double b) { return a / b; }
  static DEVICE float divide_by_moderate(float a, float b) { return a / b; }
  static DEVICE float remainder(float a, float b) { return ::fmodf(a, b); }
  static DEVICE double remainder(double a, double b) { return ::fmod(a, b); }
  static DEVICE float power(float a, float b) { return ::powf(a, b); }
  static DEVICE double power(double a, double b) { return ::pow(a, b); }
  static DEVICE float maximum(float a, float b) { return ptx::max_nan(a, b); }
  static DEVICE float minimum(float a, float b) { return ptx::min_nan(a, b); }
  static DEVICE float rsqrt(float x) { return 1 / ::sqrtf(x); }
  static DEVICE double rsqrt(double x) { return 1 / ::sqrt(x); }
  template <class T> static DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
  static DEVICE float round_to_float16(float x) { return widen(ptx::to_half(x)); }
  static DEVICE float round_to_bfloat16(float x) { return widen(ptx::to_bfloat16(x)); }
  static DEVICE float round_to_float8_e4m3fn(float x) { return rounded_to<Float8E4M3>(x); }
  static DEVICE float round_to_float8_e5m2(float x) { return rounded_to<Float8E5M2>(x); }
  // Conversion instructions run at an eighth of the rate of this addition.
  static DEVICE int nearest_integer(float x) { return __float_as_int(x + 0x1.8p23f) - 0x4b400000; }
  static DEVICE int to_bits(float x) { return __float_as_int(x); }
  static DEVICE int64_t to_bits(double x) { return __double_as_longlong(x); }
  static DEVICE float from_bits(int x) { return __int_as_float(x); }
  static DEVICE double from_bits(int64_t x) { return __longlong_as_double(x); }

  FROM_C_LIBRARY(abs, fabs) FROM_C_LIBRARY(floor, floor) FROM_C_LIBRARY(ceil, ceil) FROM_C_LIBRARY(round, rint)
  FROM_C_LIBRARY(sqrt, sqrt) FROM_C_LIBRARY(exp, exp) FROM_C_LIBRARY(expm1, expm1) FROM_C_LIBRARY(log, log)
  FROM_C_LIBRARY(log1p, log1p) FROM_C_LIBRARY(erf, erf) FROM_C_LIBRARY(sin, sin) FROM_C_LIBRARY(cos, cos)
  FROM_C_LIBRARY(tan, tan) FROM_C_LIBRARY(asin, asin) FROM_C_LIBRARY(acos, acos) FROM_C_LIBRARY(atan, atan)
  FROM_C_LIBRARY(sinh, sinh) FROM_C_LIBRARY(cosh, cosh) FROM_C_LIBRARY(tanh, tanh) FROM_C_LIBRARY(asinh, asinh)
  FROM_C_LIBRARY(acosh, acosh) FROM_C_LIBRARY(atanh, atanh)

  // Uniform in [0, 1): the SplitMix64 finaliser of a counter.
  static DEVICE float random(int64_t stream, int64_t position) {
    uint64_t x = (uint64_t(stream) << 40) + uint64_t(position) + 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return float((x ^ x >> 31) >> 40) * 0x1p-24f;
  }
};

#undef FROM_C_LIBRARY

// A few instructions each, within a few units in the last place. The IR lists these and HalfMath's as APPROXIMATED.
struct FastMath : ExactMath {
  using ExactMath::divide, ExactMath::exp, ExactMath::rsqrt, ExactMath::sigmoid;
  static constexpr float LOG2_E = 1.44269504f;

  // For a divisor from 2^-126 to 2^126. The instruction gives 0 for a larger one.
  static DEVICE float divide_by_moderate(float a, float b) { return __fdividef(a, b); }
  static DEVICE float divide(float a, float b) {
    const float scale = abs(b) > 0x1p126f ? 0.25f : abs(b) < 0x1p-126f ? 0x1p24f : 1.f;
    return divide_by_moderate(a * scale, b * scale);
  }
  static DEVICE float exp(float x) { return ptx::exp2_approx(x * LOG2_E); }
  static DEVICE float rsqrt(float x) { return ::rsqrtf(x); }
  static DEVICE float sigmoid(float x) { return ptx::reciprocal_approx(1 + exp(-x)); }
};

// About as accurate as a half type. The C library's erf alone would cost a GELU layer more than its matrix product.
struct HalfMath : FastMath {
  using FastMath::erf, FastMath::tanh;

  static DEVICE float tanh(float x) { return ptx::tanh_approx(x); }
  static DEVICE float erf(float x) {  // A minimax fit of atanh(erf(x)), which is good to 4e-5 before the tanh.
    const float square = ::fminf(x * x, 16.f);
    return tanh(x * (1.128143f + square * (0.1040812f + square * -0.001786475f)));
  }
};

}  // namespace mlcc
