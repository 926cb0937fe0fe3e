// A thread's share of the recurrent weights, which it keeps for all steps, and their product with a round's vectors.
//
// A team sums over the depth for one unit, and its members take chunks of WIDTH elements in turn. Of a thread's CHUNKS
// in each gate, the first HELD stay in registers, the next CACHED in shared memory, and the rest stream from L2 in
// every step. A thread reads only the shared memory that it filled itself, so that needs no barrier.
#pragma once
#include <mlcc/combine.cuh>

namespace mlcc::recurrence {

template <class Config> class Weights {
 public:
  using Value = typename Config::Value;
  static constexpr int GATES = Config::GATES, ROWS = Config::ROWS, TEAM = Config::TEAM, WIDTH = Config::WIDTH;
  static constexpr int CHUNKS = Config::CHUNKS, HELD = Config::HELD, CACHED = Config::CACHED;
  using Stored = typename Config::Weight;
  static constexpr int CACHE_BYTES = CACHED * GATES * Config::THREADS * WIDTH * sizeof(Stored);

  DEVICE Weights(Stored* cache, int direction, int unit) : cache_(cache), direction_(direction), unit_(unit) {}

  template <class Parameters> DEVICE void fill(const Parameters& p) {
    UNROLL_ALL for (int chunk = 0; chunk < HELD; ++chunk) {
      UNROLL_ALL for (int gate = 0; gate < GATES; ++gate) held_[chunk][gate] = from_memory(p, chunk, gate);
    }
    UNROLL(2) for (int chunk = HELD; chunk < HELD + CACHED; ++chunk) {
      UNROLL_ALL for (int gate = 0; gate < GATES; ++gate)
        store<WIDTH, ALIGNED<Stored>>(cached(chunk, gate), from_memory(p, chunk, gate));
    }
  }

  // Sets the sums of the gates from FIRST up to END, for the row that is this member's.
  template <int FIRST, int END, class Parameters, int UNITS>
  DEVICE void multiply(const Parameters& p, const Value (&vectors)[ROWS][UNITS], Vector<Value, GATES>& sums) const {
    Value partial[END - FIRST][ROWS] = {};
    UNROLL_ALL for (int chunk = 0; chunk < HELD; ++chunk)
      accumulate(vectors, chunk, partial, [&](int gate) { return held_[chunk][FIRST + gate]; });
    UNROLL(4) for (int chunk = HELD; chunk < HELD + CACHED; ++chunk) {
      accumulate(vectors, chunk, partial,
                 [&](int gate) { return load<WIDTH, ALIGNED<Stored>>(cached(chunk, FIRST + gate)); });
    }
    UNROLL(2) for (int chunk = HELD + CACHED; chunk < CHUNKS; ++chunk)
      accumulate(vectors, chunk, partial, [&](int gate) { return from_memory(p, chunk, FIRST + gate); });
    UNROLL_ALL for (int gate = FIRST; gate < END; ++gate) sums[gate] = team_sum(partial[gate - FIRST]);
  }

 private:
  using Chunk = Vector<Value, WIDTH>;
  template <class T> static constexpr int ALIGNED = WIDTH * sizeof(T) <= 16 ? WIDTH : 16 / sizeof(T);

  // The number of a thread's chunk among those of the whole depth.
  static DEVICE int in_depth(int chunk) { return chunk * TEAM + threadIdx.x % TEAM; }

  template <class Parameters> DEVICE Chunk from_memory(const Parameters& p, int chunk, int gate) const {
    return Config::weights(p, direction_, gate, unit_, in_depth(chunk));
  }

  DEVICE Stored* cached(int chunk, int gate) const {
    return cache_ + (((chunk - HELD) * GATES + gate) * Config::THREADS + threadIdx.x) * WIDTH;
  }

  template <int UNITS, int COUNT, class Source>
  static DEVICE void accumulate(const Value (&vectors)[ROWS][UNITS], int chunk, Value (&partial)[COUNT][ROWS],
                                Source weights_of) {
    static_assert(UNITS % WIDTH == 0);
    const int depth = in_depth(chunk) * WIDTH;
    const bool is_inside = CHUNKS * TEAM * WIDTH <= UNITS || depth < UNITS;
    Packed<Value, WIDTH> values[ROWS];
    UNROLL_ALL for (int row = 0; row < ROWS; ++row)
      values[row] = load<WIDTH, ALIGNED<Value>>(vectors[row] + depth, is_inside);
    UNROLL_ALL for (int gate = 0; gate < COUNT; ++gate) {
      const auto weights = weights_of(gate);
      UNROLL_ALL for (int row = 0; row < ROWS; ++row)
        EACH_LANE(WIDTH) partial[gate][row] += weights[lane] * values[row][lane];
    }
  }

  // A reduce-scatter: each exchange halves the rows that a member still has, until it has only its own.
  static DEVICE Value team_sum(Value (&rows)[ROWS]) {
    UNROLL_ALL for (int half = ROWS / 2; half > 0; half /= 2) {
      const bool keeps_upper = threadIdx.x & half;
      EACH_LANE(ROWS / 2) {
        if (lane >= half) continue;
        const Value lower = rows[lane], upper = rows[lane + half];
        rows[lane] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, half);
      }
    }
    UNROLL_ALL for (int distance = ROWS; distance < TEAM; distance *= 2) rows[0] += shuffle_xor(rows[0], distance);
    return rows[0];
  }

  Chunk held_[HELD > 0 ? HELD : 1][GATES];
  Stored* cache_;
  int direction_, unit_;
};

}  // namespace mlcc::recurrence
