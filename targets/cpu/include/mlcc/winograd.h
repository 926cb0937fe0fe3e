// A 3x3 convolution of stride 1 by Winograd's F(2,3) or F(4,3), which take 16 multiplications for 4 outputs, or 36
// for 16.
//
// Each tile of the input is transformed, each position in the tiles is then one matrix product over the channels, and
// each tile of sums is transformed back. A dilated convolution is several plain ones whose pixels interleave.
//
// The tiles are taken a block at a time. With few weights, a thread takes a block through all three steps in its own
// cache. With many, the team shares each step, so that the weights are read only once for a large block.
//
// The generated Input has images(p), height(p) and width(p) of the output, and load(p, image, y, x, chunk), which gives
// zeros in the padding. Weights has transformed(p), as [position][panel][channel][WIDTH], and direct(p), as
// [tap][channel][all panels]. Epilogue is a GEMM's.
#pragma once
#include <mlcc/micro_kernel.h>

namespace mlcc {

// The transforms along one axis. Those of F(4,3) interpolate at 0, ±√2, ±√½ and infinity, where errors are least.
template <int OUTPUTS> struct Transform;

template <> struct Transform<2> {
  static INLINE void input(const Floats (&d)[4], Floats (&v)[4]) {
    v[0] = d[2] - d[0], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  static INLINE void output(const Floats (&m)[4], Floats (&y)[2]) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
};

template <> struct Transform<4> {
  static constexpr float A = 1.41421356f, B = 0.707106781f;

  static INLINE void input(const Floats (&d)[6], Floats (&v)[6]) {
    const Floats even_a = d[4] - 0.5f * d[2], odd_a = d[3] - 0.5f * d[1];
    const Floats even_b = d[4] - 2.f * d[2], odd_b = d[3] - 2.f * d[1];
    v[0] = d[0] + d[4] - 2.5f * d[2];
    v[1] = even_a + A * odd_a, v[2] = even_a - A * odd_a;
    v[3] = even_b + B * odd_b, v[4] = even_b - B * odd_b;
    v[5] = d[1] + d[5] - 2.5f * d[3];
  }
  static INLINE void output(const Floats (&m)[6], Floats (&y)[4]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = A * odd_a + B * odd_b;
    y[2] = 2.f * even_a + 0.5f * even_b;
    y[3] = m[5] + 2 * A * odd_a + B / 2 * odd_b;
  }
};

template <class Config, class Input, class Weights, class Epilogue> struct Winograd {
  static constexpr int OUTPUTS = Config::OUTPUTS, INPUTS = OUTPUTS + 2, POSITIONS = INPUTS * INPUTS;
  static constexpr int ROWS = Config::ROWS, VECTORS = Config::VECTORS, WIDTH = VECTORS * LANES;
  static constexpr int CHANNELS = Config::CHANNELS, CHUNKS = ceil_divide(CHANNELS, LANES), PANELS = Config::PANELS;
  static constexpr int DOWN = Config::DILATION_Y, ACROSS = Config::DILATION_X;

  // Scratch is [position][tile][channel], and then [position][tile][filter]. A line more between positions keeps a
  // tile's vectors in different sets of the cache.
  static constexpr int64_t BLOCK = Config::BLOCK, SPREAD = LINE_BYTES / sizeof(float);
  static constexpr int64_t INPUT_PITCH = CHUNKS * LANES, INPUT_PLANE = BLOCK * INPUT_PITCH + SPREAD;
  static constexpr int64_t SUM_PITCH = Config::SHARES_BLOCKS ? PANELS * WIDTH : WIDTH;
  static constexpr int64_t SUM_PLANE = BLOCK * SUM_PITCH + SPREAD;
  static_assert(BLOCK % ROWS == 0 && POSITIONS * (INPUT_PLANE + SUM_PLANE) * sizeof(float) == Config::SCRATCH_BYTES);

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    const int tiles = Input::images(p) * tiles_along(Input::height(p), DOWN) * tiles_along(Input::width(p), ACROSS);
    if (tiles == 0) return;
    if constexpr (Config::SHARES_BLOCKS) {
      const int block = ceil_divide(ceil_divide(tiles, ceil_divide(tiles, BLOCK)), ROWS) * ROWS;
      for (int first = 0; first < tiles; first += block) share_block(p, team, first, min(block, tiles - first));
    } else {
      const float cycles = float(POSITIONS) * BLOCK * CHANNELS * PANELS * VECTORS / 2;
      team.divide(ceil_divide(tiles, BLOCK), cycles, [&](int64_t block, int64_t last, char* scratch) {
        for (; block < last; ++block) own_block(p, block * BLOCK, min(BLOCK, tiles - block * BLOCK), scratch);
      });
    }
  }

 private:
  // The first output of a tile. The others follow at the dilations.
  struct Corner {
    int image, y, x;

    template <class Parameters> INLINE Corner(const Parameters& p, int tile) {
      const int down = tiles_along(Input::height(p), DOWN), across = tiles_along(Input::width(p), ACROSS);
      const int row = remainder_of(quotient(tile, across), down), column = remainder_of(tile, across);
      image = quotient(tile, down * across);
      y = row / DOWN * DOWN * OUTPUTS + row % DOWN;
      x = column / ACROSS * ACROSS * OUTPUTS + column % ACROSS;
    }
  };

  static INLINE int tiles_along(int outputs, int dilation) {
    return outputs / (OUTPUTS * dilation) * dilation + min(outputs % (OUTPUTS * dilation), dilation);
  }

  template <class Parameters> static void own_block(const Parameters& p, int first, int count, char* scratch) {
    float *inputs = reinterpret_cast<float*>(scratch), *sums = inputs + POSITIONS * INPUT_PLANE;
    for (int tile = 0; tile < count; ++tile) transform_input(p, first + tile, inputs + tile * INPUT_PITCH);
    for (int panel = 0; panel < PANELS; ++panel) {
      for (int position = 0; position < POSITIONS; ++position) multiply(p, position, panel, count, inputs, sums);
      for (int tile = 0; tile < count; ++tile)
        finish(p, first + tile, panel * VECTORS, VECTORS, sums + tile * SUM_PITCH);
    }
  }

  template <class Parameters> static void share_block(const Parameters& p, Team& team, int first, int count) {
    float *inputs = reinterpret_cast<float*>(team.shared_scratch), *sums = inputs + POSITIONS * INPUT_PLANE;
    team.divide(count, 4.f * POSITIONS * CHUNKS, [&](int64_t tile, int64_t last, char*) {
      for (; tile < last; ++tile) transform_input(p, first + tile, inputs + tile * INPUT_PITCH);
    });
    team.divide(POSITIONS * PANELS, count * VECTORS / 2.f * CHANNELS, [&](int64_t item, int64_t last, char*) {
      for (; item < last; ++item)
        multiply(p, item / PANELS, item % PANELS, count, inputs, sums + item % PANELS * WIDTH);
    });
    team.divide(count, 4.f * POSITIONS * PANELS * VECTORS, [&](int64_t tile, int64_t last, char*) {
      for (; tile < last; ++tile) finish(p, first + tile, 0, PANELS * VECTORS, sums + tile * SUM_PITCH);
    });
  }

  template <class Parameters> static void transform_input(const Parameters p, int tile, float* inputs) {
    const Corner at(p, tile);
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Floats halfway[INPUTS][INPUTS], line[INPUTS], transformed[INPUTS];
      for (int y = 0; y < INPUTS; ++y) {
        UNROLL_ALL for (int x = 0; x < INPUTS; ++x)
          line[x] = Input::load(p, at.image, at.y + y * DOWN, at.x + x * ACROSS, chunk);
        Transform<OUTPUTS>::input(line, transformed);
        UNROLL_ALL for (int x = 0; x < INPUTS; ++x) halfway[x][y] = transformed[x];
      }
      for (int x = 0; x < INPUTS; ++x) {
        Transform<OUTPUTS>::input(halfway[x], transformed);
        UNROLL_ALL for (int y = 0; y < INPUTS; ++y)
          store_vector(inputs + (y * INPUTS + x) * INPUT_PLANE + chunk * LANES, transformed[y]);
      }
    }
  }

  template <class Parameters>
  static OUT_OF_LINE void multiply(const Parameters& p, int position, int panel, int count, const float* inputs,
                                   float* sums) {
    constexpr int64_t PANEL = int64_t(CHANNELS) * WIDTH;
    const auto* present = Weights::transformed(p) + (position * PANELS + panel) * PANEL;
    const auto* next = present + (Config::SHARES_BLOCKS ? PANEL : PANELS * PANEL);
    for (int pass = 0, passes = ceil_divide(count, ROWS); pass < passes; ++pass) {
      Tile<ROWS, VECTORS> tile;
      const float* lines[ROWS];
      const auto* weights = present;
      tile.point_at(lines, inputs + position * INPUT_PLANE + pass * ROWS * INPUT_PITCH, INPUT_PITCH);
      tile.multiply(lines, 1, CHANNELS, weights, Lookahead::of(next, WIDTH, CHANNELS, pass, passes));
      tile.store(sums + position * SUM_PLANE + pass * ROWS * SUM_PITCH, SUM_PITCH);
    }
  }

  // Transforms a tile's sums for `count` chunks of filters, and takes them through the epilogue.
  template <class Parameters>
  static void finish(const Parameters p, int tile, int first_chunk, int count, const float* sums) {
    const Corner at(p, tile);
    const int rows = min(OUTPUTS, ceil_divide(Input::height(p) - at.y, DOWN));
    const int columns = min(OUTPUTS, ceil_divide(Input::width(p) - at.x, ACROSS));
    for (int chunk = first_chunk; chunk < min(first_chunk + count, Epilogue::chunks(p)); ++chunk, sums += LANES) {
      Floats halfway[OUTPUTS][INPUTS], line[INPUTS], results[OUTPUTS][OUTPUTS], poison = {};
      for (int x = 0; x < INPUTS; ++x) {
        UNROLL_ALL for (int y = 0; y < INPUTS; ++y) line[y] = load_vector(sums + (y * INPUTS + x) * SUM_PLANE);
        Transform<OUTPUTS>::output(line, results[0]);
        UNROLL_ALL for (int y = 0; y < OUTPUTS; ++y) halfway[y][x] = results[0][y];
      }
      UNROLL_ALL for (int y = 0; y < OUTPUTS; ++y) {
        Transform<OUTPUTS>::output(halfway[y], results[y]);
        poison += results[y][0] + results[y][OUTPUTS - 1];
      }
      // Every input of the tile reaches one of those. NaN or infinity would also reach outputs that it has no part in.
      if (__builtin_expect(any_lane(poison * 0 != 0), 0)) convolve_directly(p, at, chunk, results);

      for (int y = 0; y < rows; ++y) {
        const int first_pixel = (at.image * Input::height(p) + at.y + y * DOWN) * Input::width(p) + at.x;
        for (int x = 0; x < columns; ++x) Epilogue::store(p, 0, first_pixel + x * ACROSS, chunk, results[y][x]);
      }
    }
  }

  template <class Parameters>
  static __attribute__((noinline, cold)) void convolve_directly(const Parameters p, Corner at, int chunk,
                                                                Floats (&results)[OUTPUTS][OUTPUTS]) {
    for (int pixel = 0; pixel < OUTPUTS * OUTPUTS; ++pixel) {
      Floats sum = {};
      for (int tap = 0; tap < 9; ++tap) {
        const int y = at.y + (pixel / OUTPUTS + tap / 3) * DOWN, x = at.x + (pixel % OUTPUTS + tap % 3) * ACROSS;
        const auto* weights = Weights::direct(p) + int64_t(tap) * CHANNELS * PANELS * WIDTH + chunk * LANES;
        for (int first = 0; first < CHANNELS; first += LANES) {
          const Floats met = Input::load(p, at.image, y, x, first / LANES);
          EACH_LANE(min(LANES, CHANNELS - first))
            sum += met[lane] * load_vector(weights + int64_t(first + lane) * PANELS * WIDTH);
        }
      }
      results[pixel / OUTPUTS][pixel % OUTPUTS] = sum;
    }
  }
};

}  // namespace mlcc
