// The four ways to combine values, as types for the reductions, scans and scatters to be instantiated with.
#pragma once
#include <mlcc/scalar.cuh>

namespace mlcc {

struct Add { template <class T> static DEVICE T of(T a, T b) { return ExactMath::add(a, b); } };
struct Multiply { template <class T> static DEVICE T of(T a, T b) { return ExactMath::multiply(a, b); } };
struct Maximum { template <class T> static DEVICE T of(T a, T b) { return ExactMath::maximum(a, b); } };
struct Minimum { template <class T> static DEVICE T of(T a, T b) { return ExactMath::minimum(a, b); } };

// Shuffles among a whole warp, for any arithmetic type. The unary plus promotes the narrow ones to int.
template <class T> DEVICE T shuffle(T value, int source) { return T(__shfl_sync(~0u, +value, source)); }
template <class T> DEVICE T shuffle_up(T value, int distance) { return T(__shfl_up_sync(~0u, +value, distance)); }
template <class T> DEVICE T shuffle_xor(T value, int distance) { return T(__shfl_xor_sync(~0u, +value, distance)); }

// The unsigned integer that atomics and comparisons see in place of a T.
template <bool WIDE> struct BitsOf { using Type = unsigned; };
template <> struct BitsOf<true> { using Type = unsigned long long; };
template <class T> using Bits = typename BitsOf<sizeof(T) == 8>::Type;

template <class T> DEVICE Bits<T> to_bits(T value) {
  if constexpr (sizeof(T) < 4) return Bits<T>(value);
  else return bit_cast<Bits<T>>(value);
}
template <class T> DEVICE T from_bits(Bits<T> bits) {
  if constexpr (sizeof(T) < 4) return T(bits);
  else return bit_cast<T>(bits);
}

}  // namespace mlcc
