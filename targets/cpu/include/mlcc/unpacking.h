// Products of floats by quantised weights, which come from memory as codes.
//
// A few rows unpack each weight in registers as they multiply it. Many rows share a panel that is unpacked once, into
// the thread's own cache. Both read the same strips of LANES columns: the codes as [strip][byte][lane], and the
// parameters as [strip][group][scale, then any zero point][lane].
//
// The generated Right has BITS, DEPTH, GROUP, STRIPS, HAS_ZERO, HAS_CODEBOOK, and codes(p, batch), parameters(p, batch)
// and codebook(p).
#pragma once
#include <mlcc/gemm.h>

namespace mlcc {

// VECTORS strips, side by side.
template <class Right, int VECTORS> class Strips {
  using Code = typename Right::Code;
  using Parameter = typename Right::Parameter;
  static constexpr bool IS_LINEAR = __is_same(Code, uint8_t) && !Right::HAS_CODEBOOK;
  static constexpr int PER_BYTE = 8 / Right::BITS, BYTES = ceil_divide(Right::DEPTH, PER_BYTE);
  static constexpr int GROUPS = ceil_divide(Right::DEPTH, Right::GROUP), PER_GROUP = 1 + Right::HAS_ZERO;

  const Code* codes_[VECTORS];
  const Parameter* parameters_[VECTORS];
  const float* codebook_;

 public:
  // Strips past the end repeat the last.
  template <class Parameters> INLINE Strips(const Parameters& p, int batch, int first) : codebook_(Right::codebook(p)) {
    UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) {
      const int64_t strip = min(first + vector, Right::STRIPS - 1);
      codes_[vector] = Right::codes(p, batch) + strip * BYTES * LANES;
      parameters_[vector] = Right::parameters(p, batch) + strip * GROUPS * PER_GROUP * LANES;
    }
  }

  struct Scaling {
    Floats scales, zeros;  // The zero points count from the middle code.
  };

  INLINE Scaling parameters(int vector, int group) const {
    const Parameter* own = parameters_[vector] + group * PER_GROUP * LANES;
    UNROLL_ALL for (int i = 0; i < PER_GROUP; ++i) prefetch_next(own + i * LANES, GROUPS * PER_GROUP);
    return {load_vector(own), Right::HAS_ZERO ? load_vector(own + LANES) - MIDDLE : Floats{}};
  }

  // For codes that are packed in words.
  INLINE Ints words(int vector, int64_t word) const {
    const Code* own = codes_[vector] + word * sizeof(Ints);
    prefetch_next(own, BYTES);
    return load_vector(reinterpret_cast<const int32_t*>(own));
  }

  // Calls `visit(scales, each)` for each group. `each(step)` calls `step(depth, vector, levels)` on its
  // weights, along the depth.
  template <class Visit> INLINE void for_each_group(Visit visit) const {
    UNROLL(1) for (int group = 0; group < GROUPS; ++group) {
      Floats scales[VECTORS], zeros[VECTORS];
      UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) {
        const Scaling own = parameters(vector, group);
        scales[vector] = own.scales, zeros[vector] = own.zeros;
      }
      visit(scales, [&](auto step) LAMBDA_INLINE {
        const int first = group * Right::GROUP, end = min(first + Right::GROUP, Right::DEPTH);
        int64_t depth = first;
        UNROLL(1) for (; depth + RUN <= end; depth += RUN) {
          UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector)
            prefetch_next(codes_[vector] + uint64_t(depth) / PER_BYTE * LANES, BYTES);
          UNROLL_ALL for (int i = 0; i < RUN; ++i)
            take(depth + i, uint64_t(depth) / PER_BYTE + i / PER_BYTE, i % PER_BYTE, zeros, step);
        }
        if constexpr (Right::DEPTH % RUN != 0) {
          UNROLL(1) for (; depth < end; ++depth) take(depth, depth / PER_BYTE, depth % PER_BYTE, zeros, step);
        }
      });
    }
  }

  // As a panel of floats, [depth][VECTORS * LANES].
  OUT_OF_LINE void unpack_into(float* panel) const {
    Strips(*this).for_each_group([&](const Floats* scales, auto each) LAMBDA_INLINE {
      each([&](int64_t depth, int vector, Floats levels) LAMBDA_INLINE {
        store_vector(panel + (depth * VECTORS + vector) * LANES, levels * scales[vector]);
      });
    });
  }

 private:
  static constexpr float MIDDLE = 1 << (Right::BITS - 1);
  static constexpr int RUN = 4 * PER_BYTE;  // Weights of a column, whose strip then fills a line of the cache or less.

  // The same place in the strips that come next, each of which has so many vectors.
  template <class T> static INLINE void prefetch_next(const T* place, int64_t length) {
    __builtin_prefetch(place + VECTORS * length * LANES, 0, 2);
  }

  template <class Step> INLINE void take(int64_t depth, int64_t byte, int half, const Floats* zeros, Step step) const {
    UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) {
      const Floats centred = levels(codes_[vector] + byte * LANES, half);
      step(depth, vector, Right::HAS_ZERO ? centred - zeros[vector] : centred);
    }
  }

  // Linear ones are taken from the middle code. Codes of 8 bits are packed less that, as signed bytes.
  INLINE Floats levels(const Code* codes, int half) const {
    if constexpr (!__is_same(Code, uint8_t)) {
      return load_vector(codes);
    } else if constexpr (Right::BITS == 8) {
      return convert<float>(convert<int32_t>(load_vector(reinterpret_cast<const int8_t*>(codes))));
    } else {
      const Ints indices = convert<int32_t>(load_vector(codes)) >> 4 * half;  // A shuffle ignores the higher bits.
      if constexpr (LANES == 16)
        return __builtin_shuffle(IS_LINEAR ? convert<float>(LANE_NUMBERS) - MIDDLE : load_vector(codebook_), indices);
      if constexpr (IS_LINEAR) return convert<float>(indices & 15) - MIDDLE;
      if constexpr (LANES == 8) return __builtin_shuffle(load_vector(codebook_), load_vector(codebook_ + 8), indices);
      Floats found;
      EACH_LANE(LANES) found[lane] = codebook_[indices[lane] & 15];
      return found;
    }
  }
};

// A tile of one line for each row, which multiplies strips.
template <int ROWS, int VECTORS> struct UnpackingTile : Tile<ROWS, VECTORS> {
  using Tile<ROWS, VECTORS>::sums;
  // With so few rows, scaling each group's sums takes less than scaling each weight.
  static constexpr bool SCALES_SUMS = ROWS <= 2;

  template <class Panel, class Ahead>
  INLINE void multiply(const float* const* lines, int64_t, int, Panel& strips, Ahead&&) {
    strips.for_each_group([&](const Floats* scales, auto each) LAMBDA_INLINE {
      Tile<ROWS, VECTORS> group;
      each([&](int64_t depth, int vector, Floats levels) LAMBDA_INLINE {
        const Floats weights = SCALES_SUMS ? levels : levels * scales[vector];
        UNROLL_ALL for (int row = 0; row < ROWS; ++row)
          (SCALES_SUMS ? group.sums : sums)[row][vector] += lines[row][depth] * weights;
      });
      if constexpr (SCALES_SUMS) EACH_SUM sums[row][vector] += group.sums[row][vector] * scales[vector];
    });
  }
};

// An item is a block of rows by a panel.
template <class Config, class Left, class Right, class Epilogue> struct UnpackingGemm {
  static constexpr int ROWS = Config::ROWS, VECTORS = Config::VECTORS;
  using Tiles = TileProduct<Config, Left, Epilogue>;

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    const int tiles = ceil_divide(Epilogue::rows(p), ROWS), panels = ceil_divide(Right::STRIPS, VECTORS);
    if (tiles == 0) return;
    const int blocks = ceil_divide(tiles, Config::BLOCK_TILES), block_tiles = ceil_divide(tiles, blocks);

    const float cycles = VECTORS * Right::DEPTH * (2 + block_tiles * ROWS / 2.f);
    const int64_t items = int64_t(Epilogue::batches(p)) * blocks * panels;
    team.divide(items, cycles, [&](int64_t item, int64_t last, char* scratch) {
      for (; item < last; ++item) {
        const int batch = item / panels / blocks, first_strip = item % panels * VECTORS;
        const int first_tile = item / panels % blocks * block_tiles, end_tile = min(first_tile + block_tiles, tiles);
        const Strips<Right, VECTORS> strips(p, batch, first_strip);
        float* panel = reinterpret_cast<float*>(scratch);
        if constexpr (!Config::IN_REGISTERS) strips.unpack_into(panel);

        for (int tile = first_tile; tile < end_tile; ++tile) {
          if constexpr (Config::IN_REGISTERS) Tiles::compute(p, batch, tile * ROWS, first_strip, strips, {});
          else Tiles::compute(p, batch, tile * ROWS, first_strip, (const float*)panel, {(const char*)panel, 0});
        }
      }
    });
  }
};

}  // namespace mlcc
