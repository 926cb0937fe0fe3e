// Short vectors in registers, and the loads and stores that generated code is written in.
#pragma once
#include <mlcc/ptx.cuh>

#define MLCC_PRAGMA(text) _Pragma(#text)
#ifdef __CUDACC__
#define UNROLL(count) MLCC_PRAGMA(unroll count)
#define UNROLL_ALL MLCC_PRAGMA(unroll)
#else  // The host compiler does better with the loops as they are.
#define UNROLL(count)
#define UNROLL_ALL
#endif
#define EACH_LANE(width) UNROLL_ALL for (int lane = 0; lane < (width); ++lane)

namespace mlcc {

using ptx::BFloat16;
using ptx::Float8E4M3;
using ptx::Float8E5M2;
using ptx::Half;

// The half and float8 types only store: reading one gives a float.
template <class T> DEVICE T widen(T value) { return value; }
DEVICE float widen(Half value) { return ptx::to_float(value); }
DEVICE float widen(BFloat16 value) { return ptx::to_float(value); }

template <class T> DEVICE void narrow(T& place, T value) { place = value; }
DEVICE void narrow(Half& place, float value) { place = ptx::to_half(value); }
DEVICE void narrow(BFloat16& place, float value) { place = ptx::to_bfloat16(value); }

// A float8 is the top of a half: e5m2 as it is, and e4m3 with one bit less of exponent. Narrowing saturates.
// Adding a large power of two rounds off all but MANTISSA bits.
template <int MANTISSA> DEVICE float round_to_float8(float x, float least_normal, float largest) {
  x = ptx::min_nan(ptx::max_nan(x, -largest), largest);
  const float large = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), least_normal) * (3 << (22 - MANTISSA));
  return x + large - large;
}

DEVICE float widen(Float8E5M2 value) { return widen(Half{uint16_t(int(value) << 8)}); }
DEVICE void narrow(Float8E5M2& place, float value) {
  place = Float8E5M2(ptx::to_half(round_to_float8<2>(value, 0x1p-14f, 57344)).bits >> 8);
}

#if __CUDA_ARCH__ >= 890
DEVICE float widen(Float8E4M3 value) { return ptx::unpack_half2(ptx::e4m3x2_to_half2(uint8_t(value))).x; }
DEVICE void narrow(Float8E4M3& place, float value) { place = Float8E4M3(uint8_t(ptx::pack_e4m3x2(value, 0))); }
#else
DEVICE float widen(Float8E4M3 value) {
  const int bits = int(value), half = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
  return widen(Half{uint16_t(half)}) * 256;
}
DEVICE void narrow(Float8E4M3& place, float value) {
  const int half = ptx::to_half(round_to_float8<3>(value, 0x1p-6f, 448) / 256).bits;
  place = Float8E4M3(value != value ? 0x7f : half >> 8 & 0x80 | half >> 7 & 0x7f);
}
#endif

template <class T> DEVICE float rounded_to(float value) {
  T stored;
  narrow(stored, value);
  return widen(stored);
}

template <class T, int WIDTH> struct Vector {
  T lanes[WIDTH];
  DEVICE T& operator[](int lane) { return lanes[lane]; }
  DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// A vector in its stored type. Half types are kept in pairs, since a register holds two.
template <class T, int WIDTH, bool PAIRED = sizeof(T) == 2 && sizeof(widen(T())) == 4 && WIDTH % 2 == 0> struct Packed {
  T items[WIDTH];
  DEVICE auto operator[](int lane) const { return widen(items[lane]); }
  template <class Lanes> DEVICE void assign(const Lanes& values) { EACH_LANE(WIDTH) narrow(items[lane], values[lane]); }
};

template <int WIDTH> struct Packed<Half, WIDTH, true> {
  uint32_t pairs[WIDTH / 2];
  DEVICE float operator[](int lane) const {
    const float2 pair = ptx::unpack_half2(pairs[lane / 2]);
    return lane % 2 ? pair.y : pair.x;
  }
  template <class Lanes> DEVICE void assign(const Lanes& values) {
    EACH_LANE(WIDTH / 2) pairs[lane] = ptx::pack_half2(values[2 * lane], values[2 * lane + 1]);
  }
};

template <int WIDTH> struct Packed<BFloat16, WIDTH, true> {
  uint32_t pairs[WIDTH / 2];
  DEVICE float operator[](int lane) const {
    return __uint_as_float(lane % 2 ? pairs[lane / 2] & 0xffff0000u : pairs[lane / 2] << 16);
  }
  template <class Lanes> DEVICE void assign(const Lanes& values) {
    EACH_LANE(WIDTH / 2) pairs[lane] = ptx::pack_bfloat16x2(values[2 * lane], values[2 * lane + 1]);
  }
};

// A plain copy needs no conversions.
template <class Packing, class Lanes> DEVICE void pack(Packing& packed, const Lanes& values) { packed.assign(values); }
template <class Packing> DEVICE void pack(Packing& packed, const Packing& values) { packed = values; }

// What one memory instruction moves.
template <int BYTES> struct WordOf;
template <> struct WordOf<1> { using Type = uint8_t; };
template <> struct WordOf<2> { using Type = uint16_t; };
template <> struct WordOf<4> { using Type = uint32_t; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };
template <class T, int COUNT> using Word = typename WordOf<sizeof(T) * COUNT>::Type;

// A load that is not `wanted` touches no memory and gives zero.
template <class T> DEVICE auto load(const T* address, bool wanted = true) { return widen(wanted ? *address : T()); }

template <class T, class Value> DEVICE void store(T* address, Value value) { narrow(*address, value); }

// WIDTH adjacent elements, from an address that is a multiple of ALIGNED elements.
template <int WIDTH, int ALIGNED, class T> DEVICE Packed<T, WIDTH> load(const T* address, bool wanted = true) {
  using Piece = Word<T, ALIGNED>;
  Vector<Piece, WIDTH / ALIGNED> pieces = {};
  if (wanted) {
    EACH_LANE(WIDTH / ALIGNED) pieces[lane] = reinterpret_cast<const Piece*>(address)[lane];
  }
  return bit_cast<Packed<T, WIDTH>>(pieces);
}

template <int WIDTH, int ALIGNED, class T, class Lanes>
DEVICE void store(T* address, const Lanes& values, bool wanted = true) {
  using Piece = Word<T, ALIGNED>;
  Packed<T, WIDTH> packed;
  pack(packed, values);
  const auto pieces = bit_cast<Vector<Piece, WIDTH / ALIGNED>>(packed);
  if (wanted) {
    EACH_LANE(WIDTH / ALIGNED) reinterpret_cast<Piece*>(address)[lane] = pieces[lane];
  }
}

// The same for the first `count` lanes only: the ragged end of a row.
template <int WIDTH, int ALIGNED, class T> DEVICE Packed<T, WIDTH> load_first(const T* address, int count) {
  if (ALIGNED > 1 && count >= WIDTH) return load<WIDTH, ALIGNED>(address);
  Vector<T, WIDTH> items;
  EACH_LANE(WIDTH) items[lane] = lane < count ? address[lane] : T();
  return bit_cast<Packed<T, WIDTH>>(items);
}

template <int WIDTH, int ALIGNED, class T, class Lanes>
DEVICE void store_first(T* address, const Lanes& values, int count) {
  if (ALIGNED > 1 && count >= WIDTH) return store<WIDTH, ALIGNED>(address, values);
  EACH_LANE(WIDTH) if (lane < count) store(address + lane, values[lane]);
}

}  // namespace mlcc
