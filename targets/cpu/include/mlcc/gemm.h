// Matrix products and direct convolutions.
//
// A block of rows stays in L2 while each panel of the right operand passes it. Items are single tiles in that order, so
// with many rows the threads divide those, and with few they divide the weights.
//
// The generated Left has segments(p) lines of length(p) for each row, with STRIDE between elements: one for a matrix,
// and one for each tap of a convolution. locate(p, row) gives a Place, and line(p, batch, place, segment) its line,
// which in the padding is one of zeros. Right has panels(p, batch). Epilogue has batches(p), rows(p), chunks(p) of
// columns, prefetch(p, batch, row, chunk) and store(p, batch, row, chunk, sums).
#pragma once
#include <mlcc/byte_products.h>

namespace mlcc {

// One tile, from its operands to its stores.
template <class Config, class Left, class Epilogue> struct TileProduct {
  static constexpr int ROWS = Config::ROWS, VECTORS = Config::VECTORS, WIDTH = VECTORS * LANES;
  using Sums = typename Config::Sums;

  template <class Parameters, class Panel>
  static OUT_OF_LINE void compute(const Parameters& given, int batch, int first_row, int first_chunk, Panel panel,
                                  Lookahead ahead) {
    const Parameters p = given;
    // A last tile moves back until it is whole, if it can, so that its rows lie as evenly as any tile's.
    const int spare = Config::WHOLE_ROWS ? 0 : max(first_row + ROWS - Epilogue::rows(p), 0);
    const int repeated = Config::HAS_WHOLE_TILE ? spare : 0, rows = ROWS - spare + repeated;
    first_row -= repeated;
    const int vectors = Config::WHOLE_PANELS ? VECTORS : min(VECTORS, Epilogue::chunks(p) - first_chunk);

    typename Left::Place places[ROWS];
    UNROLL_ALL for (int row = 0; row < ROWS; ++row) places[row] = Left::locate(p, first_row + min(row, rows - 1));
    EACH_SUM Epilogue::prefetch(p, batch, first_row + row, first_chunk + vector);

    Sums tile;
    const int segments = Left::segments(p);
    UNROLL(1) for (int segment = 0; segment < segments; ++segment) {
      const typename Sums::Element* lines[ROWS];
      UNROLL_ALL for (int row = 0; row < ROWS; ++row) lines[row] = Left::line(p, batch, places[row], segment);
      if constexpr (Config::STREAMS) tile.stream(lines, Left::STRIDE, Left::length(p), panel);
      else if constexpr (Config::LOOKS_AHEAD) tile.multiply(lines, Left::STRIDE, Left::length(p), panel, ahead);
      else tile.multiply(lines, Left::STRIDE, Left::length(p), panel, NoLookahead());
    }

    if constexpr (Config::SHORT_EPILOGUE) {
      EACH_SUM if (row >= repeated && row < rows && vector < vectors)
        Epilogue::store(p, batch, first_row + row, first_chunk + vector, tile.sums[row][vector]);
    } else {  // It needs the registers itself, and a copy for each sum would not fit in the instruction cache.
      alignas(LINE_BYTES) typename Sums::Sum sums[ROWS * WIDTH];
      tile.store(sums, WIDTH);
      UNROLL(1) for (int row = repeated; row < rows; ++row) {
        const auto* line = sums + row * WIDTH;
        UNROLL(1) for (int vector = 0; vector < vectors; ++vector)
          Epilogue::store(p, batch, first_row + row, first_chunk + vector, load_vector(line + vector * LANES));
      }
    }
  }
};

template <class Config, class Left, class Right, class Epilogue> struct Gemm {
  static constexpr int ROWS = Config::ROWS, VECTORS = Config::VECTORS, WIDTH = VECTORS * LANES;
  using Tiles = TileProduct<Config, Left, Epilogue>;

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    const int tiles = ceil_divide(Epilogue::rows(p), ROWS), panels = ceil_divide(Epilogue::chunks(p), VECTORS);
    const int depth = Left::segments(p) * Left::length(p);
    const int64_t per_batch = int64_t(tiles) * panels;
    if (per_batch == 0) return;
    const int block_tiles = ceil_divide(tiles, ceil_divide(tiles, Config::BLOCK_TILES));

    const float cycles = ROWS * VECTORS * (depth / 2.f + Config::EPILOGUE_CYCLES);
    team.divide(Epilogue::batches(p) * per_batch, cycles, [&](int64_t item, int64_t last, char*) {
      while (item < last) {
        const int batch = item / per_batch;
        const int first_tile = item % per_batch / (int64_t(block_tiles) * panels) * block_tiles;
        const int passes = min(block_tiles, tiles - first_tile);
        const int64_t in_block = item % per_batch - int64_t(first_tile) * panels;
        const int panel = in_block / passes;

        const auto* weights = Right::panels(p, batch);
        const auto* present = weights + int64_t(panel) * depth * WIDTH;
        const auto* next = panel + 1 < panels || tiles == passes ? present + int64_t(depth) * WIDTH : weights;
        for (int pass = in_block % passes; pass < passes && item < last; ++pass, ++item) {
          const Lookahead ahead = Lookahead::of(next, WIDTH, depth, pass, passes);
          Tiles::compute(p, batch, (first_tile + pass) * ROWS, panel * VECTORS, present, ahead);
        }
      }
    });
  }
};

}  // namespace mlcc
