// Three ways from a warpgroup's accumulators to the generated epilogue (see epilogue.py).
//
// wgmma gives a thread two adjacent columns out of every eight. Packed weights have their columns
// permuted to undo that: in each group of 4 * WIDTH columns, a thread's accumulators are WIDTH adjacent
// columns of the result. So the epilogue loads and stores 16 bytes at a time, straight from registers.
//
// All three have the same steps: construct, `load_constants` (at any time), `load_inputs` (after the
// wait), and `store`. The loads come before the main loop, which hides them.
#pragma once
#include <mlcc/kernel.cuh>
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

// The WIDTH adjacent columns that a thread holds in one group, for its upper or its lower row.
template <int WIDTH, class Sum, int COUNT>
DEVICE Vector<Sum, WIDTH> fragment_chunk(const Sum (&sums)[COUNT], int group, int half) {
  Vector<Sum, WIDTH> chunk;
  EACH_LANE(WIDTH) chunk[lane] = sums[2 * WIDTH * group + lane / 2 * 4 + 2 * half + lane % 2];
  return chunk;
}

// Each thread finishes its own accumulators. The loads run T::GROUPS_AHEAD groups ahead of the stores
// at first, and further as stored groups free their registers.
template <class T, class Epilogue, class Rows> struct DirectStore {
  using Sum = ptx::Sum<T::FORMAT>;
  static constexpr int WIDTH = Epilogue::WIDTH, GROUPS = T::TILE_N / (4 * WIDTH), ROWS = 2 * T::SLABS;
  struct Shared {};

  int batch, first_chunk, rows[ROWS];
  typename Epilogue::Constants constants[GROUPS];
  typename Epilogue::Inputs inputs[GROUPS][ROWS];

  static DEVICE void initialise(Shared&) {}

  DEVICE DirectStore(TileOrigin origin, Rows row_of, int warp_row, int, int) {
    const int lane = threadIdx.x % 32;
    batch = origin.batch, first_chunk = origin.column / WIDTH + lane % 4;
    UNROLL_ALL for (int i = 0; i < ROWS; ++i) rows[i] = row_of(warp_row + i / 2 * 64 + i % 2 * 8 + lane / 4);
  }

  // Loads past an edge are clamped to it, which is cheaper than branching around them.
  template <class P> DEVICE int clamped_chunk(const P& p, int group) const {
    return T::RAGGED_COLUMNS ? min(first_chunk + 4 * group, Epilogue::chunks(p) - 1) : first_chunk + 4 * group;
  }
  template <class P> DEVICE void load_constants(const P& p, int begin = 0, int end = T::GROUPS_AHEAD) {
    UNROLL_ALL for (int group = 0; group < GROUPS; ++group)
      if (group >= begin && group < end) constants[group] = Epilogue::load_constants(p, batch, clamped_chunk(p, group));
  }
  template <class P> DEVICE void load_inputs(const P& p, int begin = 0, int end = T::GROUPS_AHEAD) {
    UNROLL_ALL for (int group = 0; group < GROUPS; ++group)
      if (group >= begin && group < end) {
        UNROLL_ALL for (int i = 0; i < ROWS; ++i)
          inputs[group][i] = Epilogue::load_inputs(p, batch, Rows::MAY_SKIP ? max(rows[i], 0) : rows[i], clamped_chunk(p, group),
                                                   group ? &inputs[0][i] : nullptr);
      }
  }

  static DEVICE constexpr int loaded_by(int group) {
    return group < 0 ? T::GROUPS_AHEAD : (T::GROUPS_AHEAD ? T::GROUPS_AHEAD : 1) + 2 * group;
  }
  template <class P> DEVICE void store(const P& p, Shared&, const Sum (&sums)[T::SLABS][T::TILE_N / 2]) {
    UNROLL_ALL for (int group = 0; group < GROUPS; ++group) {
      load_constants(p, loaded_by(group - 1), loaded_by(group));
      load_inputs(p, loaded_by(group - 1), loaded_by(group));
      const int chunk = first_chunk + 4 * group;
      UNROLL_ALL for (int i = 0; i < ROWS; ++i)
        if ((!Rows::MAY_SKIP || rows[i] >= 0) && (!T::RAGGED_COLUMNS || chunk < Epilogue::chunks(p)))
          Epilogue::store(p, batch, rows[i], chunk, fragment_chunk<WIDTH>(sums[i / 2], group, i % 2), constants[group],
                          inputs[group][i]);
    }
  }
};

// For rows that start at any address, such as 50257 logits. A warp turns 16 x 32 sums around in shared
// memory, so that each of its stores covers 32 adjacent columns of one row. Epilogue::WIDTH is 1.
template <class T, class Epilogue, class Rows> struct StagedStore {
  using Sum = ptx::Sum<T::FORMAT>;
  static constexpr int WIDTH = T::PACKED_WIDTH, PITCH = 36, GROUPS = T::TILE_N / 32;
  struct alignas(16) Shared {
    Sum staging[4 * T::CONSUMERS][16 * PITCH];
  };

  TileOrigin origin;
  Rows row_of;
  int warp_row, warp;

  static DEVICE void initialise(Shared&) {}
  DEVICE StagedStore(TileOrigin origin, Rows row_of, int warp_row, int warp, int)
      : origin(origin), row_of(row_of), warp_row(warp_row), warp(warp) {}
  template <class P> DEVICE void load_constants(const P&) {}
  template <class P> DEVICE void load_inputs(const P&) {}

  template <class P> DEVICE void store(const P& p, Shared& shared, const Sum (&sums)[T::SLABS][T::TILE_N / 2]) {
    const int thread = threadIdx.x % 32;
    Sum* staging = shared.staging[warp];
    UNROLL_ALL for (int group = 0; group < GROUPS; ++group) {
      const int column = origin.column + 32 * group + thread;
      const bool inside = column < Epilogue::chunks(p);
      const auto constants = Epilogue::load_constants(p, origin.batch, inside ? column : 0);
      UNROLL_ALL for (int slab = 0; slab < T::SLABS; ++slab) {
        __syncwarp();
        UNROLL_ALL for (int i = 0; i < 16 / WIDTH; ++i)
          mlcc::store<WIDTH, WIDTH == 2 ? 2 : 4>(staging + (i % 2 * 8 + thread / 4) * PITCH + (i / 2 * 4 + thread % 4) * WIDTH,
                                                 fragment_chunk<WIDTH>(sums[slab], group * 8 / WIDTH + i / 2, i % 2));
        __syncwarp();
        UNROLL(1) for (int top = 0; top < 16; top += 8) store_rows(p, staging + top * PITCH + thread, slab * 64 + top, column, inside, constants);
      }
    }
  }

  template <class P>
  DEVICE void store_rows(const P& p, const Sum* staged, int top, int column, bool inside,
                         const typename Epilogue::Constants& constants) const {
    if (!inside) return;
    Vector<Sum, 1> sums[8];
    typename Epilogue::Inputs inputs[8];
    UNROLL_ALL for (int i = 0; i < 8; ++i) {
      sums[i][0] = staged[i * PITCH];
      inputs[i] = Epilogue::load_inputs(p, origin.batch, max(row_of(warp_row + top + i), 0), column);
    }
    UNROLL_ALL for (int i = 0; i < 8; ++i)
      if (const int row = row_of(warp_row + top + i); !Rows::MAY_SKIP || row >= 0)
        Epilogue::store(p, origin.batch, row, column, sums[i], constants, inputs[i]);
  }
};

// For a depth that is split over the blocks of a cluster, over a block's warpgroups, or both. It is a
// reduce-scatter: each unit (one chunk for every lane of a warp) has an owner, which receives every part
// and adds them in order. So there are no atomics and no workspace, and every run gives the same bits.
// A block waits for all that is sent to it, so the cluster needs no barrier before its blocks exit.
template <class T, class Epilogue, class Rows> struct SplitStore {
  using Sum = ptx::Sum<T::FORMAT>;
  static constexpr int WIDTH = Epilogue::WIDTH, QUADS = WIDTH / 4, WARPS = 4 * T::CONSUMERS, ROW_WARPS = T::TILE_M / 16;
  static constexpr int PARTS = T::CLUSTER * T::DEPTH_GROUPS, UNITS = ROW_WARPS * T::TILE_N / (2 * WIDTH);
  static constexpr int OWNED = (UNITS + T::CLUSTER - 1) / T::CLUSTER, MINE = (OWNED + WARPS - 1) / WARPS;
  static_assert(T::SLABS == 1 && WIDTH % 4 == 0);
  struct Shared {
    float4 parts[PARTS][OWNED][QUADS][32];
    uint64_t received;
  };

  int batch, warp, rank, rows[MINE], chunks[MINE];  // A row of -1 marks a unit that is not stored.
  typename Epilogue::Constants constants[MINE];
  typename Epilogue::Inputs inputs[MINE];

  static DEVICE void initialise(Shared& shared) {
    if constexpr (T::CLUSTER > 1) {
      const int owned = ceil_divide(UNITS - ptx::cluster_rank(), T::CLUSTER);
      ptx::mbar_init(&shared.received, 1);
      ptx::mbar_arrive_expect(&shared.received, PARTS * owned * sizeof shared.parts[0][0]);
    }
  }

  DEVICE SplitStore(TileOrigin origin, Rows row_of, int, int warp, int rank) : batch(origin.batch), warp(warp), rank(rank) {
    const int lane = threadIdx.x % 32;
    UNROLL_ALL for (int i = 0; i < MINE; ++i) {
      const int unit = (warp + i * WARPS) * T::CLUSTER + rank, piece = unit / ROW_WARPS;
      rows[i] = unit < UNITS ? row_of(unit % ROW_WARPS * 16 + piece % 2 * 8 + lane / 4) : -1;
      chunks[i] = origin.column / WIDTH + piece / 2 * 4 + lane % 4;
    }
  }

  template <class P> DEVICE void load_constants(const P& p) {
    UNROLL_ALL for (int i = 0; i < MINE; ++i) {
      if (chunks[i] >= Epilogue::chunks(p)) rows[i] = -1, chunks[i] = 0;
      constants[i] = Epilogue::load_constants(p, batch, chunks[i]);
    }
  }
  template <class P> DEVICE void load_inputs(const P& p) {
    UNROLL_ALL for (int i = 0; i < MINE; ++i) inputs[i] = Epilogue::load_inputs(p, batch, max(rows[i], 0), chunks[i]);
  }

  template <class P> DEVICE void store(const P& p, Shared& shared, const Sum (&sums)[1][T::TILE_N / 2]) {
    const int thread = threadIdx.x % 32, part = rank * T::DEPTH_GROUPS + warp / ROW_WARPS;
    UNROLL_ALL for (int piece = 0; piece < UNITS / ROW_WARPS; ++piece) {
      const unsigned unit = piece * ROW_WARPS + warp % ROW_WARPS;
      const auto quads = bit_cast<Vector<float4, QUADS>>(fragment_chunk<WIDTH>(sums[0], piece / 2, piece % 2));
      UNROLL_ALL for (int quad = 0; quad < QUADS; ++quad) {
        float4* place = &shared.parts[part][unit / T::CLUSTER][quad][thread];
        if constexpr (T::CLUSTER > 1) ptx::store_async_peer(place, quads[quad], &shared.received, unit % T::CLUSTER);
        else *place = quads[quad];
      }
    }
    if constexpr (T::CLUSTER > 1) ptx::mbar_wait(&shared.received, 0);
    else ptx::named_barrier(1, 32 * WARPS);

    UNROLL_ALL for (int i = 0; i < MINE; ++i) {
      if (rows[i] < 0) continue;
      Vector<Sum, WIDTH> total = {};
      UNROLL_ALL for (int from = 0; from < PARTS; ++from) {
        UNROLL_ALL for (int quad = 0; quad < QUADS; ++quad) {
          const auto values = bit_cast<Vector<Sum, 4>>(float4(shared.parts[from][warp + i * WARPS][quad][thread]));
          EACH_LANE(4) total[4 * quad + lane] += values[lane];
        }
      }
      Epilogue::store(p, batch, rows[i], chunks[i], total, constants[i], inputs[i]);
    }
  }
};

}  // namespace mlcc
