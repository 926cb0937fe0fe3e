// Products by quantised weights whose file lets the other operand be rounded to bytes.
//
// Each row is rounded in blocks that match the weights' groups, with a scale for each. A group's sums are then exact in
// int32, at four terms to a lane in each instruction, and are scaled as they join the float sums.
//
// The codes lie in strips of LANES columns, as [strip][word][lane], and the parameters as in unpacking.h. The generated
// Left has batches(p), rows(p), value(p, batch, row, chunk), and rounded(p) for the memory of its blocks.
#pragma once
#include <mlcc/unpacking.h>

namespace mlcc {

template <class Right> struct ByteBlock {
  static constexpr int MIDDLE = 1 << (Right::BITS - 1);

  float scale;
  int32_t offset;  // The sum of the bytes times -MIDDLE, which centres the weights' unsigned codes.
  Word words[Right::GROUP / 4];
};

// The first phase.
template <class Left, class Right> struct RoundToBytes {
  using Block = ByteBlock<Right>;
  static constexpr int CHUNKS = Right::GROUP / LANES, GROUPS = Right::DEPTH / Right::GROUP;

  template <class Parameters> static void run(const Parameters& given, Team& team) {
    const int rows = Left::rows(given);
    team.divide(int64_t(Left::batches(given)) * rows, Left::CYCLES, [&](int64_t item, int64_t last, char*) {
      const Parameters p = given;
      for (; item < last; ++item) {
        Block* blocks = reinterpret_cast<Block*>(Left::rounded(p)) + item * GROUPS;
        for (int group = 0; group < GROUPS; ++group) round(p, item / rows, item % rows, group * CHUNKS, blocks[group]);
      }
    });
  }

 private:
  // A word of 4-bit codes has the even terms in its low halves, and the odd ones in its high halves.
  static constexpr Ints EVEN_FIRST = ints_from([](int lane) { return lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2; });

  template <class Parameters>
  static INLINE void round(const Parameters& p, int batch, int row, int first_chunk, Block& block) {
    Floats values[CHUNKS];
    Ints largest = {}, total = {};  // As integers, the bits of NaN are the largest of all.
    UNROLL(4) for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      values[chunk] = Left::value(p, batch, row, first_chunk + chunk);
      largest = simd::at_least(largest, Ints(simd::abs(values[chunk])));
    }
    block.scale = Floats(across_lanes(largest, simd::at_least<Ints>))[0] / 127;
    const float inverse = block.scale > 0 ? 1 / block.scale : 0;

    UNROLL(4) for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Ints steps = simd::nearest_integer(values[chunk] * inverse);
      const Ints ordered = Right::BITS == 4 ? __builtin_shuffle(steps, EVEN_FIRST) : steps;
      const Vector<int8_t> bytes = convert<int8_t>(ordered);
      __builtin_memcpy(block.words + chunk * LANES / 4, &bytes, LANES);
      total += convert<int32_t>(bytes);
    }
    block.offset = -Block::MIDDLE * across_lanes(total, simd::add<Ints>)[0];
  }
};

// The rounded rows, as the Left of a `TileProduct`.
template <class Left, class Right> struct RoundedRows {
  using Place = int;
  static constexpr int STRIDE = 1, GROUPS = Right::DEPTH / Right::GROUP;

  template <class Parameters> static INLINE int segments(const Parameters&) { return 1; }
  template <class Parameters> static INLINE int length(const Parameters&) { return GROUPS; }
  template <class Parameters> static INLINE Place locate(const Parameters&, int row) { return row; }
  template <class Parameters> static INLINE auto* line(const Parameters& p, int batch, Place row, int) {
    const int64_t item = int64_t(Left::batches(p) > 1 ? batch : 0) * Left::rows(p) + row;
    return reinterpret_cast<const ByteBlock<Right>*>(Left::rounded(p)) + item * GROUPS;
  }
};

template <class Right, int ROWS, int VECTORS> struct BlockTile : Tile<ROWS, VECTORS> {
  using Element = ByteBlock<Right>;
  using Tile<ROWS, VECTORS>::sums;

  template <class Ahead>
  INLINE void multiply(const Element* const* lines, int64_t, int, const Strips<Right, VECTORS>& strips, Ahead&&) {
    if (__builtin_expect(has_vnni(), true)) multiply_groups<true>(lines, strips);
    else multiply_groups<false>(lines, strips);
  }

 private:
  static constexpr int PER_BYTE = 8 / Right::BITS, WORDS = Right::GROUP / 4 / PER_BYTE;  // Of a column, in a group.

  template <bool VNNI> INLINE void multiply_groups(const Element* const* lines, const Strips<Right, VECTORS>& strips) {
    UNROLL(1) for (int group = 0; group < Right::DEPTH / Right::GROUP; ++group) {
      Ints exact[ROWS][VECTORS];
      EACH_SUM exact[row][vector] = splat(lines[row][group].offset);
      UNROLL(8) for (int word = 0; word < WORDS; ++word) {
        UNROLL_ALL for (int half = 0; half < PER_BYTE; ++half) {
          Ints codes[VECTORS];
          UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) {
            codes[vector] = strips.words(vector, group * WORDS + word);
            if constexpr (PER_BYTE == 2) codes[vector] = codes[vector] >> 4 * half & 0x0f0f0f0f;
          }
          EACH_SUM {
            const Ints bytes = splat(int32_t(lines[row][group].words[word * PER_BYTE + half]));
            exact[row][vector] = plus_dot<VNNI>(exact[row][vector], codes[vector], bytes);
          }
        }
      }

      UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) {
        const auto [scales, zeros] = strips.parameters(vector, group);
        UNROLL_ALL for (int row = 0; row < ROWS; ++row) {
          Floats levels = convert<float>(exact[row][vector]);
          if constexpr (Right::HAS_ZERO) levels += zeros * (float(lines[row][group].offset) / Element::MIDDLE);
          sums[row][vector] += levels * (scales * lines[row][group].scale);
        }
      }
    }
  }

  template <bool VNNI> static INLINE Ints plus_dot(Ints sum, Ints codes, Ints bytes) {
    if constexpr (VNNI) return add_dot(sum, codes, bytes), sum;
    if constexpr (Right::BITS == 4) return sum + pair_dot(byte_pair_dot(codes, bytes), Shorts{} + 1);  // Too small to saturate.
    return sum + part_dot(left_part(codes, 0), right_part(bytes, 0)) +
           part_dot(left_part(codes, 1), right_part(bytes, 1));
  }
};

}  // namespace mlcc
