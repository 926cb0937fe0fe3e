// Turns dot products into scores with the generated `Score`, whose parts are each computed as seldom as they can be.
//
// Element i of a thread's dot products belongs to its row i / 2 % 2 and to key 8 (i / 4) + 2 quad_lane + i % 2.
#pragma once
#include <mlcc/attention/tile.cuh>

namespace mlcc::attention {

template <class Config, class Score> struct Scorer {
  using BlockTile = Tile<Config, Score>;
  static constexpr int TILE_N = Config::TILE_N, KEYS_PER_THREAD = ceil_divide(TILE_N, BlockTile::GROUP_THREADS);

  struct alignas(8) KeyPair {
    typename Score::KeyTerms lanes[2];
  };
  struct Shared {
    KeyPair key_terms[Config::DEPTH_GROUPS][2][Score::HAS_KEY_TERMS ? TILE_N / 2 : 1];  // Steps use the two in turn.
  };

  Shared& shared;
  const BlockTile& tile;
  typename Score::QueryTerms query_terms[2];
  typename Score::KeyLoads key_loads[KEYS_PER_THREAD];
  typename Score::PairTerms pair_terms[TILE_N / 4];

  DEVICE Scorer(Shared& shared, const BlockTile& tile) : shared(shared), tile(tile) {}

  template <class Parameters> DEVICE void load_query_terms(const Parameters& p) {
    EACH_LANE(2) query_terms[lane] = Score::query_terms(p, tile.batch, tile.query(lane));
  }

  // A key's loads start a step ahead, and nothing uses them, which would stall the warp, until its terms are
  // published in shared memory. A group barrier follows that.
  template <class Parameters> DEVICE void load_key_terms(const Parameters& p, int first_key) {
    if constexpr (Score::HAS_KEY_TERMS) {
      EACH_LANE(KEYS_PER_THREAD) key_loads[lane] = Score::key_loads(p, tile.batch, assigned_key(first_key, lane));
    }
  }
  template <class Parameters> DEVICE void publish_key_terms(const Parameters& p, int step, int first_key) {
    if constexpr (Score::HAS_KEY_TERMS) {
      UNROLL_ALL for (int i = 0; i < KEYS_PER_THREAD; ++i) {
        const int key = i * BlockTile::GROUP_THREADS + tile.thread();
        const auto terms = Score::key_terms(p, tile.batch, assigned_key(first_key, i), key_loads[i]);
        if (key < TILE_N) shared.key_terms[tile.depth_group][step % 2][key / 2].lanes[key % 2] = terms;
      }
    }
  }
  DEVICE int assigned_key(int first_key, int i) const {
    return min(first_key + min(i * BlockTile::GROUP_THREADS + tile.thread(), TILE_N - 1), tile.keys - 1);
  }

  template <class Parameters> DEVICE void load_pair_terms(const Parameters& p, int first_key) {
    if constexpr (Score::HAS_PAIR_TERMS) {
      UNROLL_ALL for (int i = 0; i < TILE_N / 4; ++i) {
        const int chunk = quotient(first_key, 2) + i / 2 * 4 + tile.quad_lane();
        pair_terms[i] = {};
        if (Config::WHOLE_BLOCKS || 2 * chunk < tile.keys)
          pair_terms[i] = Score::pair_terms(p, tile.batch, tile.query(i % 2), chunk);
      }
    }
  }

  // Afterwards, `x` times `Score::SCALE` is the score, and keys past the end have -inf.
  template <class Parameters> DEVICE void apply(const Parameters& p, float (&x)[TILE_N / 2], int step, int first_key) {
    const int own_key = first_key + 2 * tile.quad_lane();
    // Pinning keeps the rarer cases behind branches, where the compiler would select each score on every step.
    if (tile.is_inside_band(first_key)) {
      evaluate<false>(p, x, step, own_key);
    } else {
      evaluate<true>(p, x, step, own_key);
      ptx::pin_registers(x);
    }
    if (!Config::WHOLE_BLOCKS && first_key + TILE_N > tile.keys) {
      UNROLL_ALL for (int i = 0; i < TILE_N / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= tile.keys - own_key) x[i] = -infinity();
      }
      ptx::pin_registers(x);
    }
  }

  template <bool TESTS_BAND, class Parameters>
  DEVICE void evaluate(const Parameters& p, float (&x)[TILE_N / 2], int step, int own_key) {
    UNROLL_ALL for (int group = 0; group < TILE_N / 8; ++group) {
      KeyPair pair = {};
      if constexpr (Score::HAS_KEY_TERMS)
        pair = shared.key_terms[tile.depth_group][step % 2][4 * group + tile.quad_lane()];
      UNROLL_ALL for (int i = 4 * group; i < 4 * group + 4; ++i) {
        const int row = i / 2 % 2, lane = i % 2, offset = 8 * group + lane, query = tile.query(row);
        const int key = Score::READS_MEMORY ? min(own_key + offset, tile.keys - 1) : own_key + offset;
        const typename Score::Terms terms{query_terms[row], pair.lanes[lane], pair_terms[i / 2]};
        const bool in_band = (!Score::HAS_LOWEST || offset >= query + tile.lowest - own_key) &&
                             (!Score::HAS_HIGHEST || offset <= query + tile.highest - own_key);
        const float inside = Score::inside(p, tile.batch, query, key, lane, x[i], terms);
        x[i] = !TESTS_BAND || in_band ? inside : Score::outside(p, tile.batch, query, key, lane, x[i], terms);
      }
    }
  }
};

}  // namespace mlcc::attention
