// What the matrix kernels whose threads move their own operands have in common.
//
// `Config` holds a schedule's knobs and the product's extents (templates/tiled_product.py writes it). A block is DEPTH_GROUPS
// teams of threads. They compute the same tile, take turns along the depth, and add their sums up at the end.
#pragma once
#include <mlcc/kernel.cuh>

#define EACH(index, count) UNROLL_ALL for (int index = 0; index < (count); ++index)

namespace mlcc {

struct TileOrigin {
  int batch, row, column;
};

// Neighbouring tiles share their part of the larger operand, so that it comes from DRAM only once.
template <class Config, class Parameters> DEVICE TileOrigin locate_tile(const Parameters& p, int tile) {
  const int down = max(ceil_divide(Config::rows(p), Config::TILE_M), 1);
  const int across = max(ceil_divide(Config::columns(p), Config::TILE_N), 1);
  const int batch = Config::BATCHED ? quotient(tile, down * across) : 0;
  tile -= batch * down * across;
  const int row = Config::ROWS_FIRST ? remainder_of(tile, down) : quotient(tile, across);
  const int column = Config::ROWS_FIRST ? quotient(tile, down) : remainder_of(tile, across);
  return {batch, row * Config::TILE_M, column * Config::TILE_N};
}

// A team's walk along the depth. All teams take the same number of steps; beyond the end, the operands are zero.
template <int STEP_DEPTH, int DEPTH_GROUPS> struct DepthWalk {
  int steps, team;
  DEVICE DepthWalk(int depth, int team) : steps(ceil_divide(depth, STEP_DEPTH * DEPTH_GROUPS)), team(team) {}
  DEVICE int depth(int step) const { return (step * DEPTH_GROUPS + team) * STEP_DEPTH; }
};

// Leaves the total of all teams' sums with team 0. `scratch` may be memory that the block was reading until now.
template <int DEPTH_GROUPS, int TEAM_THREADS, class Sum, int ROWS, int COLUMNS>
DEVICE void add_across_teams(Sum (&sums)[ROWS][COLUMNS], unsigned char* scratch, int team, int thread) {
  if constexpr (DEPTH_GROUPS > 1) {
    constexpr int QUADS = COLUMNS / 4;
    auto place = [&](int other, int i, int j) {
      return reinterpret_cast<Sum*>(scratch) + ((((other - 1) * ROWS + i) * QUADS + j) * TEAM_THREADS + thread) * 4;
    };
    sync_threads<DEPTH_GROUPS * TEAM_THREADS>();
    if (team > 0) {
      EACH(i, ROWS) EACH(j, QUADS) store<4, 4>(place(team, i, j), &sums[i][4 * j]);
    }
    sync_threads<DEPTH_GROUPS * TEAM_THREADS>();
    if (team == 0) {
      UNROLL(1) for (int other = 1; other < DEPTH_GROUPS; ++other) EACH(i, ROWS) EACH(j, QUADS) {
        const auto part = load<4, 4>(place(other, i, j));
        EACH_LANE(4) sums[i][4 * j + lane] += part[lane];
      }
    }
  }
}

// Takes a thread's ROWS x CHUNKS share of a tile through the epilogue. `Share` has `batch`, `row(i)` and `chunk(j)`,
// either of which may lie beyond the end.
//
// What the epilogue reads is loaded ahead of the main loop if there are registers to keep it in. Otherwise it is
// loaded ROWS_AT_ONCE rows at a time, since the compiler would never move a load above a store by itself.
template <class Config, class Epilogue, int ROWS, int CHUNKS> struct Results {
  typename Epilogue::Constants constants[CHUNKS] = {};
  typename Epilogue::Inputs inputs[ROWS][CHUNKS] = {};

  template <class Parameters, class Share> DEVICE void prefetch_constants(const Parameters& p, const Share& share) {
    if constexpr (Config::EARLY_CONSTANTS) {
      EACH(j, CHUNKS) load_constants(p, share, j);
    }
  }

  template <class Parameters, class Share> DEVICE void prefetch_inputs(const Parameters& p, const Share& share) {
    if constexpr (Config::EARLY_INPUTS) {
      EACH(i, ROWS) EACH(j, CHUNKS) load_inputs(p, share, i, j);
    }
  }

  // `sum(i, j, lane)` is one element of the product.
  template <class Parameters, class Share, class Sum>
  DEVICE void store(const Parameters& p, const Share& share, Sum sum) {
    EACH(j, CHUNKS) {
      if constexpr (!Config::EARLY_CONSTANTS) load_constants(p, share, j);
      EACH(i, ROWS) {
        if (!Config::EARLY_INPUTS && i % Config::ROWS_AT_ONCE == 0) {
          EACH(ahead, Config::ROWS_AT_ONCE) load_inputs(p, share, i + ahead, j);
        }
        Vector<decltype(sum(0, 0, 0)), Epilogue::WIDTH> sums;
        EACH_LANE(Epilogue::WIDTH) sums[lane] = sum(i, j, lane);
        if (has_row(p, share, i) && has_chunk(p, share, j))
          Epilogue::store(p, share.batch, share.row(i), share.chunk(j), sums, constants[j], inputs[i][j]);
      }
    }
  }

 private:
  static_assert(ROWS % Config::ROWS_AT_ONCE == 0);

  template <class Parameters, class Share> static DEVICE bool has_row(const Parameters& p, const Share& share, int i) {
    return !Config::RAGGED_ROWS || share.row(i) < Epilogue::rows(p);
  }
  template <class Parameters, class Share>
  static DEVICE bool has_chunk(const Parameters& p, const Share& share, int j) {
    return !Config::RAGGED_COLUMNS || share.chunk(j) < Epilogue::chunks(p);
  }
  template <class Parameters, class Share> DEVICE void load_constants(const Parameters& p, const Share& share, int j) {
    if (has_chunk(p, share, j)) constants[j] = Epilogue::load_constants(p, share.batch, share.chunk(j));
  }
  template <class Parameters, class Share>
  DEVICE void load_inputs(const Parameters& p, const Share& share, int i, int j) {
    if (has_row(p, share, i) && has_chunk(p, share, j))
      inputs[i][j] = Epilogue::load_inputs(p, share.batch, share.row(i), share.chunk(j), j ? &inputs[i][0] : nullptr);
  }
};

// The mean of a strip of one row, which four adjacent threads hold, and the sum of the squared distances from it.
DEVICE void store_moments(float* mean_place, int64_t apart, const Vector<float, 8>& values) {
  auto strip_total = [](float own) {
    const unsigned quad = 15u << (threadIdx.x & 28);  // Other rows may lie beyond the end.
    own += __shfl_xor_sync(quad, own, 1);
    return own + __shfl_xor_sync(quad, own, 2);
  };
  float sum = 0, squares = 0;
  EACH_LANE(8) sum += values[lane];
  const float mean = strip_total(sum) / 32;
  EACH_LANE(8) squares += (values[lane] - mean) * (values[lane] - mean);
  squares = strip_total(squares);
  if (threadIdx.x % 4 < 2) mean_place[threadIdx.x % 2 * apart] = threadIdx.x % 2 ? squares : mean;
}

// Word `index` of `values` as the tensor cores take it, rounded to nearest.
template <ptx::Format FORMAT, class Values> DEVICE uint32_t operand_word(const Values& values, int index) {
  if constexpr (FORMAT == ptx::Format::TFloat32) {
    return __float_as_uint(ptx::round_to_tf32(values[index]));
  } else if constexpr (FORMAT == ptx::Format::Float16) {
    return ptx::pack_half2(values[2 * index], values[2 * index + 1]);
  } else if constexpr (FORMAT == ptx::Format::BFloat16) {
    return ptx::pack_bfloat16x2(values[2 * index], values[2 * index + 1]);
  } else if constexpr (FORMAT == ptx::Format::Float8) {
    const float* four = &values[4 * index];
    return ptx::pack_e4m3x2(four[0], four[1]) | uint32_t(ptx::pack_e4m3x2(four[2], four[3])) << 16;
  } else {
    Vector<uint8_t, 4> bytes;
    EACH_LANE(4) bytes[lane] = ExactMath::nearest_integer(values[4 * index + lane]);
    return bit_cast<uint32_t>(bytes);
  }
}
template <ptx::Format> DEVICE uint32_t operand_word(const Vector<uint32_t, 4>& words, int index) {
  return words[index];
}

// One mma.sync. Float8 sums keep few bits in the tensor core, so each instruction's are promoted.
template <ptx::Format FORMAT, class Sum>
DEVICE void multiply_add(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (FORMAT == ptx::Format::Float8) {
    float own[4] = {};
    ptx::mma<FORMAT>(own, a, b0, b1);
    EACH_LANE(4) sums[lane] += own[lane];
  } else {
    ptx::mma<FORMAT>(sums, a, b0, b1);
  }
}

}  // namespace mlcc
