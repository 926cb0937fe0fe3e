// A matrix product or convolution in strict float32. Each thread adds up outer products in a tile of registers.
#pragma once
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

// Two stages of [depth][outer] floats. The next step waits in registers while this one is multiplied.
// The operand comes four elements at a time, along whichever axis its memory is adjacent.
template <class Config, class Operand, int OUTER, int THREADS> struct FloatStages {
  static constexpr int DEPTH = Config::STEP_DEPTH, PITCH = OUTER + 4, FLOATS = 2 * DEPTH * PITCH;
  static constexpr int CHUNKS = OUTER * DEPTH / 4, PASSES = (CHUNKS + THREADS - 1) / THREADS;
  static constexpr bool ALONG_DEPTH = Operand::DEPTH_ADJACENT;
  float* stages;
  unsigned thread;
  int batch, first;
  typename Operand::Loaded pending[PASSES];

  DEVICE FloatStages(float* stages, int thread, int batch, int first)
      : stages(stages), thread(thread), batch(batch), first(first) {}

  template <class Parameters> DEVICE void fetch(const Parameters& p, int depth) {
    EACH(i, PASSES) if (has(i)) pending[i] = Operand::fetch(p, batch, outer_argument(i), depth_argument(i, depth));
  }

  template <class Parameters> DEVICE void evaluate(const Parameters& p, int depth, int step) {
    EACH(i, PASSES) if (has(i)) {
      const auto values = Operand::evaluate(p, batch, outer_argument(i), depth_argument(i, depth), pending[i]);
      float* to = line(step, depth_within(i)) + outer_within(i);
      if constexpr (ALONG_DEPTH) {
        EACH_LANE(4) to[lane * PITCH] = values[lane];
      } else {
        store<4, 4>(to, values);
      }
    }
  }

  DEVICE float* line(int step, int depth) const { return stages + ((step & 1) * DEPTH + depth) * PITCH; }

  // A thread's COUNT elements lie in fours, spread so that a warp's reads are adjacent.
  template <int COUNT> static DEVICE constexpr int spread(int i) { return i / 4 * (OUTER / (COUNT / 4)) + i % 4; }

  template <int COUNT> DEVICE void read(float (&values)[COUNT], int step, int depth, int outer) const {
    EACH(i, COUNT / 4) {
      const auto four = load<4, 4>(line(step, depth) + outer + spread<COUNT>(4 * i));
      EACH_LANE(4) values[4 * i + lane] = four[lane];
    }
  }

 private:
  static constexpr unsigned PER_LINE = (ALONG_DEPTH ? DEPTH : OUTER) / 4;
  static_assert(THREADS % PER_LINE == 0);
  DEVICE bool has(int i) const { return CHUNKS % THREADS == 0 || thread + i * THREADS < CHUNKS; }
  DEVICE int along() const { return thread % PER_LINE * 4; }
  DEVICE int across(int i) const { return thread / PER_LINE + i * (THREADS / PER_LINE); }
  DEVICE int outer_within(int i) const { return ALONG_DEPTH ? across(i) : along(); }
  DEVICE int depth_within(int i) const { return ALONG_DEPTH ? along() : across(i); }
  DEVICE int outer_argument(int i) const { return quotient(first + outer_within(i), ALONG_DEPTH ? 1 : 4); }
  DEVICE int depth_argument(int i, int depth) const { return quotient(depth + depth_within(i), ALONG_DEPTH ? 4 : 1); }
};

template <class Config, class Left, class Right, class Epilogue> struct FmaGemm {
  static constexpr int ROWS = Config::THREAD_M, COLUMNS = Config::THREAD_N;
  static constexpr int ACROSS = Config::TILE_N / COLUMNS, TEAM_THREADS = Config::TILE_M / ROWS * ACROSS;
  using LeftStages = FloatStages<Config, Left, Config::TILE_M, TEAM_THREADS>;
  using RightStages = FloatStages<Config, Right, Config::TILE_N, TEAM_THREADS>;
  static_assert(Epilogue::WIDTH == 4 && TEAM_THREADS % 32 == 0);
  static_assert(Config::DEPTH_GROUPS * (LeftStages::FLOATS + RightStages::FLOATS) * 4 <= Config::SHARED_BYTES);

  struct Share {
    int batch, first_row, first_chunk;
    DEVICE int row(int i) const { return first_row + LeftStages::template spread<ROWS>(i); }
    DEVICE int chunk(int j) const { return first_chunk + j * ACROSS; }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    const int team = Config::DEPTH_GROUPS > 1 ? threadIdx.x / TEAM_THREADS : 0, thread = threadIdx.x % TEAM_THREADS;
    const int row = quotient(thread, ACROSS) * 4, column = remainder_of(thread, ACROSS) * 4;
    const TileOrigin origin = locate_tile<Config>(p, tile);
    const Share share{origin.batch, origin.row + row, quotient(origin.column + column, 4)};
    const DepthWalk<Config::STEP_DEPTH, Config::DEPTH_GROUPS> walk(Config::depth(p), team);
    float* stages = reinterpret_cast<float*>(shared) + team * (LeftStages::FLOATS + RightStages::FLOATS);
    LeftStages left(stages, thread, origin.batch, origin.row);
    RightStages right(stages + LeftStages::FLOATS, thread, origin.batch, origin.column);
    Results<Config, Epilogue, ROWS, COLUMNS / 4> results;

    if (Right::CONSTANT && walk.steps > 0) right.fetch(p, walk.depth(0));
    if (team == 0) results.prefetch_constants(p, share);
    hooks.wait_inputs();
    if (!Right::CONSTANT && walk.steps > 0) right.fetch(p, walk.depth(0));
    if (walk.steps > 0) left.fetch(p, walk.depth(0));
    if (team == 0) results.prefetch_inputs(p, share);

    float sums[ROWS][COLUMNS] = {};
    UNROLL(1) for (int step = 0; step < walk.steps; ++step) {
      left.evaluate(p, walk.depth(step), step);
      right.evaluate(p, walk.depth(step), step);
      // One is enough: nobody can be as far as writing this stage again until all pass the next.
      sync_threads<TEAM_THREADS * Config::DEPTH_GROUPS>();
      if (step + 1 < walk.steps) {
        left.fetch(p, walk.depth(step + 1));
        right.fetch(p, walk.depth(step + 1));
      }
      EACH(depth, Config::STEP_DEPTH) {
        float a[ROWS], b[COLUMNS];
        left.read(a, step, depth, row);
        right.read(b, step, depth, column);
        EACH(i, ROWS) EACH(j, COLUMNS) sums[i][j] += a[i] * b[j];
      }
    }

    add_across_teams<Config::DEPTH_GROUPS, TEAM_THREADS>(sums, shared, team, thread);
    if (team > 0) return;
    results.store(p, share, [&](int i, int j, int lane) { return sums[i][4 * j + lane]; });
    hooks.signal_done();
  }
};

}  // namespace mlcc
