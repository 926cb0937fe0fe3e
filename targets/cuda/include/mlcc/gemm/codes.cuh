// Quantised weights, from their one layout in memory to a tensor core's operands, in registers.
//
// The unit is an octet: eight weights of a column that follow each other along the depth, and share a scale. A
// fragment is 512 bytes of a strip of 8 columns. Lane 4g + q has 16 of those: the octets q, q + 4, ... of column g. The
// codes are packed as [strip][fragment][lane], and the parameters as [strip][fragment][column][group][scale, zero].
//
// The generated C has CODING, BITS, HAS_ZERO, the type Parameter, the GROUPS of a fragment and the FRAGMENTS of a
// strip. Strict float32 has no tensor-core format: it is TFloat32 with C::ROUNDS false.
#pragma once
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

enum class Coding { Linear, Codebook, Float8E4M3, Float8E5M2 };

template <class C, ptx::Format FORMAT> struct Unpacker {
  static constexpr int OCTET_WORDS = C::BITS / 4, LANE_OCTETS = 4 / OCTET_WORDS, FRAGMENT_OCTETS = 4 * LANE_OCTETS;
  static constexpr bool IS_16_BIT = FORMAT == ptx::Format::Float16 || FORMAT == ptx::Format::BFloat16;
  static constexpr int PARTS = IS_16_BIT ? 1 : 2;  // Of 16 bytes each, in an unpacked octet.

  using Octet = Vector<uint32_t, OCTET_WORDS>;
  using Parameters = Packed<typename C::Parameter, 1 + C::HAS_ZERO>;
  static constexpr int PARAMETER_BYTES = 8 * C::GROUPS * sizeof(Parameters);  // Of a fragment.

  // Those of one of a column's octets, among a fragment's.
  static DEVICE Parameters parameters(const void* fragment, int column, int octet) {
    const int group = column * C::GROUPS + quotient(octet * C::GROUPS, FRAGMENT_OCTETS);
    const auto* all = static_cast<const typename C::Parameter*>(fragment);
    return load<1 + C::HAS_ZERO, 1 + C::HAS_ZERO>(all + group * (1 + C::HAS_ZERO));
  }

  DEVICE explicit Unpacker(const void* codebook) : codebook(static_cast<const float*>(codebook)) {
    if constexpr (IN_PAIRS && C::CODING == Coding::Codebook)
      planes = load<8, 4>(static_cast<const uint32_t*>(codebook));
  }

  DEVICE Vector<uint32_t, 4> operator()(Octet octet, Parameters parameters, int part) const {
    const float scale = parameters[0], offset = C::HAS_ZERO ? (MIDDLE - parameters[C::HAS_ZERO]) * scale : 0;
    Vector<uint32_t, 4> words;
    if constexpr (IN_PAIRS) {
      const uint32_t scales = ptx::pack_half2(scale, scale), offsets = ptx::pack_half2(offset, offset);
      EACH(i, 4) words[i] = ptx::fma_half2(pair(octet, i), scales, offsets);
    } else {
      if (part) octet[0] = C::BITS == 8 ? octet[OCTET_WORDS - 1] : octet[0] >> 4 * nibble(4);
      Vector<float, 8 / PARTS> values;
      EACH(i, 8 / PARTS) values[i] = level(octet, i) * scale + offset;
      EACH(i, 4) words[i] = C::ROUNDS ? operand_word<FORMAT>(values, i) : __float_as_uint(values[i]);
    }
    return words;
  }

 private:
  // Two weights take one instruction if all is float16. Otherwise each goes through a float.
  static constexpr bool IN_PAIRS = FORMAT == ptx::Format::Float16 && sizeof(typename C::Parameter) == 2;
  static constexpr int MIDDLE = 1 << (C::BITS - 1);
  static constexpr uint32_t HALF_ONES = 0x3c003c00, HALF_1024 = 0x64006400;

  const float* codebook;
  Packed<uint32_t, 8> planes;  // The low bytes of the codebook's halves, and then their high bytes.

  // Linear codes lie so that one mask takes two neighbours.
  static DEVICE constexpr int nibble(int i) { return C::CODING == Coding::Codebook ? i : i / 2 + i % 2 * 4; }

  // A linear level is taken from the middle code. A code in the low bits of 2^23 adds itself to that.
  DEVICE float level(const Octet& octet, int i) const {
    const uint32_t code = C::BITS == 8 ? octet[i / 4 % OCTET_WORDS] >> i % 4 * 8 & 255 : octet[0] >> 4 * nibble(i) & 15;
    if constexpr (C::CODING == Coding::Linear) return __uint_as_float(0x4b000000 | code) - (0x1p23f + MIDDLE);
    else if constexpr (C::CODING == Coding::Codebook) return codebook[code];
    else if constexpr (C::CODING == Coding::Float8E4M3) return widen(Float8E4M3{uint8_t(code)});
    else return widen(Float8E5M2{uint8_t(code)});
  }

  // The levels 2i and 2i + 1, as halves. A code in the low bits of 1024 adds itself to that.
  DEVICE uint32_t pair(const Octet& octet, int i) const {
    const uint32_t word = octet[i / 2 % OCTET_WORDS];
    if constexpr (C::CODING == Coding::Codebook) {
      const uint32_t codes = word >> i / 2 * 16;
      return __byte_perm(look_up(codes, 0), look_up(codes, 4), i % 2 ? 0x7362 : 0x5140);
    } else if constexpr (C::BITS == 4) {  // Less 1032; or four bits up, a sixteenth less 72.
      const uint32_t biased = word >> i / 2 * 8 & (i % 2 ? 0x00f000f0 : 0x000f000f) | HALF_1024;
      return i % 2 ? ptx::fma_half2(biased, 0x2c002c00, 0xd480d480) : ptx::fma_half2(biased, HALF_ONES, 0xe408e408);
    } else if constexpr (C::CODING == Coding::Linear) {  // Less 1152.
      return ptx::fma_half2(__byte_perm(word, HALF_1024, i % 2 ? 0x5352 : 0x5150), HALF_ONES, 0xe480e480);
    } else {  // A float8 is the top of a half: e5m2 as it is, and e4m3 with one bit less of exponent, so times 256.
      const uint32_t tops = __byte_perm(word, 0, i % 2 ? 0x3424 : 0x1404);
      if constexpr (C::CODING == Coding::Float8E5M2) return tops;
      else return ptx::fma_half2(tops & 0x80008000 | tops >> 1 & 0x3f803f80, 0x5c005c00, 0);
    }
  }

  // One plane's bytes for four codes. A permutation chooses among eight, so each code's top bit chooses again.
  DEVICE uint32_t look_up(uint32_t codes, int plane) const {
    const uint32_t lower = __byte_perm(planes[plane], planes[plane + 1], codes & 0x7777);
    const uint32_t upper = __byte_perm(planes[plane + 2], planes[plane + 3], codes & 0x7777);
    return __byte_perm(lower, upper, 0x3210 | codes >> 1 & 0x4444);
  }
};

// The right operand of the mma.sync GEMM, for its gathered route. A block unpacks each weight once, for all its rows.
// C also has STRIPS, matrix(p, batch), codes(p), parameters(p) and codebook(p).
template <class C, ptx::Format FORMAT> struct UnpackedOperand {
  using Unpack = Unpacker<C, FORMAT>;
  struct Loaded {
    typename Unpack::Octet octet;
    typename Unpack::Parameters parameters;
  };

  // Past the end of either axis it reads what is nearest. Those weights are never stored, or meet zeros.
  template <class Parameters> static DEVICE Loaded fetch(const Parameters& p, int batch, int column, int chunk) {
    const int octets = quotient(chunk, Unpack::PARTS), octet = remainder_of(octets, Unpack::FRAGMENT_OCTETS);
    const int strip = C::matrix(p, batch) * C::STRIPS + min(quotient(column, 8), C::STRIPS - 1);
    const int within = min(quotient(octets, Unpack::FRAGMENT_OCTETS), C::FRAGMENTS - 1);
    const int64_t fragment = int64_t(strip) * C::FRAGMENTS + within;

    const int lane = remainder_of(column, 8) * 4 + remainder_of(octet, 4);
    const auto* words = static_cast<const uint32_t*>(C::codes(p)) + (fragment * 32 + lane) * 4;
    const auto own = load<Unpack::OCTET_WORDS, Unpack::OCTET_WORDS>(words + quotient(octet, 4) * Unpack::OCTET_WORDS);
    const char* parameters = static_cast<const char*>(C::parameters(p)) + fragment * Unpack::PARAMETER_BYTES;
    return {bit_cast<typename Unpack::Octet>(own), Unpack::parameters(parameters, remainder_of(column, 8), octet)};
  }

  template <class Parameters>
  static DEVICE Vector<uint32_t, 4> evaluate(const Parameters& p, int, int, int chunk, const Loaded& loaded) {
    return Unpack(C::codebook(p))(loaded.octet, loaded.parameters, remainder_of(chunk, Unpack::PARTS));
  }
};

}  // namespace mlcc
