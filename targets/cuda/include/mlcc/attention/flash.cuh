// Flash attention: softmax(score(Q Kᵀ)) V, without the scores ever leaving the registers.
//
// This is the part that does not depend on the tensor-core instruction. A mainloop copies and multiplies:
//
//   struct Matrices, Barriers;                    // Its shared memory.
//   float sums[PANELS][COUNT];                    // The weighted sums of the values: an accumulator, in pieces.
//   void prepare(p);                              // Before the wait for the inputs.
//   static void retire(barriers, lane);           // Invalidates the mbarriers that `prepare` initialised.
//   void load_queries(p), start(p, sweep);        // Begin the copies that are needed first.
//   void run(p, sweep, scorer, softmax);
//   Vector<float, 8> chunk(row, group);           // Columns 32 group + 8 quad_lane and on. Whole warps call it.
#pragma once
#include <mlcc/attention/scorer.cuh>
#include <mlcc/attention/softmax.cuh>

namespace mlcc::attention {

// A mainloop's `chunk`, for an accumulator in the usual layout: a 4 x 4 transpose of column pairs within the quad.
template <int PANELS, int COUNT>
DEVICE Vector<float, 8> transposed_chunk(float (&sums)[PANELS][COUNT], int row, int group) {
  Vector<float, 8> x;
  EACH_LANE(8) {
    const int i = 16 * group + lane / 2 * 4 + 2 * row + lane % 2;
    x[lane] = i < PANELS * COUNT ? sums[i / COUNT % PANELS][i % COUNT] : 0.f;
  }
  UNROLL_ALL for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = threadIdx.x & bit;
    EACH_LANE(8) if (!(lane & 2 * bit)) {
      float &low = x[lane], &high = x[lane | 2 * bit];
      const float received = __shfl_xor_sync(~0u, upper ? low : high, bit);
      low = upper ? received : low, high = upper ? high : received;
    }
  }
  return x;
}

template <class Config, class Score, class Epilogue, class Mainloop> struct FlashAttention {
  using BlockTile = Tile<Config, Score>;
  using Softmax = OnlineSoftmax<Score>;
  static constexpr int DEPTH_GROUPS = Config::DEPTH_GROUPS, SUMS = Config::COLUMNS / 2, COUNT = Mainloop::COUNT;
  static_assert(DEPTH_GROUPS == 1 || DEPTH_GROUPS == 2);

  struct Shared {
    union {
      typename Mainloop::Matrices matrices;
      float4 exchanged[DEPTH_GROUPS > 1 ? (SUMS / 4 + 1) * BlockTile::GROUP_THREADS : 1];
    };
    typename Mainloop::Barriers barriers;
    typename Scorer<Config, Score>::Shared scorer;
    bool is_settled[DEPTH_GROUPS][Config::TILE_M];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int index, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const BlockTile tile(p, index);
    Mainloop mainloop{shared.matrices, shared.barriers, tile};
    Scorer<Config, Score> scorer(shared.scorer, tile);
    Softmax softmax;
    Sweep sweep = tile.needed();

    mainloop.prepare(p);
    hooks.wait_inputs();
    mainloop.load_queries(p);
    UNROLL(1) for (bool is_first = true;; is_first = false) {
      mainloop.start(p, sweep);
      if (tile.keys > 0) scorer.load_query_terms(p);
      mainloop.run(p, sweep, scorer, softmax);
      if (!Config::REVISITS || !is_first) break;
      sweep = tile.all_but(sweep);
      if (sweep.count == 0 || all_rows_are_settled(shared, tile, softmax)) break;
    }
    if constexpr (DEPTH_GROUPS > 1) merge_groups(shared, tile, mainloop, softmax);
    if (tile.depth_group > 0) return;
    store(p, tile, mainloop, softmax);
    hooks.signal_done();
  }

  static DEVICE void retire_barriers(unsigned char* memory, int lane) {
    Mainloop::retire(reinterpret_cast<Shared*>(memory)->barriers, lane);
  }

  // Whether every row has a score so far above a finite mask that the skipped keys would get weights of exactly 0.
  static DEVICE bool all_rows_are_settled(Shared& shared, const BlockTile& tile, const Softmax& softmax) {
    if (tile.quad_lane() == 0) {
      EACH_LANE(2) shared.is_settled[tile.depth_group][tile.row(lane)] = softmax.row_max[lane] > Score::CEILING / 2;
    }
    sync_threads<BlockTile::THREADS>();
    bool is_open = false;
    UNROLL_ALL for (int first = 0; first < Config::TILE_M; first += 32) {
      const int row = (first + threadIdx.x % 32) % Config::TILE_M;
      is_open |= !shared.is_settled[0][row] && !shared.is_settled[DEPTH_GROUPS - 1][row];
    }
    return !__any_sync(~0u, is_open);
  }

  // The first group adds the second's sums to its own, as if they were one more block of keys.
  static DEVICE void merge_groups(Shared& shared, const BlockTile& tile, Mainloop& mainloop, Softmax& softmax) {
    const auto slot = [&](int i) -> float4& {
      return shared.exchanged[i / 4 * BlockTile::GROUP_THREADS + tile.thread()];
    };
    const auto sum = [&](int i) -> float& { return mainloop.sums[i / COUNT][i % COUNT]; };
    sync_threads<BlockTile::THREADS>();  // Both groups are done with the matrices.
    if (tile.depth_group > 0) {
      UNROLL_ALL for (int i = 0; i < SUMS; i += 4) slot(i) = {sum(i), sum(i + 1), sum(i + 2), sum(i + 3)};
      slot(SUMS) = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
    }
    sync_threads<BlockTile::THREADS>();
    if (tile.depth_group > 0) return;
    const float4 rows = slot(SUMS);
    const float first = Softmax::weight(rows.x, softmax.raise(0, rows.x));
    const float second = Softmax::weight(rows.y, softmax.raise(1, rows.y));
    softmax.row_sum[0] += first * rows.z, softmax.row_sum[1] += second * rows.w;
    softmax.rescale_sums(mainloop.sums);
    UNROLL_ALL for (int i = 0; i < SUMS; i += 4) {
      const float4 other = slot(i);
      sum(i) += first * other.x, sum(i + 1) += first * other.y;
      sum(i + 2) += second * other.z, sum(i + 3) += second * other.w;
    }
  }

  template <class Parameters>
  static DEVICE void store(const Parameters& p, const BlockTile& tile, Mainloop& mainloop, const Softmax& softmax) {
    constexpr int GROUPS = ceil_divide(Config::CHUNKS, 4);
    Vector<float, 8> results[2][GROUPS];  // All of them come before the first branch, so that the shuffles overlap.
    UNROLL_ALL for (int row = 0; row < 2; ++row) {
      // A sum of 0 or NaN gives a row of NaN, as dividing each weight by it would.
      const float sum = softmax.quad_sum(row), factor = ptx::reciprocal_approx(sum);
      const bool is_zero = (Config::ZERO_NAN_WEIGHTS && !(sum > 0)) || tile.keys == 0;
      UNROLL_ALL for (int group = 0; group < GROUPS; ++group) {
        const Vector<float, 8> sums = mainloop.chunk(row, group);
        EACH_LANE(8) results[row][group][lane] = is_zero ? 0.f : sums[lane] * factor;
      }
    }
    UNROLL_ALL for (int i = 0; i < 2 * GROUPS; ++i) {
      const int query = tile.first_query + tile.row(i / GROUPS), chunk = 4 * (i % GROUPS) + tile.quad_lane();
      if (query < tile.queries && chunk < Config::CHUNKS) {
        const auto constants = Epilogue::load_constants(p, tile.batch, chunk);
        const auto inputs = Epilogue::load_inputs(p, tile.batch, query, chunk);
        Epilogue::store(p, tile.batch, query, chunk, results[i / GROUPS][i % GROUPS], constants, inputs);
      }
    }
  }
};

}  // namespace mlcc::attention
