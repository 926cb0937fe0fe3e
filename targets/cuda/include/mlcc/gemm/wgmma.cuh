// Matrix products and implicit-GEMM convolutions on Hopper.
//
// One producer thread fills a ring of shared-memory stages through TMA, 128 bytes of depth at a time,
// and consumer warpgroups drain it with wgmma. TMA fills what lies outside a tensor with zeros, so the
// main loop has no code for ragged edges or padding. The consumers share the work in one of three ways:
//
//   by rows    each takes TILE_M / CONSUMERS rows of every tile;
//   by depth   (DEPTH_GROUPS > 1) they take turns by step, since one alone cannot keep the tensor cores
//              busy on a narrow tile;
//   by tile    (TURNS == 2, "ping-pong") they take turns by tile, so one's epilogue overlaps the other's loop.
//
// A convolution's left operand comes either through TMA's im2col mode, once for every tap, or as patches:
// each 64 rows are a small rectangle of pixels, loaded once with its halo, and a tap only moves the start of
// the wgmma descriptor. That works because the swizzle is a function of the address, and not of the row.
// A left buffer then lasts T::TAPS steps.
//
// `Operands` is generated, and says where a step of each operand lies.
#pragma once
#include <mlcc/persistent.cuh>
#include <mlcc/gemm/wgmma_stores.cuh>

namespace mlcc {

// Weights packed as [batch][step][column][128 bytes], already swizzled: any tile of a step is one copy.
// The packed steps go tap by tap. A kernel that holds a patch for TAPS steps visits them channels first.
template <int STEPS, int COLUMNS, int TILE_N, bool BATCHED, int TAPS> struct PackedWeights {
  const unsigned char* first;
  int bytes;

  DEVICE PackedWeights(const void* weights, TileOrigin origin) {
    first = static_cast<const unsigned char*>(weights) + (size_t(BATCHED ? origin.batch : 0) * STEPS * COLUMNS + origin.column) * 128;
    bytes = 128 * (COLUMNS % TILE_N ? min(TILE_N, COLUMNS - origin.column) : TILE_N);  // Columns past the end are never stored.
  }
  DEVICE const void* at(int load, int tap) const { return first + size_t(unsigned(tap * (STEPS / TAPS) + load)) * (COLUMNS * 128ull); }
  DEVICE void load(void* stage, uint64_t* full, int load, int tap) const { ptx::bulk_load(stage, at(load, tap), bytes, full); }
  DEVICE void prefetch(int load, int tap) const { ptx::bulk_prefetch_l2(at(load, tap), bytes); }
};

// A place in a ring of buffers, and the parity of the lap.
template <int SIZE> struct RingPosition {
  int index;
  uint32_t parity;

  DEVICE explicit RingPosition(int place) : index(remainder_of(place, SIZE)), parity(quotient(place, SIZE) % 2) {}
  DEVICE void advance(int count = 1) {
    if ((index += count) >= SIZE) index -= SIZE, parity ^= 1;
  }
};

// The descriptor of the operand `bytes` further on. The address is in the low word, and never carries out of it.
DEVICE uint64_t advanced(uint64_t descriptor, unsigned bytes) {
  return descriptor >> 32 << 32 | (uint32_t(descriptor) + bytes / 16);
}

// Tiles run down bands 16 high, so that one wave's operands stay in L2 together.
DEVICE TileOrigin banded_tile(int tile, int tiles_m, int tiles_n) {
  const int batch = quotient(tile, tiles_m * tiles_n), within = tile - batch * tiles_m * tiles_n;
  if (tiles_m <= 16) return {batch, remainder_of(within, tiles_m), quotient(within, tiles_m)};
  const int top = quotient(within, 16 * tiles_n) * 16, index = within - top * tiles_n, height = min(16, tiles_m - top);
  return {batch, top + remainder_of(index, height), quotient(index, height)};
}

template <class T, class Parameters, class Operands, class Epilogue, template <class, class, class> class StoreKind>
struct WgmmaGemm {
  struct Rows {  // The result's row for each row of a tile, or -1 if there is none.
    static constexpr bool MAY_SKIP = T::RAGGED_ROWS;
    const Parameters& p;
    int first;
    DEVICE int operator()(int row) const { return Operands::result_row(p, first + row); }
  };
  using Store = StoreKind<T, Epilogue, Rows>;
  static constexpr int ROW_GROUPS = T::CONSUMERS / (T::TURNS * T::DEPTH_GROUPS);
  using Sums = ptx::Sum<T::FORMAT>[T::SLABS][T::TILE_N / 2];
  static constexpr bool PROMOTES = T::FORMAT == ptx::Format::Float8;
  static constexpr int UNROLLED_TAPS = T::TAPS <= 9 ? T::TAPS : 1;
  static_assert(ROW_GROUPS * T::SLABS * 64 == T::TILE_M);
  // Left buffers have no barriers of their own: there are enough that a free stage implies a free buffer.
  static_assert(T::TILE_STRIDE == 0 || (T::LEFT_BUFFERS - 1) * T::TAPS + 1 >= T::STAGES);
  static_assert(T::TAPS == 1 || T::DEPTH_GROUPS == 1);

  struct Shared {
    unsigned char left[T::LEFT_BUFFERS][T::TILE_M / 64][T::SLAB_BYTES], right[T::STAGES][T::TILE_N * 128];
    typename Store::Shared store;
    uint64_t full[T::STAGES], empty[T::STAGES], turn[2];
  };
  static_assert(sizeof(Shared) <= T::SHARED_BYTES);

  // A block's share: tiles `first`, `first + T::TILE_STRIDE`, ... if it is persistent, and a range of left loads in each.
  struct Share {
    int rank, first, tiles, tiles_m, tiles_n, first_load, loads;

    DEVICE Share(const Parameters& p, int block) {
      rank = remainder_of(block, T::CLUSTER), first = quotient(block, T::CLUSTER);
      tiles_m = ceil_divide(Operands::rows(p), T::TILE_M);
      tiles_n = ceil_divide(Epilogue::chunks(p) * Epilogue::WIDTH, T::TILE_N);
      tiles = Epilogue::batches(p) * tiles_m * tiles_n;
      const int all = Operands::steps(p) / T::TAPS;
      first_load = quotient(all * rank, T::CLUSTER);
      loads = all % T::CLUSTER ? quotient(all * (rank + 1), T::CLUSTER) - first_load : all / T::CLUSTER;
    }
    DEVICE TileOrigin origin(int tile) const {
      const TileOrigin at = banded_tile(tile, tiles_m, tiles_n);
      return {at.batch, at.row * T::TILE_M, at.column * T::TILE_N};
    }
  };

  template <class Hooks> static DEVICE void run(const Parameters& p, int block, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) {
      for (const auto& map : p.maps) ptx::prefetch_tensor_map(&map);
      for (int stage = 0; stage < T::STAGES; ++stage)
        ptx::mbar_init(&shared.full[stage], 1), ptx::mbar_init(&shared.empty[stage], 4 * ROW_GROUPS);
      if (T::TURNS > 1) ptx::mbar_init(&shared.turn[0], 4), ptx::mbar_init(&shared.turn[1], 4);
      Store::initialise(shared.store);
      ptx::mbar_init_fence();
    }
    if constexpr (T::CLUSTER > 1) ptx::cluster_sync();
    else sync_threads<128 * T::CONSUMERS + (T::CONSUMER_REGISTERS > 0 ? 128 : 32)>();

    if (warp >= 4 * T::CONSUMERS) {  // Last, because a warpgroup must start at a multiple of four warps.
      if constexpr (T::CONSUMER_REGISTERS > 0) hooks.template shrink_registers<40>();
      if (warp == 4 * T::CONSUMERS && ptx::elect_one()) produce(p, Share(p, block), shared, hooks);
    } else {
      if constexpr (T::CONSUMER_REGISTERS > 0) hooks.template grow_registers<T::CONSUMER_REGISTERS>();
      consume(p, Share(p, block), shared, warp, hooks);
    }
  }

  static DEVICE void retire_barriers(unsigned char* memory, int lane) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (lane < T::STAGES) ptx::mbar_invalidate(&shared.full[lane]), ptx::mbar_invalidate(&shared.empty[lane]);
    if (T::TURNS > 1 && lane < 2) ptx::mbar_invalidate(&shared.turn[lane]);
  }

  // The producer is one thread and the consumers issue in order, so neither hides a long chain of instructions. Hence
  // the counters, the unrolled taps, and the pins, which keep address arithmetic ahead of the wait.
  template <class Hooks> static DEVICE void produce(const Parameters& p, const Share& share, Shared& shared, Hooks& hooks) {
    TileOrigin origin = share.origin(share.first);
    auto right = Operands::right(p, origin);
    auto corner = Operands::corner(p, origin.batch, origin.row);
    auto load_right = [&](int stage, int load, int tap) {
      ptx::mbar_arrive_expect(&shared.full[stage], (tap ? 0 : T::LEFT_BYTES) + right.bytes);
      right.load(shared.right[stage], &shared.full[stage], share.first_load + load, tap);
    };
    auto load_left = [&](int buffer, int stage, int load) {
      Operands::load_left(p, shared.left[buffer][0], &shared.full[stage], corner, share.first_load + load);
    };

    // Weights do not depend on the previous kernel. Fill the ring with them while it still runs, and
    // have the top row of tiles pull the rest into L2.
    const int steps = share.loads * T::TAPS, early = min(T::STAGES, steps);
    if constexpr (T::HAS_WEIGHTS) {
      UNROLL(1) for (int step = 0; step < early; ++step) load_right(step, quotient(step, T::TAPS), remainder_of(step, T::TAPS));
      if (origin.row == 0) {
        UNROLL(1) for (int step = early; step < steps; ++step)
          right.prefetch(share.first_load + quotient(step, T::TAPS), remainder_of(step, T::TAPS));
      }
    }
    for (int& coordinate : corner.lanes) coordinate = pinned(coordinate);
    hooks.wait_inputs();
    UNROLL(1) for (int load = 0; load * T::TAPS < early; ++load) {
      if constexpr (!T::HAS_WEIGHTS) load_right(load, load, 0);
      load_left(load, load * T::TAPS, load);
    }
    if constexpr (!T::REUSES_STAGES) return;

    RingPosition<T::STAGES> stage(early);
    RingPosition<T::LEFT_BUFFERS> buffer(ceil_divide(early, T::TAPS));
    auto fill = [&](int load, int tap) {
      ptx::mbar_wait(&shared.empty[stage.index], stage.parity ^ 1);
      if (tap == 0) load_left(T::TAPS > 1 ? buffer.index : stage.index, stage.index, load), buffer.advance();
      load_right(stage.index, load, tap);
      stage.advance();
    };
    if (const int first_tap = remainder_of(early, T::TAPS)) {
      UNROLL(1) for (int tap = first_tap; tap < T::TAPS; ++tap) fill(quotient(early, T::TAPS), tap);
    }
    for (int tile = share.first, load = ceil_divide(early, T::TAPS);; load = 0) {
      UNROLL(1) for (; load < share.loads; ++load) {
        UNROLL(UNROLLED_TAPS) for (int tap = 0; tap < T::TAPS; ++tap) fill(load, tap);
      }
      if (T::TILE_STRIDE == 0 || (tile += tile_stride<T::TILE_STRIDE>()) >= share.tiles) return;
      origin = share.origin(tile);
      right = Operands::right(p, origin), corner = Operands::corner(p, origin.batch, origin.row);
    }
  }

  template <class Hooks>
  static DEVICE void consume(const Parameters& p, const Share& share, Shared& shared, int warp, Hooks& hooks) {
    const int group = warp / 4, first_slab = group % ROW_GROUPS * T::SLABS;
    const int turn = T::TURNS > 1 ? group : 0, depth_group = T::DEPTH_GROUPS > 1 ? group / ROW_GROUPS : 0;
    const bool leads = threadIdx.x % 32 == 0;
    const uint64_t left = ptx::wgmma_descriptor(shared.left[0][first_slab], 16, T::EIGHT_ROWS_BYTES);
    // A transposed right operand is in blocks of [64 depth][64 columns].
    const uint64_t right = ptx::wgmma_descriptor(shared.right, T::TRANSPOSED_RIGHT ? 8192 : 16);

    for (int count = turn, tile; (tile = share.first + count * tile_stride<T::TILE_STRIDE>()) < share.tiles; count += T::TURNS) {
      const TileOrigin origin = share.origin(tile);
      Store store(origin, Rows{p, origin.row}, first_slab * 64 + warp % 4 * 16, warp, share.rank);
      store.load_constants(p);
      // Without inputs, the stages' barriers order the stores after the producer's wait.
      if (T::HAS_INPUTS && count == turn) hooks.wait_inputs();
      store.load_inputs(p);

      RingPosition<T::STAGES> stage(count * share.loads * T::TAPS + depth_group);
      RingPosition<T::LEFT_BUFFERS> buffer(count * share.loads);
      // Turns are needed for correctness too: a parity wait cannot look more than one lap ahead.
      if (T::TURNS > 1) ptx::mbar_wait(&shared.turn[turn], (count / 2 + 1 - turn) % 2);
      Sums sums;
      EACH_LANE(T::SLABS) start_lifetime(sums[lane]);
      if constexpr (PROMOTES) {
        EACH(slab, T::SLABS) EACH(i, T::TILE_N / 2) sums[slab][i] = 0;
      }
      int previous = 0;
      UNROLL(1) for (int load = depth_group; load < share.loads; load += T::DEPTH_GROUPS, buffer.advance()) {
        UNROLL(UNROLLED_TAPS) for (int tap = 0; tap < T::TAPS; ++tap) {
          const int left_bytes = (T::TAPS > 1 ? buffer.index : stage.index) * int(sizeof shared.left[0]);
          const bool accumulate = tap > 0 || load > depth_group;
          ptx::mbar_wait(&shared.full[stage.index], stage.parity);
          multiply(sums, advanced(left, left_bytes + 128 * Operands::tap_row(p, tap)),
                   advanced(right, stage.index * T::TILE_N * 128), accumulate);
          if constexpr (T::REUSES_STAGES) {
            ptx::wgmma_wait<1>();  // This step stays in flight; the one before it is done with its stage.
            if (accumulate && leads) ptx::mbar_arrive(&shared.empty[previous]);
            previous = stage.index, stage.advance(T::DEPTH_GROUPS);
          } else {
            stage.index += T::DEPTH_GROUPS;
          }
        }
      }
      if (T::TURNS > 1 && leads) ptx::mbar_arrive(&shared.turn[1 - turn]);
      ptx::wgmma_wait<0>();
      if (T::TILE_STRIDE != 0 && leads) ptx::mbar_arrive(&shared.empty[previous]);

      UNROLL_ALL for (int slab = 0; slab < T::SLABS; ++slab) ptx::pin_registers(sums[slab]);
      store.store(p, shared.store, sums);
      if (T::TILE_STRIDE == 0) break;
    }
    hooks.signal_done();
  }

  // One step. The tensor cores keep only 14 bits of a float8 sum, so each step's is promoted into float32.
  static DEVICE void multiply(Sums& sums, uint64_t left, uint64_t right, bool accumulate) {
    if constexpr (PROMOTES) {
      Sums own;
      EACH_LANE(T::SLABS) start_lifetime(own[lane]);
      issue(own, left, right, false);
      ptx::wgmma_wait<0>();
      EACH(slab, T::SLABS) {
        ptx::pin_registers(own[slab]);
        EACH(i, T::TILE_N / 2) sums[slab][i] += own[slab][i];
      }
    } else {
      issue(sums, left, right, accumulate);
    }
  }

  // 32 bytes of depth per instruction, in every format.
  static DEVICE void issue(Sums& sums, uint64_t left, uint64_t right, bool accumulate) {
    ptx::wgmma_fence();
    UNROLL_ALL for (int k = 0; k < T::INSTRUCTIONS; ++k) {
      UNROLL_ALL for (int slab = 0; slab < T::SLABS; ++slab)
        ptx::wgmma<T::FORMAT, T::TRANSPOSED_RIGHT>(sums[slab], advanced(left, slab * T::SLAB_BYTES + k * 32),
                                                   advanced(right, k * (T::TRANSPOSED_RIGHT ? 2048 : 32)), accumulate || k > 0);
    }
    ptx::wgmma_commit();
  }
};

// Weights that a GEMV reads too, as [strip][step][8 columns][128 bytes]. Their map's second axis runs down a strip.
template <int TILE_N> struct SharedWeights {
  const void* map;
  int strip;
  static constexpr int bytes = TILE_N * 128;

  DEVICE void load(void* stage, uint64_t* full, int step, int) const {
    ptx::tma_load<3>(stage, map, full, {0, 8 * step, strip});
  }
  DEVICE void prefetch(int, int) const {}
};

// A right operand that is an activation, read through a three-dimensional tensor map.
template <int TILE_N, int STEP_DEPTH, bool TRANSPOSED> struct MappedOperand {
  const void* map;
  int column, plane;
  static constexpr int bytes = TILE_N * 128;

  DEVICE void load(unsigned char* stage, uint64_t* full, int step, int) const {
    if constexpr (TRANSPOSED) {
      for (int block = 0; block < TILE_N / 64; ++block)
        ptx::tma_load<3>(stage + block * 8192, map, full, {column + 64 * block, step * STEP_DEPTH, plane});
    } else {
      ptx::tma_load<3>(stage, map, full, {step * STEP_DEPTH, column, plane});
    }
  }
};

}  // namespace mlcc
