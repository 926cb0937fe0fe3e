// Flash attention: the keys are taken a block at a time with a running softmax, so the scores never leave L1.
//
// Everything is transposed, with the queries along the lanes. The softmax then needs nothing across lanes, and both
// products read the keys and the values where they lie. Only a block's queries and results are turned around.
//
// The generated Body has DEPTH and COLUMNS of a head, batches(p), queries(p) and keys(p); query(p, batch, query,
// chunk); key_matrix(p, batch) with key_pitch(p), and the same for values; score(p, batch, chunk, key, dots) for a
// chunk of queries; and first_key(p, batch, query) and end_key(p, batch, query), outside which a mask hides all.
// Epilogue is a GEMM's.
#pragma once
#include <mlcc/micro_kernel.h>

namespace mlcc {

// The softmax's total is 0 if every key is masked, and NaN if a score is.
template <class Body> INLINE Floats normalised(Floats sums, Floats total) {
  return Body::ZERO_NAN_WEIGHTS ? (total > 0 ? sums / total : Floats{}) : sums / total;
}

template <class Config, class Body, class Epilogue> struct FlashAttention {
  static constexpr int QUERIES = Config::VECTORS * LANES, KEYS = Config::KEYS;
  static constexpr int DEPTH_CHUNKS = ceil_divide(Body::DEPTH, LANES);
  static constexpr int COLUMN_CHUNKS = ceil_divide(Body::COLUMNS, LANES);
  static constexpr int KEY_ROWS = Config::KEY_ROWS, COLUMN_ROWS = Config::COLUMN_ROWS;
  static_assert(KEYS % KEY_ROWS == 0);

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    const int blocks = ceil_divide(Body::queries(p), QUERIES);
    const float cycles = Config::VECTORS / 2.f * Body::keys(p) * (Body::DEPTH + Body::COLUMNS);
    team.divide(int64_t(Body::batches(p)) * blocks, cycles, [&](int64_t item, int64_t last, char* scratch) {
      for (; item < last; ++item) {
        const int batch = item / blocks, first_query = item % blocks * QUERIES;
        if (Body::queries(p) - first_query > Config::FEWER_VECTORS * LANES)
          reinterpret_cast<Block<Config::VECTORS>*>(scratch)->attend(p, batch, first_query);
        else if constexpr (Config::FEWER_VECTORS > 0)
          reinterpret_cast<Block<Config::FEWER_VECTORS>*>(scratch)->attend(p, batch, first_query);
      }
    });
  }

 private:
  template <int VECTORS> struct Block {
    static constexpr int WIDTH = VECTORS * LANES;
    using Line = Floats[VECTORS];
    Line queries[DEPTH_CHUNKS * LANES], weights[KEYS], sums[COLUMN_CHUNKS * LANES + COLUMN_ROWS];
    Line greatest, total, correction;

    template <class Parameters> void attend(const Parameters p, int batch, int first_query) {
      static_assert(sizeof(Block) <= Config::SCRATCH_BYTES);
      const int last_query = min(first_query + WIDTH, Body::queries(p)) - 1;
      load_queries(p, batch, first_query, last_query);

      int first_key = Body::first_key(p, batch, first_query), end_key = Body::end_key(p, batch, last_query);
      for (bool is_settled = false; !is_settled; first_key = 0, end_key = Body::keys(p)) {
        for (Line& line : sums) EACH_LANE(VECTORS) line[lane] = Floats{};
        EACH_LANE(VECTORS) greatest[lane] = splat(-infinity()), total[lane] = Floats{};
        for (int key = first_key; key < end_key; key += KEYS) {
          const int count = min(KEYS, end_key - key);
          multiply_keys(p, batch, key, count);
          soften(p, batch, first_query / LANES, key, count);
          multiply_values(p, batch, key, count);
        }
        is_settled =
            !Body::MUST_CHECK_ROWS || end_key - first_key == Body::keys(p) || all_see_a_key(last_query - first_query);
      }
      store_results(p, batch, first_query, last_query);
    }

    // Behind a mask that is finite, a query with no other key attends to all, the skipped ones included.
    bool all_see_a_key(int last) const {
      Mask blind = {};
      EACH_LANE(VECTORS) blind |= (greatest[lane] < -1e29f) & (LANE_NUMBERS + lane * LANES <= last);
      return !any_lane(blind);
    }

    template <class Parameters> OUT_OF_LINE void load_queries(const Parameters p, int batch, int first, int last) {
      for (int vector = 0; vector < VECTORS; ++vector) {
        for (int chunk = 0; chunk < DEPTH_CHUNKS; ++chunk) {
          Floats square[LANES];
          EACH_LANE(LANES) square[lane] = Body::query(p, batch, min(first + vector * LANES + lane, last), chunk);
          transpose(square);
          EACH_LANE(LANES) queries[chunk * LANES + lane][vector] = square[lane];
        }
      }
    }

    template <class Parameters>
    OUT_OF_LINE void multiply_keys(const Parameters p, int batch, int first_key, int count) {
      for (int key = 0; key < count; key += KEY_ROWS) {
        Tile<KEY_ROWS, VECTORS> tile;
        const float *lines[KEY_ROWS], *panel = reinterpret_cast<float*>(queries);
        tile.point_at(lines, Body::key_matrix(p, batch) + (first_key + key) * Body::key_pitch(p), Body::key_pitch(p),
                      count - key);
        for (int row = 0; row < KEY_ROWS; ++row) {  // Rows lie too far apart for the hardware to guess the next.
          for (int depth = 0; depth < Body::DEPTH; depth += LINE_BYTES / sizeof(float))
            __builtin_prefetch(lines[row] + KEY_ROWS * Body::key_pitch(p) + depth);
        }
        tile.multiply(lines, 1, Body::DEPTH, panel, NoLookahead());
        tile.store(reinterpret_cast<float*>(weights[key]), WIDTH);
      }
    }

    // Turns the dot products into weights relative to the greatest score so far.
    template <class Parameters>
    OUT_OF_LINE void soften(const Parameters p, int batch, int first_chunk, int first_key, int count) {
      Line latest, base, added;
      UNROLL_ALL EACH_LANE(VECTORS) latest[lane] = greatest[lane], added[lane] = Floats{};
      for (int key = 0; key < count; ++key) UNROLL_ALL EACH_LANE(VECTORS) {
        weights[key][lane] = Body::score(p, batch, first_chunk + lane, first_key + key, weights[key][lane]);
        latest[lane] = simd::at_least(latest[lane], weights[key][lane]);
      }
      UNROLL_ALL EACH_LANE(VECTORS) base[lane] = latest[lane] == -infinity() ? Floats{} : latest[lane];
      for (int key = 0; key < count; ++key) {
        for (int column = 0; column < Body::COLUMNS; column += LINE_BYTES / sizeof(float))
          __builtin_prefetch(Body::value_matrix(p, batch) + (first_key + key) * Body::value_pitch(p) + column, 0, 2);
        UNROLL_ALL EACH_LANE(VECTORS) added[lane] += weights[key][lane] = simd::exp(weights[key][lane] - base[lane]);
      }
      UNROLL_ALL EACH_LANE(VECTORS) {
        correction[lane] = simd::exp(greatest[lane] - base[lane]);
        total[lane] = total[lane] * correction[lane] + added[lane];
        greatest[lane] = latest[lane];
      }
    }

    template <class Parameters>
    OUT_OF_LINE void multiply_values(const Parameters p, int batch, int first_key, int count) {
      constexpr int ROWS = COLUMN_ROWS;
      const float* values = Body::value_matrix(p, batch) + first_key * Body::value_pitch(p);
      for (int column = 0; column < Body::COLUMNS; column += ROWS) {
        Tile<ROWS, VECTORS> tile;
        const float *lines[ROWS], *panel = reinterpret_cast<float*>(weights);
        tile.point_at(lines, values + column, 1, Body::COLUMNS % ROWS ? Body::COLUMNS - column : ROWS);
        EACH_SUM tile.sums[row][vector] = sums[column + row][vector] * correction[vector];
        tile.multiply(lines, Body::value_pitch(p), count, panel, NoLookahead());
        tile.store(reinterpret_cast<float*>(sums[column]), WIDTH);
      }
    }

    template <class Parameters> OUT_OF_LINE void store_results(const Parameters p, int batch, int first, int last) {
      for (int vector = 0; vector < VECTORS; ++vector, first += LANES) {
        for (int chunk = 0; chunk < COLUMN_CHUNKS; ++chunk) {
          Floats square[LANES];
          EACH_LANE(LANES) square[lane] = normalised<Body>(sums[chunk * LANES + lane][vector], total[vector]);
          transpose(square);
          EACH_LANE(min(LANES, last + 1 - first)) Epilogue::store(p, batch, first + lane, chunk, square[lane]);
        }
      }
    }
  };
};

}  // namespace mlcc
