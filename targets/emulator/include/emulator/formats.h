// The bits of e4m3, float16, bfloat16 and tf32, for kernels and the core alike.
#pragma once
#include <stdint.h>

#define MLCC_INLINE inline __attribute__((always_inline))

namespace emulator {

template <class To, class From> MLCC_INLINE To bit_cast(From from) { return __builtin_bit_cast(To, from); }

#if defined(__F16C__)
typedef short Shorts8 __attribute__((vector_size(16)));
typedef float Floats4 __attribute__((vector_size(16)));
MLCC_INLINE float from_half(uint16_t bits) { return __builtin_ia32_vcvtph2ps(Shorts8{short(bits)})[0]; }
MLCC_INLINE uint16_t half_bits(float x) { return __builtin_ia32_vcvtps2ph(Floats4{x}, 0)[0]; }
#elif defined(__aarch64__)
MLCC_INLINE float from_half(uint16_t bits) { return bit_cast<__fp16>(bits); }
MLCC_INLINE uint16_t half_bits(float x) { return bit_cast<uint16_t>(__fp16(x)); }
#else
inline float from_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, shifted = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bit_cast<float>(sign | 0x7f800000 | shifted);
  return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(shifted) * 0x1p112f));
}
inline uint16_t half_bits(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000, magnitude = bit_cast<uint32_t>(x) & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7fff;
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  // Adding 0.5 makes the hardware round to multiples of 2^-24, the spacing of subnormal halves.
  if (magnitude < 0x38800000) return sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}
#endif

MLCC_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }
MLCC_INLINE uint16_t bfloat16_bits(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if (exponent == 15 && mantissa == 7) return __builtin_nanf("");
  const float magnitude = exponent ? float((8 + mantissa) << exponent) / 1024 : mantissa / 512.f;
  return bits >> 7 ? -magnitude : magnitude;
}
// To nearest, ties to even, and saturating.
inline uint8_t e4m3_bits(float x) {
  if (x != x) return 0x7f;
  const float magnitude = __builtin_fminf(__builtin_fabsf(x), 448);
  const int exponent = magnitude < 0x1p-6f ? -6 : int(bit_cast<uint32_t>(magnitude) >> 23) - 127;
  const int steps = int(__builtin_rintf(__builtin_ldexpf(magnitude, 3 - exponent)));
  return (bit_cast<uint32_t>(x) >> 24 & 0x80) | (((exponent + 6) << 3) + steps);
}

constexpr uint32_t TF32_MASK = 0xffffe000;
// To nearest, ties away from zero.
MLCC_INLINE uint32_t rounded_tf32(uint32_t bits) {
  return ((bits & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : bits + 0x1000) & TF32_MASK;
}

}  // namespace emulator
