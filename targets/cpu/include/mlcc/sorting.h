// The sequences that sort. They are apart because the standard library's header is slow to compile.
#pragma once
#include <mlcc/sequences.h>

#include <algorithm>

namespace mlcc {

// Ties go to the lower source. Row has DESCENDING.
template <class Row> struct Entry {
  typename Row::Value value;
  int source;

  INLINE bool operator<(const Entry& other) const {
    if (precedes(value, other.value)) return !Row::DESCENDING;
    return precedes(other.value, value) ? Row::DESCENDING : source < other.source;
  }

  // Puts the first `count` in order.
  static void sort(Entry* first, Entry* last, int count) {
    if (count < (last - first) / 64)
      return std::partial_sort(first, first + count, last);  // Most never enter its heap.
    std::nth_element(first, first + count, last);
    std::sort(first, first + count);
  }
};

template <class Row> struct Sort : Row {
  template <class Parameters> static INLINE void run(const Parameters& p, int row, char* scratch) {
    auto* entries = reinterpret_cast<Entry<Row>*>(scratch);
    const int sources = Row::sources(p), columns = min(Row::columns(p), sources);
    for (int source = 0; source < sources; ++source) entries[source] = {Row::term(p, row, source), source};
    Entry<Row>::sort(entries, entries + sources, columns);
    for (int column = 0; column < columns; ++column) Row::store(p, row, column, entries[column].source);
  }
};

struct Box {
  float edges[4];
};

// Greedy non-maximum suppression. Row has limit(p), threshold(p), box(p, row, source) and overlaps(a, b, threshold).
template <class Row> struct Suppress : Row {
  template <class Parameters> static INLINE void run(const Parameters& p, int row, char* scratch) {
    Box* boxes = reinterpret_cast<Box*>(scratch);
    Entry<Row>*next = reinterpret_cast<Entry<Row>*>(boxes + Row::columns(p)), *end = next;
    for (int source = 0; source < Row::sources(p); ++source) {
      *end = {Row::term(p, row, source), source};
      end += end->value == end->value;
    }

    // Few of the candidates are usually visited, so they are sorted in batches that grow.
    const int limit = min(Row::limit(p), Row::columns(p));
    const float threshold = Row::threshold(p);
    int kept = 0;
    for (int64_t batch = 256; kept < limit && next < end; batch *= 4) {
      Entry<Row>* const sorted_end = next + wide::min(batch, end - next);
      Entry<Row>::sort(next, end, sorted_end - next);
      for (; kept < limit && next < sorted_end; ++next) {
        const Box box = Row::box(p, row, next->source);
        if (std::any_of(boxes, boxes + kept, [&](const Box& other) { return Row::overlaps(other, box, threshold); }))
          continue;
        boxes[kept] = box;
        Row::store(p, row, kept++, next->source);
      }
    }
    for (; kept < Row::columns(p); ++kept) Row::store(p, row, kept, -1);
  }
};

}  // namespace mlcc
