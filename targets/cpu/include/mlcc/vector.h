// The level's vectors, and the loads and stores that generated code is written in.
//
// They are the compiler's own vector types. The few instructions that those cannot express are called as builtins,
// since parsing the header of intrinsics takes longer than compiling most kernels.
#pragma once
#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
// For the loops that need every register. Inlined, they would lose some to constants that are hoisted past them.
#define OUT_OF_LINE __attribute__((noinline))
#define MLCC_PRAGMA(text) _Pragma(#text)
#define UNROLL(count) MLCC_PRAGMA(GCC unroll count)
#define UNROLL_ALL UNROLL(64)
#define EACH_LANE(width) for (int lane = 0; lane < (width); ++lane)

namespace mlcc {

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int LINE_BYTES = 64;

// The half types only store: reading one gives a float.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T, int COUNT = LANES> struct VectorOf {
  typedef T Type __attribute__((vector_size(COUNT * sizeof(T))));
  typedef Type Unaligned __attribute__((aligned(sizeof(T))));
};
template <> struct VectorOf<bool> : VectorOf<int32_t> {};  // A lane that is true has all its bits set.

template <class T> using Vector = typename VectorOf<T>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Mask = Vector<bool>;

template <class To, class From> INLINE To bit_cast(const From& from) { return __builtin_bit_cast(To, from); }
template <class T, class From> INLINE Vector<T> convert(From from) { return __builtin_convertvector(from, Vector<T>); }

// Subtracting 0 changes no number, not even -0.
template <class T> INLINE Vector<T> splat(T value) { return value - Vector<T>{}; }
INLINE Mask splat(bool value) { return splat(-int32_t(value)); }

// The vector whose lane i is `formula(i)`, as a constant.
template <class Formula, int... LANE> constexpr Ints ints_from(Formula formula) {
  if constexpr (sizeof...(LANE) == LANES) return Ints{formula(LANE)...};
  else return ints_from<Formula, LANE..., sizeof...(LANE)>(formula);
}
constexpr Ints LANE_NUMBERS = ints_from([](int lane) { return lane; });

// ---- Conversions of the half types. They round to the nearest, and ties to even. ----

using HalfBits = Vector<uint16_t>;

INLINE Floats widen(HalfBits bits, Half) {
#if defined(__AVX512F__)
  return __builtin_ia32_vcvtph2ps512_mask(Vector<short>(bits), Floats{}, -1, 4);
#elif defined(__AVX2__)
  return __builtin_ia32_vcvtph2ps256(Vector<short>(bits));
#else
  return __builtin_aarch64_float_extend_lo_v4sf(Vector<__fp16>(bits));
#endif
}

INLINE HalfBits narrow(Floats values, Half) {
#if defined(__AVX512F__)
  return HalfBits(__builtin_ia32_vcvtps2ph512_mask(values, 0, Vector<short>{}, -1));
#elif defined(__AVX2__)
  return HalfBits(__builtin_ia32_vcvtps2ph256(values, 0));
#else
  return HalfBits(__builtin_aarch64_float_truncate_lo_v4hf(values));
#endif
}

INLINE Floats widen(HalfBits bits, BFloat16) { return Floats(convert<uint32_t>(bits) << 16); }

INLINE HalfBits narrow(Floats values, BFloat16) {
  const auto bits = Vector<uint32_t>(values);
  return convert<uint16_t>((values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

template <class T> constexpr bool IS_HALF = __is_same(T, Half) || __is_same(T, BFloat16);

// ---- One element. A load that is not `wanted` touches no memory and gives zero. ----

template <class T> INLINE auto load(const T* address, bool wanted = true) {
  const T stored = wanted ? *address : T();
  if constexpr (IS_HALF<T>) return widen(splat(uint16_t(stored)), T())[0];
  else return stored;
}

template <class T, class Value> INLINE void store(T* address, Value value) {
  if constexpr (IS_HALF<T>) *address = T(narrow(splat(value), T())[0]);
  else *address = value;
}

// ---- A vector of adjacent elements, at any address. ----

template <class T> INLINE auto load_vector(const T* address) {
  if constexpr (IS_HALF<T>) {
    HalfBits bits;
    __builtin_memcpy(&bits, address, sizeof bits);
    return widen(bits, T());
  } else if constexpr (__is_same(T, bool)) {
    return convert<bool>(load_vector(reinterpret_cast<const int8_t*>(address))) != 0;
  } else {
    return Vector<T>(*reinterpret_cast<const typename VectorOf<T>::Unaligned*>(address));
  }
}

template <class T, class Values> INLINE void store_vector(T* address, Values values) {
  if constexpr (IS_HALF<T>) {
    const HalfBits bits = narrow(values, T());
    __builtin_memcpy(address, &bits, sizeof bits);
  } else if constexpr (__is_same(T, bool)) {
    store_vector(reinterpret_cast<int8_t*>(address), convert<int8_t>(-values));
  } else {
    *reinterpret_cast<typename VectorOf<T>::Unaligned*>(address) = values;
  }
}

template <class T> INLINE auto load_vector(const T* address, bool wanted) {
  return wanted ? load_vector(address) : decltype(load_vector(address)){};
}

// ---- Only the lanes from `first` up to `end`, which may be any numbers: padding, or the ragged end of a row. ----

template <class T> OUT_OF_LINE auto load_some(const T* address, int first, int end) {
  T elements[LANES] = {};
  for (int lane = first > 0 ? first : 0; lane < end && lane < LANES; ++lane) elements[lane] = address[lane];
  return load_vector(elements);
}

template <class T, class Values> OUT_OF_LINE void store_some(T* address, Values values, int end) {
  T elements[LANES];
  store_vector(elements, values);
  EACH_LANE(end) address[lane] = elements[lane];
}

#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)  // The sanitizer does not see masked instructions.
#ifdef __AVX512F__
INLINE uint16_t lanes_below(int end) { return __builtin_ia32_cmpd512_mask(LANE_NUMBERS, splat(end), 1, -1); }
#endif

INLINE Floats load_some(const float* address, int first, int end) {
#ifdef __AVX512F__
  return __builtin_ia32_loadups512_mask(address, Floats{},
                                        first > 0 ? lanes_below(end) & ~lanes_below(first) : lanes_below(end));
#else
  return __builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(address),
                                      (LANE_NUMBERS >= first) & (LANE_NUMBERS < end));
#endif
}

INLINE void store_some(float* address, Floats values, int end) {
#ifdef __AVX512F__
  __builtin_ia32_storeups512_mask(address, values, lanes_below(end));
#else
  __builtin_ia32_maskstoreps256(reinterpret_cast<Floats*>(address), LANE_NUMBERS < end, values);
#endif
}
#endif

template <class T> INLINE auto load_between(const T* address, int first, int end) {
  return __builtin_expect(first <= 0 && end >= LANES, 1) ? load_vector(address) : load_some(address, first, end);
}

template <class T, class Values> INLINE void store_first(T* address, Values values, int end) {
  if (__builtin_expect(end >= LANES, 1)) store_vector(address, values);
  else store_some(address, values, end);
}

// ---- Across lanes. ----

// The combination of all lanes, in lane 0 and in every other.
template <int DISTANCE = LANES / 2, class Values, class Combine>
INLINE Values across_lanes(Values values, Combine combine) {
  Values partners;
  if constexpr (sizeof(Values) == sizeof(Ints)) partners = __builtin_shuffle(values, LANE_NUMBERS ^ DISTANCE);
  else EACH_LANE(LANES) partners[lane] = values[lane ^ DISTANCE];
  if constexpr (DISTANCE == 1) return combine(values, partners);
  else return across_lanes<DISTANCE / 2>(combine(values, partners), combine);
}

INLINE float sum_of_lanes(Floats values) {
  return across_lanes(values, [](Floats a, Floats b) { return a + b; })[0];
}

INLINE bool any_lane(Mask mask) {
  return across_lanes(mask, [](Mask a, Mask b) { return a | b; })[0];
}

// Transposes a square in registers. Each round swaps one bit of the row's number with that of the lane's.
template <int BIT = 1> INLINE void transpose(Floats (&rows)[LANES]) {
  constexpr Ints LOW = ints_from([](int lane) { return lane & BIT ? LANES + lane - BIT : lane; });
  UNROLL_ALL for (int row = 0; row < LANES; ++row) {
    if (row & BIT) continue;
    const Floats first = rows[row], second = rows[row + BIT];
    rows[row] = __builtin_shuffle(first, second, LOW);
    rows[row + BIT] = __builtin_shuffle(first, second, LOW + BIT);
  }
  if constexpr (2 * BIT < LANES) transpose<2 * BIT>(rows);
}

}  // namespace mlcc
