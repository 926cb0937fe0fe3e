// A convolution over so few channels that no copy engine can fetch them: the first layer of an image model.
//
// Gathering its matrix would load each input once for every tap that meets it. Instead a block stages the patch of
// input under its tile of pixels, converted and channels last, in cells of 8 bytes. The pixels are the *right* operand
// of mma, because a cell is then exactly one thread's part of a fragment: a single load, with no mask and no
// shuffling. The depth runs over items, each a cell's worth of channels under one tap, four to a slice.
// The weights stay in shared memory, in the order of their fragments, while the block works through its tiles.
#pragma once
#include <mlcc/persistent.cuh>
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

template <class Config, class Patch, class Epilogue> struct StemGemm {
  static constexpr int THREADS = 32 * Config::WARPS, WIDTH = Epilogue::WIDTH;
  static constexpr int DOWN = Config::FILTERS / 16, ACROSS = Config::WARP_PIXELS / 8, SLICES = (Config::ITEMS + 3) / 4;
  static constexpr int CELL_CHANNELS = Config::FORMAT == ptx::Format::TFloat32 ? 2 : 4;
  static constexpr int PLANES = (Config::CHANNELS + CELL_CHANNELS - 1) / CELL_CHANNELS;
  static constexpr int PASSES = (Config::POINTS + THREADS - 1) / THREADS;  // A point has a cell in each plane.
  static constexpr int WEIGHT_CHUNKS = SLICES * DOWN * 32, PATCH_CELLS = PLANES * Config::POINTS;
  static_assert(16 * WEIGHT_CHUNKS + 2 * 8 * PATCH_CELLS <= Config::SHARED_BYTES);

  using Loaded = typename Patch::Loaded[PASSES];
  using Sums = float[DOWN][ACROSS][4];

  // The filters are packed in an order that gives each thread WIDTH adjacent ones, for two of every eight pixels.
  template <class Parameters> struct Share {
    const Parameters& p;
    int batch, first_chunk, tile, warp, pair;
    DEVICE int row(int i) const { return Patch::row(p, tile, warp, i / 2, 2 * pair + i % 2); }
    DEVICE int chunk(int j) const { return first_chunk + 8 * j; }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int block, unsigned char* shared, Hooks& hooks) {
    const int warp = warp_index(), lane = threadIdx.x % 32;
    const int filters = remainder_of(block, Config::FILTER_TILES), first_tile = quotient(block, Config::FILTER_TILES);
    uint4* weights = reinterpret_cast<uint4*>(shared);
    uint2* patches = reinterpret_cast<uint2*>(weights + WEIGHT_CHUNKS);
    Share<Parameters> share{p, 0, filters * (Config::FILTERS / WIDTH) + lane / 4, first_tile, warp, lane % 4};
    Results<Config, Epilogue, 2 * ACROSS, Config::FILTERS / (8 * WIDTH)> results;

    const uint4* packed = reinterpret_cast<const uint4*>(Config::weights(p)) + filters * WEIGHT_CHUNKS;
    EACH(i, (WEIGHT_CHUNKS + THREADS - 1) / THREADS) {
      const int chunk = threadIdx.x + i * THREADS;
      if ((i + 1) * THREADS <= WEIGHT_CHUNKS || chunk < WEIGHT_CHUNKS)
        ptx::cp_async_16(weights + chunk, packed + chunk, 16);
    }
    ptx::cp_async_commit();
    results.prefetch_constants(p, share);
    hooks.wait_inputs();

    Loaded loaded;
    fetch(p, loaded, first_tile);
    UNROLL(1) for (int turn = 0;; turn ^= 1) {
      uint2* patch = patches + turn * PATCH_CELLS;
      stage(p, patch, loaded, share.tile);
      ptx::cp_async_wait<0>();
      // One is enough: nobody can be as far as writing this patch again until all pass the next.
      sync_threads<THREADS>();
      const int next = share.tile + tile_stride<Config::TILE_STRIDE, Config::FILTER_TILES>();
      const bool more = Config::LOOPS && next < Patch::tiles(p);
      if (more) fetch(p, loaded, next);
      results.prefetch_inputs(p, share);

      Sums sums = {};
      multiply(p, sums, weights + lane, patch, warp, lane);
      results.store(p, share, [&](int i, int j, int filter) {
        return sums[j * (WIDTH / 2) + filter / 2][i / 2][filter % 2 * 2 + i % 2];
      });
      if (!more) break;
      share.tile = next;
    }
    hooks.signal_done();
  }

  static DEVICE int point(int i) { return threadIdx.x + i * THREADS; }
  static DEVICE bool has_point(int i) { return (i + 1) * THREADS <= Config::POINTS || point(i) < Config::POINTS; }

  template <class Parameters> static DEVICE void fetch(const Parameters& p, Loaded& loaded, int tile) {
    EACH(i, PASSES) if (has_point(i)) loaded[i] = Patch::fetch(p, tile, point(i));
  }

  template <class Parameters>
  static DEVICE void stage(const Parameters& p, uint2* patch, const Loaded& loaded, int tile) {
    EACH(i, PASSES) if (has_point(i)) {
      const auto values = Patch::evaluate(p, tile, point(i), loaded[i]);
      float channels[PLANES * CELL_CHANNELS] = {};
      EACH_LANE(Config::CHANNELS) channels[lane] = values[lane];
      EACH(plane, PLANES) {
        patch[plane * Config::POINTS + point(i)] = {operand_word<Config::FORMAT>(channels, 2 * plane),
                                                    operand_word<Config::FORMAT>(channels, 2 * plane + 1)};
      }
    }
  }

  // The cell of item 4 * slice + q, as an even stride plus the jumps where a row of taps ends. All but q is known when
  // compiling, so slices that jump alike share a register and differ only in the load's immediate offset.
  template <class Parameters> static DEVICE int item_cell(const Parameters& p, int slice, int q) {
    const int stride = Patch::item_cell(p, 1) - Patch::item_cell(p, 0);
    int cell = q * stride;
    EACH(k, 3) {
      const int jump = Patch::item_cell(p, 4 * slice + k + 1) - Patch::item_cell(p, 4 * slice + k) - stride;
      cell += q > k ? jump : 0;
    }
    return cell + Patch::item_cell(p, 4 * slice);
  }

  template <class Parameters>
  static DEVICE void multiply(const Parameters& p, Sums& sums, const uint4* weights, const uint2* patch, int warp,
                              int lane) {
    EACH(slice, SLICES) {
      const int item = 4 * slice + lane % 4;
      // Zero weights are not enough for the items beyond the last, since the input may be infinite.
      const bool exists = 4 * slice + 3 < Config::ITEMS || item < Config::ITEMS;
      const uint2* under_tap = patch + item_cell(p, slice, lane % 4);
      uint2 pixels[ACROSS] = {};
      EACH(j, ACROSS) if (exists) pixels[j] = under_tap[Patch::pixel_cell(p, warp, j, lane / 4)];
      EACH(i, DOWN) {
        const uint4 words = weights[(slice * DOWN + i) * 32];
        const uint32_t fragment[4] = {words.x, words.y, words.z, words.w};
        EACH(j, ACROSS) ptx::mma<Config::FORMAT>(sums[i][j], fragment, pixels[j].x, pixels[j].y);
      }
    }
  }
};

}  // namespace mlcc
