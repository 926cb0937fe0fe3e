// Combines updates into the columns that they name. A block owns a tile of the result and looks through all the
// updates of its rows, so blocks need no order among themselves and whatever follows the scatter can be fused.
//
// The generated Body has THREADS, TILE_M and TILE_N (of a tile), SAME_TARGETS (in every row), Value, Combine,
// identity(), rows(p), sources(p), columns(p), target(p, row, source), term(p, row, source) and
// store(p, row, column, result).
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc {

template <class Body> struct Scatter {
  using Value = typename Body::Value;
  using Cell = Bits<Value>;
  static constexpr int THREADS = Body::THREADS, TILE_M = Body::TILE_M, TILE_N = Body::TILE_N, ITEMS = 4;
  static constexpr int ACROSS = Body::SAME_TARGETS ? 1 : TILE_M;  // Threads that look at one source.

  template <class Combine, class T> static DEVICE void update(Cell* cell, T value, Combine) {
    for (Cell expected = to_bits(Body::identity());;) {
      const Cell seen = atomicCAS(cell, expected, to_bits(Combine::of(from_bits<T>(expected), value)));
      if (seen == expected) return;
      expected = seen;
    }
  }
  static DEVICE void update(Cell* cell, int value, Maximum) { atomicMax(reinterpret_cast<int*>(cell), value); }
  static DEVICE void update(Cell* cell, float value, Add) { atomicAdd(reinterpret_cast<float*>(cell), value); }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    Cell* const cells = reinterpret_cast<Cell*>(shared);  // [TILE_N][TILE_M]
    const int column_tiles = max(ceil_divide(Body::columns(p), TILE_N), 1);
    const int first_row = quotient(tile, column_tiles) * TILE_M;
    const int first_column = remainder_of(tile, column_tiles) * TILE_N;
    const int rows = min(Body::rows(p) - first_row, TILE_M), columns = min(Body::columns(p) - first_column, TILE_N);
    for (int cell = threadIdx.x; cell < TILE_M * TILE_N; cell += THREADS) cells[cell] = to_bits(Body::identity());
    sync_threads<THREADS>();
    hooks.wait_inputs();

    const int own_row = threadIdx.x % ACROSS, sources = own_row < rows ? Body::sources(p) : 0;
    for (int first = threadIdx.x / ACROSS; first < sources; first += THREADS / ACROSS * ITEMS) {
      Vector<int, ITEMS> targets;
      EACH_LANE(ITEMS) {
        const int source = first + lane * (THREADS / ACROSS);
        targets[lane] = source < sources ? Body::target(p, first_row + own_row, source) - first_column : -1;
      }
      EACH_LANE(ITEMS) if (targets[lane] >= 0 && targets[lane] < columns) {
        for (int row = own_row; row < rows; row += ACROSS) {
          const Value value = Body::term(p, first_row + row, first + lane * (THREADS / ACROSS));
          update(cells + targets[lane] * TILE_M + row, value, typename Body::Combine());
        }
      }
    }
    sync_threads<THREADS>();

    for (int cell = threadIdx.x; cell < TILE_M * columns; cell += THREADS) {
      if (cell % TILE_M < rows)
        Body::store(p, first_row + cell % TILE_M, first_column + cell / TILE_M, from_bits<Value>(cells[cell]));
    }
    hooks.signal_done();
  }
};

}  // namespace mlcc
