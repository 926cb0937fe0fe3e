// Widening tensor-core operands to float, 16 bytes at a time, and the sums of 8-bit ones.
#pragma once
#include <emulator/formats.h>
#include <emulator/instructions.h>

#include <cstring>

namespace emulator {

typedef float Floats8 __attribute__((vector_size(32)));

// How many elements make 16 bytes. An instruction's k is twice that.
template <ptx::Format F> constexpr int CHUNK_ELEMENTS = 16 / ptx::ELEMENT_BYTES<F>;

enum Side { LEFT, RIGHT };

template <ptx::Format F, Side SIDE> inline void widen_chunk(const void* chunk, float* out) {
  if constexpr (F == ptx::Format::Int8 || F == ptx::Format::Float8) {
    for (int i = 0; i < 16; ++i) {
      const uint8_t byte = static_cast<const uint8_t*>(chunk)[i];
      out[i] = F == ptx::Format::Float8 ? from_e4m3(byte) : SIDE == LEFT ? int(byte) : int(int8_t(byte));
    }
  } else if constexpr (F == ptx::Format::TFloat32) {
    uint32_t words[4];
    std::memcpy(words, chunk, 16);
    for (int i = 0; i < 4; ++i) out[i] = bit_cast<float>(words[i] & TF32_MASK);
#ifdef __F16C__
  } else if constexpr (F == ptx::Format::Float16) {
    Shorts8 halves;
    std::memcpy(&halves, chunk, 16);
    const Floats8 wide = __builtin_ia32_vcvtph2ps256(halves);
    std::memcpy(out, &wide, sizeof wide);
#endif
  } else {
    uint16_t bits[8];
    std::memcpy(bits, chunk, 16);
    for (int i = 0; i < 8; ++i) out[i] = F == ptx::Format::Float16 ? from_half(bits[i]) : from_bfloat16(bits[i]);
  }
}

// The same for the chunk that four consecutive lanes hold, one register each, given `word(0..3)`.
template <ptx::Format F, Side SIDE, class Word> inline void widen_fragment(Word word, float* out) {
  const uint32_t chunk[4] = {word(0), word(1), word(2), word(3)};
  widen_chunk<F, SIDE>(chunk, out);
}

typedef int32_t Ints8 __attribute__((vector_size(32)));

// An accumulator of an integer product holds an int32's bits. A float holds one instruction's part exactly.
inline void add_integers(Floats8& sums, const Floats8& part) {
  typedef uint32_t Wrapping __attribute__((vector_size(32)));
  sums = Floats8(Wrapping(sums) + Wrapping(__builtin_convertvector(part, Ints8)));
}

// Eight sums of COUNT products of e4m3 each, as tensor cores make them: the products and the old sum are aligned to
// the largest exponent among them and cut to 13 fraction bits, and so is their total. `a(k)` has eight operands.
template <int COUNT, class Operands> inline void add_truncating(Floats8& sums, Operands a, const float* b) {
  auto power = [](const Floats8& x, float least, Floats8& out) {
    const Floats8 own = Floats8(Ints8(x) & 0x7f800000);
    out = x == 0 ? x : own < least ? least : own;
  };
  Floats8 top, left, right, plain = sums;
  power(sums, 0x1p-100f, top);
  for (int k = 0; k < COUNT; ++k) {
    power(a(k), 0x1p-6f, left), power(Floats8{} + b[k], 0x1p-6f, right);
    top = left * right > top ? left * right : top;
    plain += a(k) * b[k];
  }

  const Floats8 unit = (top == 0 ? 1 : top) / 8192, per_unit = 1 / unit;
  Ints8 total = __builtin_convertvector(sums * per_unit, Ints8);
  for (int k = 0; k < COUNT; ++k) total += __builtin_convertvector(a(k) * b[k] * per_unit, Ints8);
  sums = plain != plain ? plain : Floats8(Ints8(__builtin_convertvector(total, Floats8) * unit) & ~0x3ff);
}

}  // namespace emulator
