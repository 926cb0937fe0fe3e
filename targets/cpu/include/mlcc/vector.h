// The level's vectors, and the loads and stores that generated code is written in.
//
// They are the compiler's own vector types. The few instructions that those cannot express are called as builtins,
// since parsing the header of intrinsics takes longer than compiling most kernels.
#pragma once
#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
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

// These types only store: reading one gives a float.
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};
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

// GCC would take bytes to words, and words to bytes, a half at a time.
template <class T, class From> INLINE Vector<T> convert(From from) {
  [[maybe_unused]] constexpr bool WIDENS = __is_same(T, int32_t);
  [[maybe_unused]] constexpr bool NARROWS = sizeof(Vector<T>) == LANES && __is_same(From, Ints);
  [[maybe_unused]] constexpr bool UNSIGNED = __is_same(From, Vector<uint8_t>), SIGNED = __is_same(From, Vector<int8_t>);
#if defined(__AVX512F__)
  if constexpr (WIDENS && UNSIGNED) return __builtin_ia32_pmovzxbd512_mask(Vector<char>(from), Ints{}, -1);
  if constexpr (WIDENS && SIGNED) return __builtin_ia32_pmovsxbd512_mask(Vector<char>(from), Ints{}, -1);
  if constexpr (NARROWS) return Vector<T>(__builtin_ia32_pmovdb512_mask(from, Vector<char>{}, -1));
#elif defined(__AVX2__)
  using Chars = VectorOf<char, 16>::Type;
  using Longs = VectorOf<int64_t, 2>::Type;
  if constexpr (WIDENS && UNSIGNED) return __builtin_ia32_pmovzxbd256(Chars(Longs{bit_cast<int64_t>(from), 0}));
  if constexpr (WIDENS && SIGNED) return __builtin_ia32_pmovsxbd256(Chars(Longs{bit_cast<int64_t>(from), 0}));
  if constexpr (NARROWS) {
    const VectorOf<char, 32>::Type lowest = {0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 8, 12};
    const Ints gathered = __builtin_shuffle(Ints(__builtin_ia32_pshufb256(decltype(lowest)(from), lowest)), Ints{0, 4});
    return bit_cast<Vector<T>>(VectorOf<int64_t, 4>::Type(gathered)[0]);
  }
#endif
  return __builtin_convertvector(from, Vector<T>);
}

// Subtracting 0 changes no number, not even -0.
template <class T> INLINE Vector<T> splat(T value) { return value - Vector<T>{}; }
INLINE Mask splat(bool value) { return splat(-int32_t(value)); }

// The vector whose lane i is `formula(i)`, as a constant.
template <class Formula, int... LANE> constexpr Ints ints_from(Formula formula) {
  if constexpr (sizeof...(LANE) == LANES) return Ints{formula(LANE)...};
  else return ints_from<Formula, LANE..., sizeof...(LANE)>(formula);
}
constexpr Ints LANE_NUMBERS = ints_from([](int lane) { return lane; });

// ---- Conversions of the types that only store. They round to the nearest, and ties to even. ----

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

// A float8 is the top of a half: e5m2 as it is, and e4m3 with one bit less of exponent.
using ByteBits = Vector<uint8_t>;

INLINE Floats widen(ByteBits bits, Float8E5M2) { return widen(convert<uint16_t>(bits) << 8, Half()); }

INLINE Floats widen(ByteBits bits, Float8E4M3) {
  const HalfBits half = HalfBits(convert<int16_t>(Vector<int8_t>(bits)) << 7) & 0xbf80;
  return widen((half & 0x3f80) == 0x3f80 ? half | 0x7e00 : half, Half()) * 256;
}

// It saturates. Adding a large power of two makes the processor round off all but MANTISSA bits.
template <int MANTISSA> INLINE Floats round_to_float8(Floats x, float least_normal, float largest) {
  x = x > largest ? largest : x < -largest ? -largest : x;
  const Floats power = Floats(Ints(x) & 0x7f800000);
  const Floats large = (power < least_normal ? least_normal : power) * float(3 << (22 - MANTISSA));
  return x + large - large;
}
INLINE Floats round_to(Floats x, Float8E4M3) { return round_to_float8<3>(x, 0x1p-6f, 448); }
INLINE Floats round_to(Floats x, Float8E5M2) { return round_to_float8<2>(x, 0x1p-14f, 57344); }

INLINE ByteBits narrow(Floats values, Float8E5M2 type) {
  return convert<uint8_t>(narrow(round_to(values, type), Half()) >> 8);
}

INLINE ByteBits narrow(Floats values, Float8E4M3 type) {
  const HalfBits half = narrow(round_to(values, type) / 256, Half());
  return convert<uint8_t>((half >> 8 & 0x80) | ((half & 0x4000) != 0 ? 0x7f : half >> 7 & 0x7f));
}

template <class T> constexpr bool ONLY_STORES = __is_enum(T);
template <class T> using Bits = __underlying_type(T);

// ---- One element. A load that is not `wanted` touches no memory and gives zero. ----

template <class T> INLINE auto load(const T* address, bool wanted = true) {
  const T stored = wanted ? *address : T();
  if constexpr (ONLY_STORES<T>) return widen(splat(Bits<T>(stored)), T())[0];
  else return stored;
}

template <class T, class Value> INLINE void store(T* address, Value value) {
  if constexpr (ONLY_STORES<T>) *address = T(narrow(splat(value), T())[0]);
  else *address = value;
}

// ---- A vector of adjacent elements, at any address. ----

template <class T> INLINE auto load_vector(const T* address) {
  if constexpr (ONLY_STORES<T>) {
    Vector<Bits<T>> bits;
    __builtin_memcpy(&bits, address, sizeof bits);
    return widen(bits, T());
  } else if constexpr (__is_same(T, bool)) {
    return convert<bool>(load_vector(reinterpret_cast<const int8_t*>(address))) != 0;
  } else {
    return Vector<T>(*reinterpret_cast<const typename VectorOf<T>::Unaligned*>(address));
  }
}

template <class T, class Values> INLINE void store_vector(T* address, Values values) {
  if constexpr (ONLY_STORES<T>) {
    const auto bits = narrow(values, T());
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

#ifdef __AVX512F__
INLINE Vector<uint8_t> load_some(const uint8_t* address, int first, int end) {
  const uint16_t lanes = lanes_below(end) & ~lanes_below(first);
  const char* bytes = reinterpret_cast<const char*>(address);
  return Vector<uint8_t>(__builtin_ia32_loaddquqi128_mask(bytes, Vector<char>{}, lanes));
}

INLINE void store_some(uint8_t* address, Vector<uint8_t> values, int end) {
  __builtin_ia32_storedquqi128_mask(reinterpret_cast<char*>(address), Vector<char>(values), lanes_below(end));
}
#endif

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

// Lane i is the sum of row i. Each round adds the halves of two rows, and packs both results into one.
template <int BIT = LANES / 2> INLINE Floats sum_each(const Floats* rows) {
  if constexpr (BIT == 0) {
    return rows[0];
  } else {
    constexpr Ints LOW = ints_from([](int lane) { return lane & BIT ? LANES + lane - BIT : lane; });
    const Floats first = sum_each<BIT / 2>(rows), second = sum_each<BIT / 2>(rows + BIT);
    return __builtin_shuffle(first, second, LOW) + __builtin_shuffle(first, second, LOW + BIT);
  }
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
