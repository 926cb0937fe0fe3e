// A matrix product or convolution on the tensor cores of any GPU from sm_80 on: cp.async, ldmatrix and mma.sync.
#pragma once
#include <mlcc/gemm/codes.cuh>
#include <mlcc/gemm/mma_operands.cuh>

namespace mlcc {

template <class Config, class Left, class Right, class Epilogue> struct MmaGemm {
  using LeftRing = Ring<Config, Left, true>;
  using RightRing = Ring<Config, Right, false>;
  using Walk = typename Side<Config, true>::Walk;
  static constexpr int TEAM_WARPS = Config::WARPS_M * Config::WARPS_N, WIDTH = Config::WIDTH;
  static constexpr int THREADS = 32 * TEAM_WARPS * Config::DEPTH_GROUPS;
  static constexpr int WARP_ROWS = Config::TILE_M / Config::WARPS_M, DOWN = WARP_ROWS / 16;
  static constexpr int WARP_COLUMNS = Config::TILE_N / Config::WARPS_N, ACROSS = WARP_COLUMNS / 16;
  static_assert(WARP_ROWS % 16 == 0 && WARP_COLUMNS % 16 == 0 && WARP_COLUMNS % (4 * WIDTH) == 0);
  static_assert(Config::DEPTH_GROUPS * (LeftRing::BYTES + RightRing::BYTES) <= Config::SHARED_BYTES);

  using Sums = ptx::Sum<Config::FORMAT>[DOWN * 2 * ACROSS][4];  // One mma's results to a row, in row-major order.

  struct Share {
    int batch, first_row, first_chunk;
    DEVICE int row(int i) const { return first_row + 8 * i; }
    DEVICE int chunk(int j) const { return first_chunk + 4 * j; }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    const int warp = warp_index(), lane = threadIdx.x % 32, thread = threadIdx.x % (32 * TEAM_WARPS);
    const int team = Config::DEPTH_GROUPS > 1 ? quotient(warp, TEAM_WARPS) : 0;
    const int warp_row = remainder_of(quotient(warp, Config::WARPS_N), Config::WARPS_M) * WARP_ROWS;
    const int warp_column = remainder_of(warp, Config::WARPS_N) * WARP_COLUMNS;
    const TileOrigin origin = locate_tile<Config>(p, tile);
    const int first_chunk = quotient(origin.column + warp_column, WIDTH);
    const Share share{origin.batch, origin.row + warp_row + lane / 4, first_chunk + lane % 4};
    const Walk walk(Config::depth(p), team);
    unsigned char* stages = shared + team * (LeftRing::BYTES + RightRing::BYTES);
    LeftRing left(p, stages, walk, thread, origin.batch, origin.row);
    RightRing right(p, stages + LeftRing::BYTES, walk, thread, origin.batch, origin.column);
    Results<Config, Epilogue, 2 * DOWN, WARP_COLUMNS / (4 * WIDTH)> results;

    // Weights are on their way while the previous kernel still runs. They all join the first group of copies.
    EACH(step, Config::STAGES - 1) {
      if constexpr (Left::CONSTANT) left.start(p, step);
      if constexpr (Right::CONSTANT) right.start(p, step);
    }
    if (team == 0) results.prefetch_constants(p, share);
    hooks.wait_inputs();
    EACH(step, Config::STAGES - 1) {
      if constexpr (!Left::CONSTANT) left.start(p, step);
      if constexpr (!Right::CONSTANT) right.start(p, step);
      ptx::cp_async_commit();
    }
    if (team == 0) results.prefetch_inputs(p, share);
    left.land(p);
    right.land(p);

    Sums sums = {};
    multiply(p, sums, left, right, walk.steps, warp_row, warp_column);
    add_across_teams<Config::DEPTH_GROUPS, 32 * TEAM_WARPS>(sums, shared, team, thread);
    if (team > 0) return;
    results.store(p, share, [&](int i, int j, int column) {
      return sums[i / 2 * 2 * ACROSS + j * (WIDTH / 2) + column / 2][i % 2 * 2 + column % 2];
    });
    hooks.signal_done();
  }

  // Two sets of fragments, so that ldmatrix runs one slice ahead of mma, across the barriers too.
  template <class Parameters>
  static DEVICE void multiply(const Parameters& p, Sums& sums, LeftRing& left, RightRing& right, int steps, int row,
                              int column) {
    uint32_t a[2][DOWN][4], b[2][ACROSS][4];
    auto read = [&](int step, int slice) {
      if (slice == 0) {
        ptx::cp_async_wait<Config::STAGES - 2>();
        sync_threads<THREADS>();  // This step has landed for everyone, and everyone has left the one before.
      }
      EACH(i, DOWN) left.read(a[slice % 2][i], step, slice, row + 16 * i);
      EACH(j, ACROSS) right.read(b[slice % 2][j], step, slice, column + 16 * j);
    };

    read(0, 0);
    UNROLL(1) for (int step = 0; step < steps; ++step) EACH(slice, Config::SLICES) {
      if (slice + 1 < Config::SLICES) read(step, slice + 1);
      else if (step + 1 < steps) read(step + 1, 0);
      EACH(i, DOWN) EACH(j, 2 * ACROSS) {
        const uint32_t* pair = b[slice % 2][j / 2] + j % 2 * 2;
        multiply_add<Config::FORMAT>(sums[i * 2 * ACROSS + j], a[slice % 2][i], pair[0], pair[1]);
      }
      if (slice == 0) {  // Only now, when the tensor cores have something to do.
        left.advance(p, step);
        right.advance(p, step);
        ptx::cp_async_commit();  // Even if empty, so that the wait always counts the same.
      }
    }
  }
};

}  // namespace mlcc
