// Flash attention's mainloop with TMA and wgmma (sm_90), for 16-bit formats.
//
// There is no producer warp, whose registers would cost a resident block. Two threads of each group refill its ring
// of keys and values while the group waits for the tensor cores anyway.
#pragma once
#include <mlcc/attention/flash.cuh>

namespace mlcc::attention {

template <class Config, class Score> struct WgmmaMainloop {
  using BlockTile = Tile<Config, Score>;
  static constexpr ptx::Format FORMAT = Config::FORMAT;
  static constexpr int TILE_M = Config::TILE_M, TILE_N = Config::TILE_N, STAGES = Config::STAGES,
                       DEPTH_GROUPS = Config::DEPTH_GROUPS;
  // Matrices are cut into panels of 64 columns, whose rows are the 128 bytes that the swizzle spans.
  static constexpr int ROW_BYTES = 128, DEPTH_PANELS = ceil_divide(Config::DEPTH, 64);
  static constexpr int PANELS = Config::COLUMNS / 64, COUNT = 32;
  static constexpr bool REFILLS = Config::MOST_STEPS > STAGES;
  static_assert(STAGES >= 2 || !REFILLS, "a step's values are still in use during the next");
  enum { QUERY_MAP, KEY_MAP, VALUE_MAP };  // Also the warp, within its group, that copies the matrix.

  struct Ring {
    unsigned char keys[STAGES][DEPTH_PANELS][TILE_N * ROW_BYTES], values[STAGES][PANELS][TILE_N * ROW_BYTES];
  };
  struct Matrices {
    unsigned char queries[DEPTH_PANELS][TILE_M * ROW_BYTES];
    Ring rings[DEPTH_GROUPS];
  };
  struct Barriers {
    uint64_t has_queries, has_keys[DEPTH_GROUPS][STAGES], has_values[DEPTH_GROUPS][STAGES];
  };

  Matrices& shared;
  Barriers& barriers;
  const BlockTile& tile;
  int earlier_steps = 0;  // Those of the first sweep, during the second.
  float sums[PANELS][COUNT] = {};

  DEVICE int stage(int step) const { return remainder_of(earlier_steps + step, STAGES); }
  DEVICE int parity(int step) const { return quotient(earlier_steps + step, STAGES) % 2; }
  DEVICE bool copies(int map) const { return tile.warp == map && ptx::elect_one(); }

  // ---- Copies ----

  template <class Parameters> DEVICE void prepare(const Parameters& p) {
    if (tile.depth_group == 0 && copies(QUERY_MAP)) {
      EACH_LANE(3) ptx::prefetch_tensor_map(&p.maps[lane]);
      ptx::mbar_init(&barriers.has_queries, 1);
      UNROLL_ALL for (int i = 0; i < DEPTH_GROUPS * STAGES; ++i) {
        ptx::mbar_init(&barriers.has_keys[i / STAGES][i % STAGES], 1);
        ptx::mbar_init(&barriers.has_values[i / STAGES][i % STAGES], 1);
      }
      ptx::mbar_init_fence();
    }
    sync_threads<BlockTile::THREADS>();
  }
  static DEVICE void retire(Barriers& barriers, int lane) {
    static_assert(sizeof barriers <= 32 * sizeof(uint64_t));
    if (lane < int(sizeof barriers / sizeof(uint64_t))) ptx::mbar_invalidate(&barriers.has_queries + lane);
  }

  template <int WIDE, int BYTES>
  static DEVICE void copy(unsigned char (&panels)[WIDE][BYTES], const void* map, uint64_t* barrier, int row,
                          int matrix) {
    ptx::mbar_arrive_expect(barrier, WIDE * BYTES);
    UNROLL_ALL for (int i = 0; i < WIDE; ++i) ptx::tma_load(panels[i], map, barrier, {64 * i, row, matrix});
  }
  template <class Parameters> DEVICE void load_queries(const Parameters& p) {
    if (tile.depth_group == 0 && copies(QUERY_MAP))
      copy(shared.queries, &p.maps[QUERY_MAP], &barriers.has_queries, tile.first_query,
           Config::query_matrix(p, tile.batch));
  }
  template <class Parameters> DEVICE void load_keys(const Parameters& p, Sweep sweep, int step) {
    if (step >= tile.steps(sweep)) return;
    copy(shared.rings[tile.depth_group].keys[stage(step)], &p.maps[KEY_MAP],
         &barriers.has_keys[tile.depth_group][stage(step)], tile.first_key(sweep, step),
         Config::key_matrix(p, tile.batch));
  }
  template <class Parameters> DEVICE void load_values(const Parameters& p, Sweep sweep, int step) {
    if (step >= tile.steps(sweep)) return;
    copy(shared.rings[tile.depth_group].values[stage(step)], &p.maps[VALUE_MAP],
         &barriers.has_values[tile.depth_group][stage(step)], tile.first_key(sweep, step),
         Config::value_matrix(p, tile.batch));
  }

  template <class Parameters> DEVICE void start(const Parameters& p, Sweep sweep) {
    if (copies(KEY_MAP)) EACH_LANE(STAGES) load_keys(p, sweep, lane);
    if (copies(VALUE_MAP)) EACH_LANE(STAGES) load_values(p, sweep, lane);
    __syncwarp();
  }
  // Follows a group barrier in `step`, by which the keys of the step before and the values before those are used up.
  template <class Parameters> DEVICE void refill(const Parameters& p, Sweep sweep, int step) {
    if (copies(KEY_MAP)) load_keys(p, sweep, step - 1 + STAGES);
    if (step >= 2 && copies(VALUE_MAP)) load_values(p, sweep, step - 2 + STAGES);
    __syncwarp();
  }
  DEVICE void await_keys(int step) { ptx::mbar_wait(&barriers.has_keys[tile.depth_group][stage(step)], parity(step)); }

  // ---- The two GEMMs. A descriptor moves on in units of 16 bytes. ----

  DEVICE void start_dot_products(float (&x)[TILE_N / 2], int step) {
    const uint64_t queries = ptx::wgmma_descriptor(shared.queries[0] + tile.warp / 4 * 64 * ROW_BYTES);
    const uint64_t keys = ptx::wgmma_descriptor(shared.rings[tile.depth_group].keys[stage(step)]);
    ptx::wgmma_fence();
    UNROLL_ALL for (int depth = 0; depth < Config::DEPTH; depth += 16) {
      const int panel = depth / 64 * ROW_BYTES / 16, along = depth % 64 / 8;
      ptx::wgmma<FORMAT>(x, queries + (panel * TILE_M + along), keys + (panel * TILE_N + along), depth > 0);
    }
    ptx::wgmma_commit();
  }
  DEVICE void start_sums(const uint32_t (&weights)[TILE_N / 16][4], int step) {
    const uint64_t values = ptx::wgmma_descriptor(shared.rings[tile.depth_group].values[stage(step)]);
    ptx::mbar_wait(&barriers.has_values[tile.depth_group][stage(step)], parity(step));
    pin_sums();
    ptx::wgmma_fence();
    UNROLL_ALL for (int i = 0; i < TILE_N / 16 * PANELS; ++i) {
      const int panel = i % PANELS, part = i / PANELS, row = panel * TILE_N + 16 * part;
      ptx::wgmma_register_a<FORMAT, true>(sums[panel], weights[part], values + row * ROW_BYTES / 16, true);
    }
    ptx::wgmma_commit();
  }
  DEVICE void pin_sums() { EACH_LANE(PANELS) ptx::pin_registers(sums[lane]); }

  template <class Parameters>
  DEVICE void run(const Parameters& p, Sweep sweep, Scorer<Config, Score>& scorer, OnlineSoftmax<Score>& softmax) {
    const int steps = tile.steps(sweep);
    if (steps == 0) return ptx::mbar_wait(&barriers.has_queries, 0);  // No copy may outlive the block.
    float x[TILE_N / 2];
    start_lifetime(x);
    uint32_t weights[TILE_N / 16][4];
    const auto has_step = [&](int step) { return step < Config::MOST_STEPS && step < steps; };
    const auto pass_key_terms = [&](int step) {
      scorer.publish_key_terms(p, step, tile.first_key(sweep, step));
      if (has_step(step + 1)) scorer.load_key_terms(p, tile.first_key(sweep, step + 1));
    };
    const auto weigh = [&](int step) {
      ptx::pin_registers(x);
      scorer.apply(p, x, step, tile.first_key(sweep, step));
      softmax.update(x);
    };
    const auto pack = [&] { EACH_LANE(TILE_N / 16) pack_weights<FORMAT>(weights[lane], x, lane); };

    scorer.load_key_terms(p, tile.first_key(sweep, 0));
    scorer.load_pair_terms(p, tile.first_key(sweep, 0));
    ptx::mbar_wait(&barriers.has_queries, 0);
    await_keys(0);
    start_dot_products(x, 0);
    pass_key_terms(0);
    if constexpr (Score::HAS_KEY_TERMS) tile.sync_group();
    ptx::wgmma_wait<0>();
    weigh(0);
    if constexpr (Config::REVISITS) softmax.rescale_sums(sums);
    pack();
    if (has_step(1)) await_keys(1);

    UNROLL(1) for (int step = 1; has_step(step); ++step) {  // Each softmax overlaps the step before's weighted sums.
      start_dot_products(x, step);
      start_sums(weights, step - 1);
      scorer.load_pair_terms(p, tile.first_key(sweep, step));
      pass_key_terms(step);
      if constexpr (Score::HAS_KEY_TERMS || REFILLS) tile.sync_group();
      if constexpr (REFILLS) refill(p, sweep, step);
      ptx::wgmma_wait<1>();
      weigh(step);
      ptx::pin_registers(x);
      if (step + 1 < steps) await_keys(step + 1);  // Its branch stops ptxas from hoisting the wait above the softmax.
      ptx::wgmma_wait<0>();
      pin_sums();
      softmax.rescale_sums(sums);
      pack();
    }
    start_sums(weights, steps - 1);
    ptx::wgmma_wait<0>();
    pin_sums();
    if constexpr (Config::REVISITS) earlier_steps = steps;
  }

  DEVICE Vector<float, 8> chunk(int row, int group) { return transposed_chunk(sums, row, group); }
};

}  // namespace mlcc::attention
