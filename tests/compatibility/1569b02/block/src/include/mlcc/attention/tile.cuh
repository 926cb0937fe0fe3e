// Which queries a block computes, and which blocks of keys it visits.
//
// A warp has 16 queries. A team is the warps that cover all of the block's queries and share keys and values.
// Where there are two teams, they take alternate blocks of keys and merge their results at the end.
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc::attention {

// `count` blocks of keys from `first` on, wrapping around after the last.
struct Sweep {
  int first, count;
};

template <class Config, class Score> struct Tile {
  static constexpr int QUERIES = Config::QUERIES, KEYS = Config::KEYS, TEAMS = Config::TEAMS;
  static constexpr int TEAM_THREADS = 2 * QUERIES, THREADS = TEAMS * TEAM_THREADS;

  int batch, first_query, queries, keys;
  int lowest, highest;  // The band, as bounds on key - query.
  int team, warp;       // The warp counts within its team.

  template <class Parameters> DEVICE Tile(const Parameters& p, int index) {
    queries = Config::queries(p), keys = Config::keys(p);
    const int tiles = ceil_divide(queries, QUERIES), batches = Config::batches(p);
    if constexpr (Config::SKIPS) {  // The last queries see the most keys, so they start first.
      batch = remainder_of(index, batches), first_query = (tiles - 1 - quotient(index, batches)) * QUERIES;
    } else {  // Blocks that read the same keys run together.
      batch = quotient(index, tiles), first_query = remainder_of(index, tiles) * QUERIES;
    }
    lowest = Score::lowest(p, batch), highest = Score::highest(p, batch);
    warp = warp_index();
    team = TEAMS > 1 ? quotient(warp, QUERIES / 16) : 0;
    warp -= team * (QUERIES / 16);
  }

  DEVICE int thread() const { return threadIdx.x % TEAM_THREADS; }
  DEVICE int quad_lane() const { return threadIdx.x % 4; }
  // A thread has two rows of the tile, and shares them with the rest of its quad.
  DEVICE int row(int which) const { return 16 * warp + threadIdx.x % 32 / 4 + 8 * which; }
  // Rows past the end repeat the last query, and are never stored.
  DEVICE int query(int which) const { return min(first_query + row(which), queries - 1); }
  DEVICE void sync_team() const { ptx::named_barrier(1 + team, TEAM_THREADS); }

  DEVICE int blocks() const { return ceil_divide(keys, KEYS); }
  // The blocks that can matter, unless a row has no unmasked key.
  DEVICE Sweep needed() const {
    if constexpr (!Config::SKIPS) return {0, blocks()};
    const int begin = Score::HAS_LOWEST ? max(first_query + lowest, 0) : 0;
    const int end = Score::HAS_HIGHEST ? min(min(first_query + QUERIES, queries) + highest, keys) : keys;
    if (begin >= end) return {0, 0};
    return {quotient(begin, KEYS), ceil_divide(end, KEYS) - quotient(begin, KEYS)};
  }
  DEVICE Sweep all_but(Sweep sweep) const { return {sweep.first + sweep.count, blocks() - sweep.count}; }

  // This team's share of a sweep.
  DEVICE int steps(Sweep sweep) const { return quotient(sweep.count + TEAMS - 1 - team, TEAMS); }
  DEVICE int first_key(Sweep sweep, int step) const {
    const int block = sweep.first + step * TEAMS + team;
    return (Config::REVISITS && block >= blocks() ? block - blocks() : block) * KEYS;
  }

  // Whether all of this warp's scores in a block are inside the band.
  DEVICE bool is_inside_band(int first_key) const {
    const int corner = first_key - (first_query + 16 * warp);
    return (!Score::HAS_LOWEST || corner - 15 >= lowest) && (!Score::HAS_HIGHEST || corner + KEYS - 1 <= highest);
  }
};

}  // namespace mlcc::attention
