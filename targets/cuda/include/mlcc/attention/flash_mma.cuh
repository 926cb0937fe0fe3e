// Flash attention's mainloop with cp.async and mma.sync: every target, every format, and head sizes up to 256.
#pragma once
#include <mlcc/attention/flash.cuh>

namespace mlcc::attention {

template <class Config, class Score> struct MmaMainloop {
  using BlockTile = Tile<Config, Score>;
  static constexpr ptx::Format FORMAT = Config::FORMAT;
  static constexpr bool IS_TF32 = FORMAT == ptx::Format::TFloat32;
  static constexpr int TILE_M = Config::TILE_M, TILE_N = Config::TILE_N, STAGES = Config::STAGES,
                       DEPTH_GROUPS = Config::DEPTH_GROUPS;
  static constexpr int PANELS = Config::COLUMNS / 8, COUNT = 4;
  static_assert(STAGES == (Config::MOST_STEPS > 1 ? 2 : 1));

  // Matrices are handled in units of 16 bytes, and one instruction multiplies two units of depth.
  static constexpr int UNIT = IS_TF32 ? 4 : 8, DEPTH_UNITS = Config::DEPTH / UNIT,
                       COLUMN_UNITS = Config::COLUMNS / UNIT;
  // A spare unit makes the pitch odd, which spreads eight rows over all the banks.
  template <int ROWS, int UNITS> using Matrix = uint4[ROWS][UNITS + 1];
  struct Matrices {
    Matrix<TILE_M, DEPTH_UNITS> queries;
    Matrix<TILE_N, DEPTH_UNITS> keys[DEPTH_GROUPS][STAGES];
    Matrix<TILE_N, COLUMN_UNITS> values[DEPTH_GROUPS][STAGES];
  };
  struct Barriers {};

  Matrices& shared;
  Barriers& barriers;
  const BlockTile& tile;
  bool has_queries = false;
  float sums[PANELS][COUNT] = {};

  // ---- Copies ----

  // Calls `visit(row, unit)` for the units of a matrix that fall to one of THREADS threads.
  template <int THREADS, int ROWS, int UNITS, class Visit> static DEVICE void each_unit(Visit visit) {
    constexpr int ACROSS = UNITS % 8 == 0 ? 8 : UNITS % 4 == 0 ? 4 : 2, DOWN = THREADS / ACROSS;
    const int thread = threadIdx.x % THREADS;
    UNROLL(4) for (int first = 0; first < ROWS; first += DOWN) {
      const int row = first + thread / ACROSS;
      if (ROWS % DOWN == 0 || row < ROWS) {
        UNROLL_ALL for (int unit = 0; unit < UNITS; unit += ACROSS) visit(row, unit + thread % ACROSS);
      }
    }
  }
  // Rows from `first` on, of a matrix with `rows` rows of WIDTH elements. The rest is filled with zeros.
  template <int THREADS, int WIDTH, int ROWS, int PITCH, class Source>
  static DEVICE void copy(uint4 (&matrix)[ROWS][PITCH], Source source, int first, int rows) {
    each_unit<THREADS, ROWS, PITCH - 1>([&](int row, int unit) {
      const bool is_padding = WIDTH < (PITCH - 1) * UNIT && unit * UNIT >= WIDTH;
      const auto* address = source.start + min(first + row, rows - 1) * source.stride + (is_padding ? 0 : unit * UNIT);
      ptx::cp_async_16(&matrix[row][unit], address, first + row < rows && !is_padding ? 16 : 0);
    });
  }
  // Each thread rounds what it has copied, once, so that the warps need not round each fragment that they read.
  template <int THREADS, int ROWS, int PITCH> static DEVICE void round_copies(uint4 (&matrix)[ROWS][PITCH]) {
    if constexpr (IS_TF32) {
      each_unit<THREADS, ROWS, PITCH - 1>([&](int row, int unit) {
        const uint4 x = matrix[row][unit];
        const auto round = [](uint32_t bits) { return tf32_bits(__uint_as_float(bits)); };
        matrix[row][unit] = {round(x.x), round(x.y), round(x.z), round(x.w)};
      });
    }
  }
  static DEVICE uint32_t tf32_bits(float x) { return __float_as_uint(ptx::round_to_tf32(x)); }

  template <class Parameters> DEVICE void prepare(const Parameters&) {}
  static DEVICE void retire(Barriers&, int) {}
  template <class Parameters> DEVICE void load_queries(const Parameters& p) {
    copy<DEPTH_GROUPS * BlockTile::GROUP_THREADS, Config::HEAD>(shared.queries, Config::query_rows(p, tile.batch),
                                                                tile.first_query, tile.queries);
    ptx::cp_async_commit();
  }
  template <class Parameters> DEVICE void load_block(const Parameters& p, Sweep sweep, int step) {
    if (step < Config::MOST_STEPS && step < tile.steps(sweep)) {
      const int first = tile.first_key(sweep, step);
      copy<BlockTile::GROUP_THREADS, Config::HEAD>(keys(step), Config::key_rows(p, tile.batch), first, tile.keys);
      copy<BlockTile::GROUP_THREADS, 8 * Config::CHUNKS>(values(step), Config::value_rows(p, tile.batch), first,
                                                         tile.keys);
    }
    ptx::cp_async_commit();
  }
  template <class Parameters> DEVICE void start(const Parameters& p, Sweep sweep) { load_block(p, sweep, 0); }

  DEVICE auto& keys(int step) { return shared.keys[tile.depth_group][remainder_of(step, STAGES)]; }
  DEVICE auto& values(int step) { return shared.values[tile.depth_group][remainder_of(step, STAGES)]; }

  // ---- The two GEMMs ----

  DEVICE void dot_products(float (&x)[TILE_N / 2], int step) {
    const int lane = threadIdx.x % 32;
    float d[TILE_N / 8][4] = {};
    UNROLL(8) for (int unit = 0; unit < DEPTH_UNITS; unit += 2) {
      uint32_t a[4], b[4];
      ptx::ldmatrix_x4(a, &shared.queries[16 * tile.warp + lane % 16][unit + lane / 16]);
      UNROLL_ALL for (int part = 0; part < TILE_N / 16; ++part) {
        ptx::ldmatrix_x4(b, &keys(step)[16 * part + lane / 16 * 8 + lane % 8][unit + lane / 8 % 2]);
        ptx::mma<FORMAT>(d[2 * part], a, b[0], b[1]);
        ptx::mma<FORMAT>(d[2 * part + 1], a, b[2], b[3]);
      }
    }
    UNROLL_ALL for (int i = 0; i < TILE_N / 2; ++i) x[i] = d[i / 4][i % 4];
  }

  DEVICE void add_sums_16_bit(const float (&x)[TILE_N / 2], int step) {
    const int lane = threadIdx.x % 32;
    UNROLL_ALL for (int part = 0; part < TILE_N / 16; ++part) {
      uint32_t a[4], b[4];
      pack_weights<FORMAT>(a, x, part);
      UNROLL_ALL for (int panel = 0; panel < PANELS; panel += 2) {
        ptx::ldmatrix_x4_trans(b, &values(step)[16 * part + lane % 16][panel + lane / 16]);
        ptx::mma<FORMAT>(sums[panel], a, b[0], b[1]);
        ptx::mma<FORMAT>(sums[panel + 1], a, b[2], b[3]);
      }
    }
  }

  // ldmatrix cannot transpose 32-bit elements, but a product allows its depth and its columns in any order.
  // Depths q and q + 4 are keys 2q and 2q + 1, whose weights the thread already has. Column g of four consecutive
  // panels is the four columns of one unit, so one load serves them all.
  DEVICE void add_sums_tf32(const float (&x)[TILE_N / 2], int step) {
    UNROLL_ALL for (int i = 0; i < TILE_N / 2; i += 4) {
      const uint32_t a[4] = {tf32_bits(x[i]), tf32_bits(x[i + 2]), tf32_bits(x[i + 1]), tf32_bits(x[i + 3])};
      UNROLL_ALL for (int panel = 0; panel < PANELS; panel += 4) {
        const int key = 2 * i + 2 * tile.quad_lane(), unit = 2 * panel + threadIdx.x % 32 / 4;
        const uint4 even = values(step)[key][unit], odd = values(step)[key + 1][unit];
        ptx::mma<FORMAT>(sums[panel], a, even.x, odd.x);
        ptx::mma<FORMAT>(sums[panel + 1], a, even.y, odd.y);
        ptx::mma<FORMAT>(sums[panel + 2], a, even.z, odd.z);
        ptx::mma<FORMAT>(sums[panel + 3], a, even.w, odd.w);
      }
    }
  }

  template <class Parameters>
  DEVICE void run(const Parameters& p, Sweep sweep, Scorer<Config, Score>& scorer, OnlineSoftmax<Score>& softmax) {
    const int steps = min(tile.steps(sweep), Config::MOST_STEPS);
    if (steps > 0) scorer.load_key_terms(p, tile.first_key(sweep, 0));
    if (!has_queries) {
      ptx::cp_async_wait<1>();
      round_copies<DEPTH_GROUPS * BlockTile::GROUP_THREADS>(shared.queries);
      if constexpr (DEPTH_GROUPS > 1) sync_threads<BlockTile::THREADS>();
      has_queries = true;
    }
    UNROLL(1) for (int step = 0; step < steps; ++step) {
      scorer.load_pair_terms(p, tile.first_key(sweep, step));
      ptx::cp_async_wait<0>();
      round_copies<BlockTile::GROUP_THREADS>(keys(step));
      round_copies<BlockTile::GROUP_THREADS>(values(step));
      scorer.publish_key_terms(p, step, tile.first_key(sweep, step));
      tile.sync_group();  // This step's block is complete, and the last step's is used up.
      load_block(p, sweep, step + 1);
      if (step + 1 < steps) scorer.load_key_terms(p, tile.first_key(sweep, step + 1));

      float x[TILE_N / 2];
      dot_products(x, step);
      scorer.apply(p, x, step, tile.first_key(sweep, step));
      softmax.update(x);
      softmax.rescale_sums(sums);
      if constexpr (IS_TF32) add_sums_tf32(x, step);
      else add_sums_16_bit(x, step);
    }
  }

  DEVICE Vector<float, 8> chunk(int row, int group) {
    if constexpr (IS_TF32) {  // The order of its columns leaves each thread with eight adjacent ones.
      Vector<float, 8> x;
      EACH_LANE(8) x[lane] = sums[4 * group + lane % 4][2 * row + lane / 4];
      return x;
    } else {
      return transposed_chunk(sums, row, group);
    }
  }
};

// Where a matrix is in global memory.
template <class T, class Offset = int> struct Rows {
  const T* start;
  Offset stride;
};

}  // namespace mlcc::attention
