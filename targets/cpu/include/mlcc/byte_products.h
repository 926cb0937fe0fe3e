// The micro-kernel for unsigned bytes times signed ones, whose sums are exact in int32.
//
// Four bytes along the depth make a word. In words, the lines and the panel are those of the float kernel.
#pragma once
#include <mlcc/micro_kernel.h>

namespace mlcc {

typedef int32_t Word __attribute__((aligned(1), may_alias));

#ifdef __AVX2__
using Chars = VectorOf<char, 4 * LANES>::Type;
using Shorts = VectorOf<int16_t, 2 * LANES>::Type;
using UnsignedShorts = VectorOf<uint16_t, 2 * LANES>::Type;

// VNNI is in no level, so a kernel has it as text and asks for it as it runs.
#ifdef __AVX512F__
INLINE bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
INLINE void add_dot(Ints& sum, Ints left, Ints right) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
}
INLINE Ints pair_dot(Shorts left, Shorts right) { return __builtin_ia32_pmaddwd512_mask(left, right, Ints{}, -1); }
INLINE Shorts byte_pair_dot(Ints left, Ints right) {
  return __builtin_ia32_pmaddubsw512_mask(Chars(left), Chars(right), Shorts{}, -1);
}
#else
INLINE bool has_vnni() { return __builtin_cpu_supports("avxvnni"); }
INLINE void add_dot(Ints& sum, Ints left, Ints right) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
}
INLINE Ints pair_dot(Shorts left, Shorts right) { return __builtin_ia32_pmaddwd256(left, right); }
INLINE Shorts byte_pair_dot(Ints left, Ints right) { return __builtin_ia32_pmaddubsw256(Chars(left), Chars(right)); }
#endif

// Otherwise the even and the odd bytes are widened to 16 bits. `byte_pair_dot` is faster, but it saturates.
constexpr int WORD_PARTS = 2;
INLINE Shorts left_part(Ints words, int part) { return Shorts(UnsignedShorts(words) << (8 - 8 * part) >> 8); }
INLINE Shorts right_part(Ints words, int part) { return Shorts(words) << (8 - 8 * part) >> 8; }
INLINE Ints part_dot(Shorts left, Shorts right) { return pair_dot(left, right); }
#else
INLINE bool has_vnni() { return false; }
INLINE void add_dot(Ints&, Ints, Ints) {}

constexpr int WORD_PARTS = 4;
INLINE Ints left_part(Ints words, int part) { return words >> 8 * part & 255; }
INLINE Ints right_part(Ints words, int part) { return words << (24 - 8 * part) >> 24; }
INLINE Ints part_dot(Ints left, Ints right) { return left * right; }
#endif

template <int ROWS, int VECTORS> struct ByteTile : Tile<ROWS, VECTORS, int32_t> {
  using Element = Word;
  using Tile<ROWS, VECTORS, int32_t>::sums;
  static constexpr int WIDTH = VECTORS * LANES;

  template <class Ahead>
  INLINE void multiply(const Word* const* lines, int64_t stride, int depth, const int32_t*& panel, Ahead&& ahead) {
    if (__builtin_expect(has_vnni(), WORD_PARTS == 2)) {
      UNROLL(2) for (int64_t step = 0; step < depth; ++step, panel += WIDTH) {
        ahead.template step<WIDTH * sizeof(Word)>(panel);
        Ints right[VECTORS];
        UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector) right[vector] = load_vector(panel + vector * LANES);
        EACH_SUM {
          Ints sum = sums[row][vector];  // GCC keeps an array in memory if an asm names its element.
          add_dot(sum, splat(int32_t(lines[row][step * stride])), right[vector]);
          sums[row][vector] = sum;
        }
      }
      return;
    }

    UNROLL(1) for (int64_t step = 0; step < depth; ++step, panel += WIDTH) {
      ahead.template step<WIDTH * sizeof(Word)>(panel);
      UNROLL_ALL for (int part = 0; part < WORD_PARTS; ++part) {
        decltype(right_part(Ints{}, 0)) right[VECTORS];
        UNROLL_ALL for (int vector = 0; vector < VECTORS; ++vector)
          right[vector] = right_part(load_vector(panel + vector * LANES), part);
        EACH_SUM sums[row][vector] += part_dot(left_part(splat(int32_t(lines[row][step * stride])), part), right[vector]);
        asm("" ::: "memory");  // Holding the next part's words as well would take more registers than there are.
      }
    }
  }
};

}  // namespace mlcc
