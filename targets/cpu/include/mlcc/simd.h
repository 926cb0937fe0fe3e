// The IR's primitives on whole vectors. Those that are missing here are computed a lane at a time.
//
// The coefficients are minimax fits of the relative error. Each function is good to a few units in the last place,
// and gives NaN for NaN.
#pragma once
#include <mlcc/scalar.h>

namespace mlcc::simd {

// ---- For any type. ----

template <class V> INLINE V add(V a, V b) { return a + b; }
template <class V> INLINE V subtract(V a, V b) { return a - b; }
template <class V> INLINE V multiply(V a, V b) { return a * b; }
template <class V> INLINE V negate(V x) { return -x; }
template <class V> INLINE V bit_and(V a, V b) { return a & b; }
template <class V> INLINE V bit_or(V a, V b) { return a | b; }
template <class V> INLINE V bit_xor(V a, V b) { return a ^ b; }
template <class V> INLINE V bit_not(V x) { return ~x; }
template <class V> INLINE Mask equal(V a, V b) { return convert<bool>(a == b); }
template <class V> INLINE Mask less(V a, V b) { return convert<bool>(a < b); }
template <class V> INLINE Mask less_equal(V a, V b) { return convert<bool>(a <= b); }
template <class V> INLINE Mask is_nan(V x) { return convert<bool>(x != x); }
template <class V> INLINE V where(Mask mask, V a, V b) {
  return __builtin_convertvector(mask, decltype(a == b)) ? a : b;
}

// NaN wins. The first two are one instruction on x86, and need a limit that is a number.
template <class V> INLINE V at_least(V x, V limit) { return x < limit ? limit : x; }
template <class V> INLINE V at_most(V x, V limit) { return x > limit ? limit : x; }
template <class V> INLINE V maximum(V a, V b) { return b == b ? at_least(a, b) : b; }
template <class V> INLINE V minimum(V a, V b) { return b == b ? at_most(a, b) : b; }

// ---- For floats. ----

INLINE Floats divide(Floats a, Floats b) { return a / b; }
INLINE Floats unfused_multiply(Floats a, Floats b) { return rounded(a * b); }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & INT32_MAX); }
INLINE Floats with_sign_of(Floats x, Floats magnitude) { return Floats(Ints(magnitude) | (Ints(x) & INT32_MIN)); }
INLINE Floats round_to_float16(Floats x) { return widen(narrow(x, Half()), Half()); }
INLINE Floats round_to_bfloat16(Floats x) { return widen(narrow(x, BFloat16()), BFloat16()); }
INLINE Floats round_to_float8_e4m3fn(Floats x) { return round_to(x, Float8E4M3()); }
INLINE Floats round_to_float8_e5m2(Floats x) { return round_to(x, Float8E5M2()); }

INLINE Ints nearest_integer(Floats x) {
#if defined(__AVX512F__)
  return __builtin_ia32_cvtps2dq512_mask(x, Ints{}, -1, 4);
#elif defined(__AVX2__)
  return __builtin_ia32_cvtps2dq256(x);
#else
  return Ints(x + 0x1.8p23f) - bit_cast<int32_t>(0x1.8p23f);
#endif
}

// The compiler turns these loops into one instruction.
#define BY_LANES(name)                                    \
  INLINE Floats name(Floats x) {                          \
    EACH_LANE(LANES) x[lane] = math::name(x[lane]);       \
    return x;                                             \
  }
BY_LANES(sqrt) BY_LANES(floor) BY_LANES(ceil) BY_LANES(round)
#undef BY_LANES

INLINE Floats rsqrt(Floats x) { return 1 / sqrt(x); }

// By Horner's rule, from the constant term up.
template <class... Higher> INLINE Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return splat(constant);
  else return polynomial(x, higher...) * x + constant;
}

constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.

// 2^n e^r, for r within half of ln 2. Results below 2^-125 are 0.
INLINE Floats exp(Floats x) {
  x = at_most(at_least(x, splat(-87.5f)), splat(89.f));
  const Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  const Floats r = x - n * 0x1.62e43p-1f - n * -0x1.05c61p-29f;
  const Floats half_power = Floats((Ints(shifted) << 23) + bit_cast<int32_t>(0.5f));  // 2^128 itself would overflow.
  return polynomial(r, 2.f, 2.f, 0.999999868f, 0.33333041f, 0.0833367798f, 0.0167374712f, 0.00276291194f) * half_power;
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Past `reach` it is exactly 1, so that a GELU of a large negative number is 0.
INLINE Floats saturating(Floats x, float reach, Floats ratio) {
  return abs(x) >= reach ? with_sign_of(x, splat(1.f)) : at_most(at_least(ratio, splat(-1.f)), splat(1.f));
}

INLINE Floats tanh(Floats x) {
  const Floats top = polynomial(x * x, 1.f, 0.133797176f, 0.0034940341f, 2.05834739e-5f, 1.33190625e-8f);
  const Floats bottom = polynomial(x * x, 1.f, 0.467130328f, 0.0258710715f, 0.000328309209f, 7.7620154e-7f);
  return saturating(x, 9.02f, x * top / bottom);
}

INLINE Floats erf(Floats x) {
  const Floats top =
      polynomial(x * x, 1.12837915f, 0.190405059f, 0.0527485561f, 0.00376556318f, 0.000284882597f, 2.050111e-6f);
  const Floats bottom =
      polynomial(x * x, 1.f, 0.502074831f, 0.114108548f, 0.0149691063f, 0.00116252461f, 3.80919574e-5f);
  return saturating(x, 3.92f, x * top / bottom);
}

// n ln 2 + ln(1 + f), for 1 + f within a factor of the square root of 2.
INLINE Floats log(Floats x) {
  const Ints exponent = (Ints(x) - bit_cast<int32_t>(0.70710678f)) >> 23;
  const Floats n = convert<float>(exponent), f = Floats(Ints(x) - (exponent << 23)) - 1;
  const Floats tail = polynomial(f, -0.499999883f, 0.333333256f, -0.250015833f, 0.200019766f, -0.166090777f,
                                 0.141817789f, -0.13242976f, 0.129046897f, -0.07622108f);
  const Floats result = n * 0x1.62e43p-1f + (f + (f * f * tail + n * -0x1.05c61p-29f));
  return x > 0 ? (x < infinity() ? result : x) : x == 0 ? splat(-infinity()) : splat(not_a_number());
}

template <bool COSINE> __attribute__((noinline, cold)) Floats sine_of_large(Floats x) {
  EACH_LANE(LANES) x[lane] = COSINE ? math::cos(x[lane]) : math::sin(x[lane]);
  return x;
}

// The sine of what is left after the nearest zero, which three parts of pi find accurately up to a million.
template <bool COSINE> INLINE Floats sine(Floats x) {
  if (any_lane(abs(x) > 1e6f)) return sine_of_large<COSINE>(x);
  const Floats shifted = (COSINE ? x * 0.318309886f + 0.5f : x * 0.318309886f) + ROUNDER;
  const Floats n = COSINE ? shifted - ROUNDER - 0.5f : shifted - ROUNDER;
  const Floats r = x - n * 0x1.921fb6p1f - n * -0x1.777a5cp-24f - n * -0x1.ee59dap-49f;
  const Floats ratio = polynomial(r * r, 1.f, -0.166666596f, 0.00833306625f, -0.000198096029f, 2.60578067e-6f);
  return Floats(Ints(r * ratio) ^ Ints(shifted) << 31);
}
INLINE Floats sin(Floats x) { return sine<false>(x); }
INLINE Floats cos(Floats x) { return sine<true>(x); }

}  // namespace mlcc::simd
