// Scans, sorts, searches, scatters and suppression. A thread takes a whole row, an element at a time.
//
// Each generated Row has Value, sources(p), columns(p), term(p, row, source) and store(p, row, column, result). Each
// class here is the Body of a Nest, so Row also has items(p) and cycles(p).
#pragma once
#include <mlcc/nest.h>

namespace mlcc {

// Row has identity() and combine(a, b).
template <class Row> struct Scan : Row {
  template <class Parameters> static INLINE void run(const Parameters& p, int row, char*) {
    typename Row::Value total = Row::identity();
    for (int column = 0; column < Row::columns(p); ++column) {
      total = Row::combine(total, Row::term(p, row, column));
      Row::store(p, row, column, total);
    }
  }
};

// Row also has target(p, row, source), which is negative for a term that goes nowhere.
template <class Row> struct Scatter : Row {
  template <class Parameters> static INLINE void run(const Parameters& p, int row, char* scratch) {
    auto* totals = reinterpret_cast<typename Row::Value*>(scratch);
    for (int column = 0; column < Row::columns(p); ++column) totals[column] = Row::identity();
    for (int source = 0; source < Row::sources(p) && Row::columns(p) > 0; ++source) {
      const int target = Row::target(p, row, source);
      if (target >= 0) totals[target] = Row::combine(totals[target], Row::term(p, row, source));
    }
    for (int column = 0; column < Row::columns(p); ++column) Row::store(p, row, column, totals[column]);
  }
};

// In the order of a sort, NaN is largest.
template <class T> INLINE bool precedes(T a, T b) { return a < b || (b != b && a == a); }

// Row has query(p, row, column). Each step settles one bit of the count.
template <class Row> struct Search : Row {
  template <class Parameters> static INLINE void run(const Parameters& p, int row, char*) {
    const int sources = Row::sources(p);
    for (int column = 0; column < Row::columns(p); ++column) {
      const typename Row::Value query = Row::query(p, row, column);
      int count = 0;
      for (int step = sources ? 1 << (31 - __builtin_clz(sources)) : 0; step > 0; step /= 2)
        count += step <= sources - count && precedes(Row::term(p, row, count + step - 1), query) ? step : 0;
      Row::store(p, row, column, count);
    }
  }
};

}  // namespace mlcc
