// Widening tensor-core operands to float, 16 bytes at a time.
#pragma once
#include <emulator/formats.h>
#include <emulator/instructions.h>

#include <cstring>

namespace emulator {

typedef float Floats8 __attribute__((vector_size(32)));

// How many elements make 16 bytes. An instruction's k is twice that.
template <ptx::Format F> constexpr int CHUNK_ELEMENTS = F == ptx::Format::TFloat32 ? 4 : 8;

template <ptx::Format F> inline void widen_chunk(const void* chunk, float* out) {
  if constexpr (F == ptx::Format::TFloat32) {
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
template <ptx::Format F, class Word> inline void widen_fragment(Word word, float* out) {
  const uint32_t chunk[4] = {word(0), word(1), word(2), word(3)};
  widen_chunk<F>(chunk, out);
}

}  // namespace emulator
