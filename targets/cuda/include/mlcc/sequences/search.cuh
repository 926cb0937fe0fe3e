// A binary search of a sorted row, with one thread for each query. Neighbours mostly probe the same lines.
//
// The generated Body has THREADS, Value, rows(p), sources(p), columns(p), term(p, row, source), query(p, row, column)
// and store(p, row, column, result).
#pragma once
#include <mlcc/sequences/sort.cuh>

namespace mlcc {

template <class Body> struct Search {
  static constexpr int THREADS = Body::THREADS;

  // Each step settles one bit of the count, as `ops.Search` does.
  template <class Parameters> static DEVICE int count_before(const Parameters& p, int row, int column) {
    const auto query = sort_key(Body::query(p, row, column));
    const int sources = Body::sources(p);
    int count = 0;
    for (int step = sources ? 1 << (31 - __clz(sources)) : 0; step > 0; step /= 2) {
      if (step <= sources - count && sort_key(Body::term(p, row, count + step - 1)) < query) count += step;
    }
    return count;
  }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char*, Hooks& hooks) {
    const int column_tiles = max(ceil_divide(Body::columns(p), THREADS), 1);
    const int row = quotient(tile, column_tiles), column = remainder_of(tile, column_tiles) * THREADS + threadIdx.x;
    hooks.wait_inputs();
    if (row < Body::rows(p) && column < Body::columns(p)) Body::store(p, row, column, count_before(p, row, column));
    hooks.signal_done();
  }
};

}  // namespace mlcc
