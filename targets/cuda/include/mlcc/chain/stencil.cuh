// A depthwise convolution or a pool over a patch in shared memory, which is [point][channel].
//
// A thread has WIDTH channels of a small rectangle of results. It reads each line of the patch under that once, and
// uses it for every tap that meets it. Its weights stay in registers: all of them, or a BAND of rows at a time.
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

// Fills the patch from any formula. Source has THREADS, POINTS, CHUNKS of WIDTH channels in a slice, the number of
// SLICES, PITCH, the loads that a thread has in flight AT_ONCE, patch(p), and a prologue's fetch and evaluate.
template <class Source> struct Staging {
  static constexpr int ITEMS = Source::POINTS * Source::CHUNKS, AT_ONCE = Source::AT_ONCE;

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int piece, unsigned char*, Hooks& hooks) {
    const int tile = quotient(piece, Source::SLICES), first_chunk = remainder_of(piece, Source::SLICES) * Source::CHUNKS;
    hooks.wait_inputs();
    UNROLL(1) for (int first = threadIdx.x; first < ITEMS; first += AT_ONCE * Source::THREADS) {
      typename Source::Loaded loaded[AT_ONCE];
      auto each_item = [&](auto act) {
        EACH(i, AT_ONCE) {
          const int item = first + i * Source::THREADS;
          if (item < ITEMS) act(i, quotient(item, Source::CHUNKS), remainder_of(item, Source::CHUNKS));
        }
      };
      each_item([&](int i, int point, int chunk) { loaded[i] = Source::fetch(p, tile, point, first_chunk + chunk); });
      each_item([&](int i, int point, int chunk) {
        const auto values = Source::evaluate(p, tile, point, first_chunk + chunk, loaded[i]);
        store<Source::WIDTH, 4>(Source::patch(p) + point * Source::PITCH + chunk * Source::WIDTH, values);
      });
    }
  }
};

// Each constant of S that ends in _Y has a twin in _X. RESULTS are those of the tile, and OWN those of a thread.
template <class S, class Epilogue> struct Stencil {
  static constexpr int WIDTH = Epilogue::WIDTH, CHUNKS = S::CHANNELS / WIDTH, ACROSS = S::RESULTS_X / S::OWN_X;
  static constexpr int TASKS = S::RESULTS_Y / S::OWN_Y * ACROSS * CHUNKS;
  static constexpr int LINES = (S::OWN_Y - 1) * S::STRIDE_Y + (S::BAND - 1) * S::DILATION_Y + 1;
  static constexpr int LENGTH = (S::OWN_X - 1) * S::STRIDE_X + (S::TAPS_X - 1) * S::DILATION_X + 1;
  static_assert(S::RESULTS_Y % S::OWN_Y == 0 && S::RESULTS_X % S::OWN_X == 0 && S::TAPS_Y % S::BAND == 0);
  using Lanes = Vector<float, WIDTH>;
  using Sums = Lanes[S::OWN_Y][S::OWN_X];

  Lanes weights[S::BAND][S::TAPS_X];

  // If a thread needs the same weights throughout, they load ahead of the patch.
  template <class Parameters> DEVICE Stencil(const Parameters& p, int slice) {
    const int chunk = slice * CHUNKS + remainder_of(threadIdx.x, CHUNKS);
    if constexpr (S::EARLY_WEIGHTS) load_weights(p, 0, min(chunk, Epilogue::chunks(p) - 1));
  }

  template <class Parameters> DEVICE void load_weights(const Parameters& p, int band, int chunk) {
    EACH(y, S::BAND) EACH(x, S::TAPS_X) weights[y][x] = S::weight(p, band + y, x, chunk);
  }

  template <class Parameters> DEVICE void run(const Parameters& p, int tile, int slice) {
    UNROLL(1) for (int task = threadIdx.x; task < TASKS; task += S::THREADS) {
      const int within = remainder_of(task, CHUNKS), chunk = slice * CHUNKS + within;
      const int top = quotient(task, CHUNKS * ACROSS) * S::OWN_Y;
      const int left = remainder_of(quotient(task, CHUNKS), ACROSS) * S::OWN_X;
      if (chunk >= Epilogue::chunks(p)) continue;
      const auto constants = Epilogue::load_constants(p, tile, chunk);

      Sums sums;
      EACH(i, S::OWN_Y) EACH(j, S::OWN_X) EACH_LANE(WIDTH) sums[i][j][lane] = S::identity();
      const auto* corner = S::patch(p) + (top * S::STRIDE_Y * S::POINTS_X + left * S::STRIDE_X) * S::PITCH + within * WIDTH;
      UNROLL(1) for (int band = 0; band < S::TAPS_Y; band += S::BAND) {
        if constexpr (!S::EARLY_WEIGHTS) load_weights(p, band, chunk);
        add_band(sums, corner + band * S::DILATION_Y * S::POINTS_X * S::PITCH);
      }

      EACH(i, S::OWN_Y) {
        const int first = (top + i) * S::RESULTS_X + left;
        typename Epilogue::Inputs inputs[S::OWN_X];
        EACH(j, S::OWN_X) inputs[j] = Epilogue::load_inputs(p, tile, first + j, chunk);
        EACH(j, S::OWN_X) Epilogue::store(p, tile, first + j, chunk, sums[i][j], constants, inputs[j]);
      }
    }
  }

  template <class Element> DEVICE void add_band(Sums& sums, const Element* corner) const {
    EACH(line, LINES) {
      Lanes met[LENGTH];
      EACH(point, LENGTH) {
        const auto packed = load<WIDTH, WIDTH>(corner + (line * S::POINTS_X + point) * S::PITCH);
        EACH_LANE(WIDTH) met[point][lane] = packed[lane];
      }
      EACH(i, S::OWN_Y) {
        const int below = line - i * S::STRIDE_Y, y = below / S::DILATION_Y;
        if (below < 0 || below % S::DILATION_Y || y >= S::BAND) continue;
        EACH(j, S::OWN_X) EACH(x, S::TAPS_X) EACH_LANE(WIDTH) {
          const float term = met[j * S::STRIDE_X + x * S::DILATION_X][lane] * weights[y][x][lane];
          sums[i][j][lane] = S::Combine::of(sums[i][j][lane], term);
        }
      }
    }
  }
};

}  // namespace mlcc
