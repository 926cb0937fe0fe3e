// All the steps of a recurrent layer in one launch, with its weights and states on chip.
//
// A cluster runs one direction for ROWS rows, and its SPLIT_N blocks divide the hidden units. A team of TEAM lanes has
// one unit: it sums that unit's gates, and each member then evaluates the cell for one row, whose states it keeps in
// registers. So the only thing that blocks tell each other is the vector that the next product needs.
//
// The generated Cell has the layer's expressions. Each takes the row, the direction and the unit, and those of a step
// also its time and the Terms that `fetch` loaded for it.
#pragma once
#include <mlcc/recurrence/exchange.cuh>
#include <mlcc/recurrence/weights.cuh>

namespace mlcc::recurrence {

template <class Config, class Cell> struct Persistent {
  using Value = typename Config::Value;
  using States = Vector<Value, Config::STATES>;
  using Sums = Vector<Value, Config::GATES>;
  using Terms = typename Cell::Terms;
  static constexpr int TEAM = Config::TEAM, ROWS = Config::ROWS, SPLIT_N = Config::SPLIT_N;
  static_assert(ROWS <= TEAM, "each row needs a member of the team");

  using Shared = typename Exchange<Config>::Shared;  // The cached weights follow it.
  static_assert(sizeof(Shared) + Weights<Config>::CACHE_BYTES <= Config::SHARED_BYTES);

  // What a thread works on. Past the last row or unit it repeats that one, and stores nothing.
  struct Place {
    int row, direction, unit, padded_unit;
    bool has_row, stores;

    DEVICE Place(int tile, int rows) {
      const int cluster = quotient(tile, SPLIT_N);
      const int padded_row = quotient(cluster, Config::DIRECTIONS) * ROWS + threadIdx.x % ROWS;
      direction = remainder_of(cluster, Config::DIRECTIONS);
      padded_unit = remainder_of(tile, SPLIT_N) * (Config::THREADS / TEAM) + threadIdx.x / TEAM;
      row = min(padded_row, rows - 1);
      unit = min(padded_unit, Config::UNITS - 1);
      has_row = padded_row < rows;
      stores = has_row && padded_unit < Config::UNITS && threadIdx.x % TEAM < ROWS;
    }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* memory, Hooks& hooks) {
    const Place at(tile, Config::rows(p));
    Exchange<Config> exchange(*reinterpret_cast<Shared*>(memory));
    Weights<Config> weights(reinterpret_cast<typename Config::Weight*>(memory + sizeof(Shared)), at.direction, at.unit);
    if constexpr (Config::CONSTANT_WEIGHTS) weights.fill(p);
    exchange.connect();

    hooks.wait_inputs();
    if constexpr (!Config::CONSTANT_WEIGHTS) weights.fill(p);
    const int length = at.has_row ? Cell::length(p, at.row) : 0;
    const int steps = longest(length);
    States states = Cell::initial(p, at.row, at.direction, at.unit);

    const int stride = Config::BACKWARD >> at.direction & 1 ? -1 : 1;
    int time = stride > 0 ? 0 : steps - 1;
    Terms next = {};
    if (steps > 0) next = Cell::fetch(p, time, at.row, at.direction, at.unit);
    UNROLL(1) for (int remaining = steps; remaining > 0; --remaining, time += stride) {
      const Terms terms = next;
      if (remaining > 1) next = Cell::fetch(p, time + stride, at.row, at.direction, at.unit);

      Sums sums = {};
      multiply<0>(p, at, time, terms, states, exchange, weights, sums);
      const States updated = Cell::update(p, time, at.row, at.direction, at.unit, terms, states, sums);
      EACH_LANE(Config::STATES) states[lane] = time < length ? updated[lane] : states[lane];
      store(p, at, time, time < length ? states[0] : Value(0));
    }

    UNROLL(1) for (time = steps; time < Config::steps(p); ++time) store(p, at, time, Value(0));
    EACH_LANE(Config::STATES) store(p, at, Config::steps(p) + lane, states[lane]);
    hooks.signal_done();
  }

 private:
  // Of the cluster's rows. Every warp has them all, so all agree on the number of rounds.
  static DEVICE int longest(int length) {
    UNROLL_ALL for (int distance = 1; distance < ROWS; distance *= 2) length = max(length, shuffle_xor(length, distance));
    return length;
  }

  // The step's products from STAGE on.
  template <int STAGE, class Parameters>
  static DEVICE void multiply(const Parameters& p, const Place& at, int time, const Terms& terms, const States& states,
                              Exchange<Config>& exchange, const Weights<Config>& weights, Sums& sums) {
    if constexpr (STAGE < Config::STAGES) {
      const Value operand = Cell::template operand<STAGE>(p, time, at.row, at.direction, at.unit, terms, states, sums);
      // The padding's weights are zeros, which would still turn an infinity into NaN.
      const auto& vectors = exchange.all_gather(at.padded_unit, at.padded_unit < Config::UNITS ? operand : Value(0));
      weights.template multiply<Config::STAGE_GATES[STAGE], Config::STAGE_GATES[STAGE + 1]>(p, vectors, sums);
      multiply<STAGE + 1>(p, at, time, terms, states, exchange, weights, sums);
    }
  }

  template <class Parameters> static DEVICE void store(const Parameters& p, const Place& at, int position, Value value) {
    if (at.stores) Cell::store(p, position, at.row, at.direction, at.unit, value);
  }
};

}  // namespace mlcc::recurrence
