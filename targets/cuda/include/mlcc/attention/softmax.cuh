// The online softmax: weights are taken relative to the greatest score so far, and what was summed before is
// rescaled whenever that grows.
//
// A thread has two rows, each shared with its quad, and element i of any accumulator belongs to row i / 2 % 2.
#pragma once
#include <mlcc/scalar.cuh>

namespace mlcc::attention {

template <class Score> struct OnlineSoftmax {
  static constexpr float TO_EXPONENT = Score::SCALE * FastMath::LOG2_E;
  // Up to here, rounding the scaled maximum changes a weight by less than rounding the weight does.
  static constexpr float LARGEST_FUSED = 1024 / TO_EXPONENT;

  float row_max[2] = {-infinity(), -infinity()};
  float row_sum[2] = {};  // Of this thread's weights only.
  float rescale[2];       // What the last update asks earlier sums to be multiplied by.

  // Raises a row's maximum, and returns what to subtract from its scores. That is never -inf: a row that has
  // had only masked keys so far must get weights of 0, and not NaN.
  DEVICE float raise(int row, float candidate) {
    const float greatest = fmaxf(row_max[row], candidate), base = greatest == -infinity() ? 0.f : greatest;
    rescale[row] = weight(row_max[row], base);
    row_max[row] = greatest, row_sum[row] *= rescale[row];
    return base;
  }
  static DEVICE float weight(float score, float base) { return ptx::exp2_approx((score - base) * TO_EXPONENT); }

  // Turns a block's scores into weights. A score of NaN or +inf makes its row's sum NaN.
  template <int COUNT> DEVICE void update(float (&x)[COUNT]) {
    float base[2];
    UNROLL_ALL for (int row = 0; row < 2; ++row) {
      float even = x[2 * row], odd = x[2 * row + 1];
      UNROLL_ALL for (int i = 4 + 2 * row; i < COUNT; i += 4) even = fmaxf(even, x[i]), odd = fmaxf(odd, x[i + 1]);
      float greatest = fmaxf(even, odd);
      greatest = fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 1));
      base[row] = raise(row, fmaxf(greatest, __shfl_xor_sync(~0u, greatest, 2)));
    }
    // One multiply-add both scales and subtracts, except beside a finite mask such as -3.4e38, where it would overflow.
    if (__any_sync(~0u, fmaxf(fabsf(base[0]), fabsf(base[1])) > LARGEST_FUSED)) {
      UNROLL_ALL for (int i = 0; i < COUNT; ++i) x[i] -= base[i / 2 % 2];
      base[0] = base[1] = 0;
    }
    UNROLL_ALL for (int i = 0; i < COUNT; ++i) {
      x[i] = ptx::exp2_approx(fmaf(x[i], TO_EXPONENT, -TO_EXPONENT * base[i / 2 % 2]));
      row_sum[i / 2 % 2] += x[i];
    }
  }

  template <int PANELS, int COUNT> DEVICE void rescale_sums(float (&sums)[PANELS][COUNT]) const {
    UNROLL_ALL for (int i = 0; i < PANELS * COUNT; ++i) sums[i / COUNT][i % COUNT] *= rescale[i / 2 % 2];
  }

  DEVICE float quad_sum(int row) const {
    const float half = row_sum[row] + __shfl_xor_sync(~0u, row_sum[row], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }
};

// Sixteen columns of an accumulator, packed in order, are exactly one A fragment of a 16-bit product.
template <ptx::Format FORMAT, int COUNT> DEVICE void pack_weights(uint32_t (&a)[4], const float (&x)[COUNT], int part) {
  UNROLL_ALL for (int i = 0; i < 4; ++i) {
    const float low = x[8 * part + 2 * i], high = x[8 * part + 2 * i + 1];
    a[i] = FORMAT == ptx::Format::Float16 ? ptx::pack_half2(low, high) : ptx::pack_bfloat16x2(low, high);
  }
}

}  // namespace mlcc::attention
