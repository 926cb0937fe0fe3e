// Which queries a block computes, and which blocks of keys it visits.
//
// A block has TILE_M queries, 16 to a warp, and takes TILE_N keys in a step. A depth group is the warps that cover all
// of those queries and share keys and values. Two groups take alternate blocks of keys, and merge their results at the
// end: split-K within the block.
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc::attention {

// `count` blocks of keys from `first` on, wrapping around after the last.
struct Sweep {
  int first, count;
};

template <class Config, class Score> struct Tile {
  static constexpr int TILE_M = Config::TILE_M, TILE_N = Config::TILE_N, DEPTH_GROUPS = Config::DEPTH_GROUPS;
  static constexpr int GROUP_THREADS = 2 * TILE_M, THREADS = DEPTH_GROUPS * GROUP_THREADS;

  int batch, first_query, queries, keys;
  int lowest, highest;    // The band, as bounds on key - query.
  int depth_group, warp;  // The warp counts within its group.

  template <class Parameters> DEVICE Tile(const Parameters& p, int index) {
    queries = Config::queries(p), keys = Config::keys(p);
    const int tiles = ceil_divide(queries, TILE_M), batches = Config::batches(p);
    if constexpr (Config::SKIPS) {  // The last queries see the most keys, so they start first.
      batch = remainder_of(index, batches), first_query = (tiles - 1 - quotient(index, batches)) * TILE_M;
    } else {  // Blocks that read the same keys run together.
      batch = quotient(index, tiles), first_query = remainder_of(index, tiles) * TILE_M;
    }
    lowest = Score::lowest(p, batch), highest = Score::highest(p, batch);
    warp = warp_index();
    depth_group = DEPTH_GROUPS > 1 ? quotient(warp, TILE_M / 16) : 0;
    warp -= depth_group * (TILE_M / 16);
  }

  DEVICE int thread() const { return threadIdx.x % GROUP_THREADS; }
  DEVICE int quad_lane() const { return threadIdx.x % 4; }
  // A thread has two rows of the tile, and shares them with the rest of its quad.
  DEVICE int row(int which) const { return 16 * warp + threadIdx.x % 32 / 4 + 8 * which; }
  // Rows past the end repeat the last query, and are never stored.
  DEVICE int query(int which) const { return min(first_query + row(which), queries - 1); }
  DEVICE void sync_group() const { ptx::named_barrier(1 + depth_group, GROUP_THREADS); }

  DEVICE int blocks() const { return ceil_divide(keys, TILE_N); }
  // The blocks that can matter, unless a row has no unmasked key.
  DEVICE Sweep needed() const {
    if constexpr (!Config::SKIPS) return {0, blocks()};
    const int begin = Score::HAS_LOWEST ? max(first_query + lowest, 0) : 0;
    const int end = Score::HAS_HIGHEST ? min(min(first_query + TILE_M, queries) + highest, keys) : keys;
    if (begin >= end) return {0, 0};
    return {quotient(begin, TILE_N), ceil_divide(end, TILE_N) - quotient(begin, TILE_N)};
  }
  DEVICE Sweep all_but(Sweep sweep) const { return {sweep.first + sweep.count, blocks() - sweep.count}; }

  // This group's share of a sweep.
  DEVICE int steps(Sweep sweep) const { return quotient(sweep.count + DEPTH_GROUPS - 1 - depth_group, DEPTH_GROUPS); }
  DEVICE int first_key(Sweep sweep, int step) const {
    const int block = sweep.first + step * DEPTH_GROUPS + depth_group;
    return (Config::REVISITS && block >= blocks() ? block - blocks() : block) * TILE_N;
  }

  // Whether all of this warp's scores in a block are inside the band.
  DEVICE bool is_inside_band(int first_key) const {
    const int corner = first_key - (first_query + 16 * warp);
    return (!Score::HAS_LOWEST || corner - 15 >= lowest) && (!Score::HAS_HIGHEST || corner + TILE_N - 1 <= highest);
  }
};

}  // namespace mlcc::attention
