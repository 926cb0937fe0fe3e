// A 3 x 3 convolution in strict float32 by Winograd's F(2 x 2, 3 x 3): 16 multiplications for 36.
//
// A block has 32 squares of 2 x 2 results by 32 filters. In each step, a thread transforms the 4 x 4 inputs under one
// square, in one channel. Each of the 16 points is then a matrix product of its own, which 16 threads share. At the end
// the sums go through shared memory, to threads that each transform one square back, for four filters.
//
// The weights come transformed, as [filter tile][step][point][channel][filter]. The generated Image has
// input(p, square, y, x, channel), which is 0 outside; and row(p, square, y, x), which is negative outside.
#pragma once
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

template <class Config, class Image, class Epilogue> struct Winograd {
  static constexpr int THREADS = 256, SIDE = 32, POINTS = 16, DEPTH = 8, PITCH = SIDE + 4, OWN = 8;
  static_assert(SIDE * DEPTH == THREADS && Epilogue::WIDTH == 4);

  union Shared {
    struct {
      float inputs[POINTS][DEPTH][PITCH], weights[POINTS][DEPTH][SIDE];
    } stages[2];
    float sums[POINTS][SIDE][PITCH];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  // Multiplies by Bᵀ, in place.
  static DEVICE void spread(float& a, float& b, float& c, float& d) {
    const float sum = b + c, difference = c - b;
    a -= c, d = b - d, b = sum, c = difference;
  }

  // Row `which` of Aᵀ times four values.
  static DEVICE float gather(int which, float a, float b, float c, float d) { return which ? b - c - d : a + b + c; }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int thread = threadIdx.x, filters = remainder_of(tile, Config::FILTER_TILES);
    const int square = quotient(tile, Config::FILTER_TILES) * SIDE + thread / DEPTH, channel = thread % DEPTH;
    const int point = thread / 16, first_square = thread / 4 % 4 * 4, first_filter = thread % 4 * 4;

    auto copy_weights = [&](int step) {
      constexpr int FLOATS = POINTS * DEPTH * SIDE;
      const float* from = Config::weights(p) + (int64_t(filters) * Config::STEPS + step) * FLOATS;
      float* to = shared.stages[step & 1].weights[0][0];
      EACH(i, FLOATS / 4 / THREADS) ptx::cp_async_16(to + 4 * (thread + i * THREADS), from + 4 * (thread + i * THREADS), 16);
      ptx::cp_async_commit();
    };
    float met[4][4];
    auto fetch = [&](int step) { EACH(y, 4) EACH(x, 4) met[y][x] = Image::input(p, square, y, x, step * DEPTH + channel); };

    copy_weights(0);
    hooks.wait_inputs();
    fetch(0);

    float sums[OWN][OWN] = {};
    UNROLL(1) for (int step = 0; step < Config::STEPS; ++step) {
      auto& stage = shared.stages[step & 1];
      EACH(x, 4) spread(met[0][x], met[1][x], met[2][x], met[3][x]);
      EACH(y, 4) spread(met[y][0], met[y][1], met[y][2], met[y][3]);
      EACH(y, 4) EACH(x, 4) stage.inputs[4 * y + x][channel][thread / DEPTH] = met[y][x];
      ptx::cp_async_wait<0>();
      sync_threads<THREADS>();  // One is enough: all have then left the other stage.
      if (step + 1 < Config::STEPS) copy_weights(step + 1), fetch(step + 1);

      EACH(depth, DEPTH) {
        float a[OWN], b[OWN];
        EACH(half, 2) {
          const auto squares = load<4, 4>(&stage.inputs[point][depth][first_square + 16 * half]);
          const auto weights = load<4, 4>(&stage.weights[point][depth][first_filter + 16 * half]);
          EACH_LANE(4) a[4 * half + lane] = squares[lane], b[4 * half + lane] = weights[lane];
        }
        EACH(i, OWN) EACH(j, OWN) sums[i][j] += a[i] * b[j];
      }
    }

    sync_threads<THREADS>();
    EACH(i, OWN) EACH(half, 2)
      store<4, 4>(&shared.sums[point][first_square + i / 4 * 16 + i % 4][first_filter + 16 * half], &sums[i][4 * half]);
    sync_threads<THREADS>();
    finish(p, shared, square, filters * (SIDE / 4) + thread % DEPTH);
    hooks.signal_done();
  }

  // The transforms make NaN of an infinity. The filter's taps follow from its points.
  template <class Parameters> static DEVICE float direct_sum(const Parameters& p, int square, int top, int left, int filter) {
    auto tap = [](int which, auto point) { return which == 1 ? point(1) - point(2) : point(which / 2 * 3); };
    const float* own = Config::weights(p) + int64_t(filter / SIDE) * Config::STEPS * POINTS * DEPTH * SIDE + filter % SIDE;
    float sum = 0;
    UNROLL(1) for (int term = 0; term < Config::STEPS * DEPTH * 9; ++term) {
      const int channel = term / 9, y = term % 9 / 3, x = term % 3;
      const float* points = own + (channel / DEPTH * POINTS * DEPTH + channel % DEPTH) * SIDE;
      const float weight = tap(y, [&](int i) { return tap(x, [&](int j) { return points[(4 * i + j) * DEPTH * SIDE]; }); });
      sum += Image::input(p, square, top + y, left + x, channel) * weight;
    }
    return sum;
  }

  template <class Parameters> static DEVICE void finish(const Parameters& p, const Shared& shared, int square, int chunk) {
    if (chunk >= Epilogue::chunks(p)) return;
    const auto constants = Epilogue::load_constants(p, 0, chunk);
    Vector<float, 4> lines[4][2];
    EACH(y, 4) {
      Packed<float, 4> m[4];
      EACH(x, 4) m[x] = load<4, 4>(&shared.sums[4 * y + x][threadIdx.x / DEPTH][threadIdx.x % DEPTH * 4]);
      EACH(x, 2) EACH_LANE(4) lines[y][x][lane] = gather(x, m[0][lane], m[1][lane], m[2][lane], m[3][lane]);
    }
    EACH(y, 2) EACH(x, 2) {
      const int row = Image::row(p, square, y, x);
      if (row < 0) continue;
      Vector<float, 4> sums;
      EACH_LANE(4) sums[lane] = gather(y, lines[0][x][lane], lines[1][x][lane], lines[2][x][lane], lines[3][x][lane]);
      EACH_LANE(4) if (sums[lane] != sums[lane]) sums[lane] = direct_sum(p, square, y, x, 4 * chunk + lane);
      Epilogue::store(p, 0, row, chunk, sums, constants, Epilogue::load_inputs(p, 0, row, chunk));
    }
  }
};

}  // namespace mlcc
