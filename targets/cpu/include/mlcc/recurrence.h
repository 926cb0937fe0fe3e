// All the steps of a recurrent layer. In each product the threads divide the directions, the rows and the hidden units,
// in the same way every time, so each one's share of the weights stays in its own cache.
//
// The generated Cell has rows(p), steps(p) and length(p, row); weights(p), as [direction][panel][gate][depth][WIDTH];
// and the layer's expressions for a chunk of units: initial, operand<STAGE>, update and store.
#pragma once
#include <mlcc/micro_kernel.h>

namespace mlcc {

template <class Config, class Cell> class Recurrence {
 public:
  using Value = typename Config::Value;
  using Values = Vector<Value>;
  static constexpr int ROWS = Config::ROWS, VECTORS = Config::VECTORS, WIDTH = VECTORS * LANES, UNITS = Config::UNITS;
  static constexpr int CHUNKS = ceil_divide(UNITS, LANES), PANELS = ceil_divide(CHUNKS, VECTORS);
  static constexpr int DIRECTIONS = Config::DIRECTIONS, GATES = Config::GATES, STATES = Config::STATES;

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    Layer* layers = reinterpret_cast<Layer*>(Cell::scratch(p));
    int steps = 0;
    for (int row = 0; row < Cell::rows(p); ++row) steps = max(steps, Cell::length(p, row));

    each_chunk(p, layers, [&](const Place& at, Chunk& own) {
      Cell::initial(p, at.row, at.direction, at.chunk, own.states);
      if (steps > 0) give_operand<0>(p, at, time_of(0, steps, at.direction), 0);
    });
    for (int step = 0; step < steps; ++step) multiply<0>(p, team, layers, step, steps);
    each_chunk(p, layers, [&](const Place& at, Chunk& own) {
      for (int position = steps; position < Cell::steps(p) + STATES; ++position) {
        const Values result = position < Cell::steps(p) ? Values{} : own.states[position - Cell::steps(p)];
        Cell::store(p, position, at.row, at.direction, at.chunk, result);
      }
    });
  }

 private:
  struct Chunk {
    Values states[STATES], sums[GATES];
  };
  // One direction of one row. Products take the operands in turn, since one is written while the other is read.
  struct Layer {
    Values operands[2][CHUNKS];
    Chunk chunks[CHUNKS];
  };
  static_assert(sizeof(Layer) == Config::LAYER_BYTES);

  struct Place {
    Layer& layer;
    int row, direction, chunk;
  };

  static INLINE int time_of(int step, int steps, int direction) {
    return Config::BACKWARD >> direction & 1 ? steps - 1 - step : step;
  }

  template <class Parameters, class Action>
  static INLINE void each_chunk(const Parameters& p, Layer* layers, Action action) {
    for (int row = 0; row < Cell::rows(p); ++row) {
      for (int direction = 0; direction < DIRECTIONS; ++direction) {
        Layer& layer = layers[row * DIRECTIONS + direction];
        for (int chunk = 0; chunk < CHUNKS; ++chunk) action(Place{layer, row, direction, chunk}, layer.chunks[chunk]);
      }
    }
  }

  template <int STAGE, class Parameters>
  static INLINE void give_operand(const Parameters& p, const Place& at, int time, int turn) {
    const Chunk& own = at.layer.chunks[at.chunk];
    at.layer.operands[turn % 2][at.chunk] =
        Cell::template operand<STAGE>(p, time, at.row, at.direction, at.chunk, own.states, own.sums);
  }

  // The step's products from STAGE on.
  template <int STAGE, class Parameters>
  static void multiply(const Parameters& p, Team& team, Layer* layers, int step, int steps) {
    constexpr int FIRST_GATE = Config::STAGE_GATES[STAGE], END_GATE = Config::STAGE_GATES[STAGE + 1];
    const int tiles = ceil_divide(Cell::rows(p), ROWS), turn = step % 2 * Config::STAGES + STAGE;
    const float cycles = (END_GATE - FIRST_GATE) * VECTORS * (UNITS * max(ROWS, 3) / 2.f + 30 * ROWS);

    team.divide(int64_t(DIRECTIONS) * PANELS * tiles, cycles, [&](int64_t item, int64_t last, char*) {
      for (; item < last; ++item) {
        const int first_row = item % tiles * ROWS, panel = item / tiles % PANELS, direction = item / tiles / PANELS;
        const int rows = min(ROWS, Cell::rows(p) - first_row), vectors = min(VECTORS, CHUNKS - panel * VECTORS);
        auto layer_of = [&](int row) -> Layer& {
          return layers[(first_row + min(row, rows - 1)) * DIRECTIONS + direction];
        };

        const Value* lines[ROWS];
        UNROLL_ALL for (int row = 0; row < ROWS; ++row)
          lines[row] = reinterpret_cast<Value*>(layer_of(row).operands[turn % 2]);
        const Value* weights =
            Cell::weights(p) + ((int64_t(direction) * PANELS + panel) * GATES + FIRST_GATE) * UNITS * WIDTH;
        for (int gate = FIRST_GATE; gate < END_GATE; ++gate) {
          Tile<ROWS, VECTORS, Value> tile;
          tile.multiply(lines, 1, UNITS, weights, NoLookahead());
          EACH_SUM if (vector < vectors)
            layer_of(row).chunks[panel * VECTORS + vector].sums[gate] = tile.sums[row][vector];
        }

        for (int row = 0; row < rows; ++row) {
          for (int vector = 0; vector < vectors; ++vector)
            advance<STAGE>(p, {layer_of(row), first_row + row, direction, panel * VECTORS + vector}, step, steps,
                           turn + 1);
        }
      }
    });
    if constexpr (STAGE + 1 < Config::STAGES) multiply<STAGE + 1>(p, team, layers, step, steps);
  }

  // What follows a product: the next one's operand and, after the step's last, the new states.
  template <int STAGE, class Parameters>
  static INLINE void advance(const Parameters& p, const Place& at, int step, int steps, int turn) {
    const int time = time_of(step, steps, at.direction);
    if constexpr (STAGE + 1 < Config::STAGES) {
      give_operand<STAGE + 1>(p, at, time, turn);
    } else {
      Chunk& own = at.layer.chunks[at.chunk];
      const bool is_active = time < Cell::length(p, at.row);
      if (is_active) Cell::update(p, time, at.row, at.direction, at.chunk, own.states, own.sums);
      Cell::store(p, time, at.row, at.direction, at.chunk, is_active ? own.states[0] : Values{});
      if (step + 1 < steps) give_operand<0>(p, at, time_of(step + 1, steps, at.direction), turn);
    }
  }
};

}  // namespace mlcc
