// The one micro-kernel: ROWS rows times a panel of VECTORS vectors of columns, summed in registers.
//
// The left operand is read where it lies, an element at a time and broadcast, through a pointer for each row. So the
// rows may be those of a matrix, pixels under a convolution's tap, or keys. The right operand is a panel
// [depth][VECTORS * LANES], in any float type, which is read from start to end.
#pragma once
#include <mlcc/nest.h>

#define EACH_SUM                                  \
  UNROLL_ALL for (int row = 0; row < ROWS; ++row) \
    UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector)

namespace mlcc {

// Pulls the next panel from memory into L2, a little at each step, while this one is multiplied several times. It also
// pulls this one into L1, a few steps ahead.
struct Lookahead {
  static constexpr int NEAR_BYTES = 2048;
  const char* address;
  int64_t stride;

  // For pass `pass` of `passes` over a panel of `depth` steps.
  template <class Weight> static INLINE Lookahead of(const Weight* panel, int width, int depth, int pass, int passes) {
    const int64_t stride = ceil_divide(width * sizeof(Weight), passes);
    return {reinterpret_cast<const char*>(panel) + stride * depth * pass, stride};
  }

  template <int STEP_BYTES> INLINE void step(const void* panel) {
    __builtin_prefetch(address, 0, 2);
    address += stride;
    UNROLL_ALL for (int line = 0; line < STEP_BYTES; line += LINE_BYTES)
      __builtin_prefetch(static_cast<const char*>(panel) + NEAR_BYTES + line);
  }
};

// For a panel that is in the cache already.
struct NoLookahead {
  template <int STEP_BYTES> INLINE void step(const void*) {}
};

template <int ROWS, int VECTORS, class Value = float> struct Tile {
  using Element = Value;  // Of a line.
  using Sum = Value;
  static constexpr int WIDTH = VECTORS * LANES;
  Vector<Value> sums[ROWS][VECTORS];

  INLINE Tile() { EACH_SUM sums[row][vector] = Vector<Value>{}; }

  // Adds `depth` terms, for which each line advances by `stride`. It leaves `panel` after them.
  template <class Weight, class Ahead>
  INLINE void multiply(const Value* const (&lines)[ROWS], int64_t stride, int depth, const Weight*& panel,
                       Ahead&& ahead) {
    UNROLL(2) for (int64_t step = 0; step < depth; ++step, panel += WIDTH) {
      ahead.template step<WIDTH * sizeof(Weight)>(panel);
      Vector<Value> right[VECTORS];
      UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) right[vector] = load_vector(panel + vector * LANES);
      EACH_SUM sums[row][vector] += lines[row][step * stride] * right[vector];
    }
  }

  // The same for a panel that is read only once. Memory serves several streams faster than one, so the depth is cut
  // into parts that advance side by side.
  template <class Weight>
  INLINE void stream(const Value* const (&lines)[ROWS], int64_t stride, int depth, const Weight*& panel) {
    constexpr int STREAMS = 4, AHEAD_BYTES = 1024;
    const int length = depth / STREAMS;
    auto add = [&](int64_t step) __attribute__((always_inline)) {
      const Weight* own = panel + step * WIDTH;
      UNROLL_ALL for (int line = 0; line < int(WIDTH * sizeof(Weight)); line += LINE_BYTES)
        __builtin_prefetch(reinterpret_cast<const char*>(own) + AHEAD_BYTES + line);
      EACH_SUM sums[row][vector] += lines[row][step * stride] * load_vector(own + vector * LANES);
    };
    UNROLL(1) for (int step = 0; step < length; ++step) {
      UNROLL_ALL for (int part = 0; part < STREAMS; ++part) add(part * length + step);
    }
    UNROLL(1) for (int step = STREAMS * length; step < depth; ++step) add(step);
    panel += int64_t(depth) * WIDTH;
  }

  // Rows past `count` repeat the last. Where that is known not to happen, one register serves for all.
  static INLINE void point_at(const float* (&lines)[ROWS], const float* first, int64_t pitch, int count = ROWS) {
    UNROLL_ALL for (int row = 0; row < ROWS; ++row) lines[row] = first + min(row, count - 1) * pitch;
  }

  INLINE void store(Value* corner, int64_t pitch) const {
    EACH_SUM store_vector(corner + row * pitch + vector * LANES, sums[row][vector]);
  }
};

}  // namespace mlcc
