// A running combination along each row. A team (a thread, a warp or the block) walks the row and carries its total.
//
// The generated Body has THREADS, MEMBERS, ITEMS (adjacent elements of a member), Value, Combine, identity(),
// rows(p), columns(p), term(p, row, source) and store(p, row, column, result).
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc {

template <class Body> struct Scan {
  using Value = typename Body::Value;
  using Combine = typename Body::Combine;
  static constexpr int MEMBERS = Body::MEMBERS, ITEMS = Body::ITEMS, WARPS = MEMBERS / 32;
  static_assert(MEMBERS == 1 || MEMBERS == 32 || MEMBERS == Body::THREADS);

  // Returns `carry` combined with what the earlier members own, and then combines all of theirs into `carry`.
  static DEVICE Value before(Value own, Value& carry, Value* warp_totals) {
    Value earlier = carry;
    if constexpr (MEMBERS == 1) {
      carry = Combine::of(carry, own);
      return earlier;
    }
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    UNROLL_ALL for (int distance = 1; distance < 32; distance *= 2) {
      const Value other = shuffle_up(own, distance);
      if (lane >= distance) own = Combine::of(other, own);
    }
    if constexpr (WARPS > 1) {
      if (lane == 31) warp_totals[warp] = own;
      sync_threads<Body::THREADS>();
      UNROLL_ALL for (int other = 0; other < WARPS; ++other) {
        if (other == warp) earlier = carry;
        carry = Combine::of(carry, warp_totals[other]);
      }
    } else {
      carry = Combine::of(carry, shuffle(own, 31));
    }
    const Value in_warp = shuffle_up(own, 1);
    return lane == 0 ? earlier : Combine::of(earlier, in_warp);
  }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    const int row = tile * (Body::THREADS / MEMBERS) + threadIdx.x / MEMBERS, member = threadIdx.x % MEMBERS;
    const int columns = row < Body::rows(p) ? Body::columns(p) : 0;
    hooks.wait_inputs();
    Value carry = Body::identity();
    // The warps' totals alternate between two areas, so that a pass needs only one barrier.
    for (int start = 0, area = 0; start < columns; start += MEMBERS * ITEMS, area = WARPS - area) {
      const int first = start + member * ITEMS;
      Vector<Value, ITEMS> items;
      EACH_LANE(ITEMS) items[lane] = first + lane < columns ? Body::term(p, row, first + lane) : Body::identity();
      EACH_LANE(ITEMS - 1) items[lane + 1] = Combine::of(items[lane], items[lane + 1]);
      const Value earlier = before(items[ITEMS - 1], carry, reinterpret_cast<Value*>(shared) + area);
      EACH_LANE(ITEMS) if (first + lane < columns) Body::store(p, row, first + lane, Combine::of(earlier, items[lane]));
    }
    hooks.signal_done();
  }
};

}  // namespace mlcc
