// The positions of a row's first elements in order: a top-k or a whole sort, with one block for each row.
//
// The row streams past a buffer in shared memory. Whenever that fills, it is sorted and cut down to the elements
// that are still wanted, and the last of those turns away most of the rest. If more are wanted than a buffer can
// keep, the row streams past again for each further batch.
//
// The generated Body has THREADS, CAPACITY (a power of two), DESCENDING, Value, rows(p), sources(p), columns(p),
// term(p, row, source) and store(p, row, column, result).
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc {

// An unsigned integer that orders as the value does. The zeros are equal, and NaN is largest.
template <class T> DEVICE Bits<T> sort_key(T value) {
  constexpr Bits<T> TOP = Bits<T>(1) << (8 * sizeof(Bits<T>) - 1);
  if constexpr (T(0.5) == T(0) || sizeof(T) < 4) {
    return T(-1) < T(1) ? to_bits(value) ^ TOP : to_bits(value);
  } else {
    const Bits<T> bits = to_bits(value == 0 ? T(0) : value);
    return value != value ? ~Bits<T>(0) : bits & TOP ? ~bits : bits | TOP;
  }
}

template <class Body> struct Sort {
  static constexpr int THREADS = Body::THREADS, CAPACITY = Body::CAPACITY, ITEMS = 8;
  using Key = Bits<typename Body::Value>;

  // No two of a row are equal, so the order in which they reach the buffer does not show in the result.
  struct alignas(2 * sizeof(Key)) Entry {
    Key key;
    int source;
    DEVICE bool operator<(const Entry& other) const {
      return key != other.key ? key < other.key : source < other.source;
    }
  };
  static DEVICE Entry before_all() { return {0, -1}; }
  static DEVICE Entry after_all() { return {~Key(0), 0x7fffffff}; }

  // A bitonic network over a power of two. Comparisons up to 32 apart stay within the 64 entries of one warp.
  static DEVICE void sort(Entry* entries, int size) {
    for (int span = 2; span <= size; span *= 2) {
      for (int distance = span / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
          const int low = 2 * pair - (pair & (distance - 1));
          const Entry first = entries[low], second = entries[low + distance];
          if (second < first == !(low & span)) entries[low] = second, entries[low + distance] = first;
        }
        if (distance > 32 || (distance == 1 && span > 32)) sync_threads<THREADS>();
        else __syncwarp();
      }
    }
    sync_threads<THREADS>();
  }

  // Leaves the `wanted` first entries after `floor` in the buffer, in no order, among `*count` in all.
  template <class Parameters>
  static DEVICE void collect(const Parameters& p, int row, Entry floor, int wanted, Entry* entries, int* count) {
    Entry ceiling = after_all();
    for (int start = 0; start < Body::sources(p); start += THREADS * ITEMS) {
      Vector<Entry, ITEMS> items;
      EACH_LANE(ITEMS) {
        const int source = start + lane * THREADS + threadIdx.x;
        items[lane] = source < Body::sources(p) ? entry(Body::term(p, row, source), source) : after_all();
      }
      for (;;) {
        bool overflowed = false;
        EACH_LANE(ITEMS) if (floor < items[lane] && items[lane] < ceiling) {
          const int place = atomicAdd(count, 1);
          if (place < CAPACITY) entries[place] = items[lane], items[lane] = after_all();
          else overflowed = true;
        }
        if (!sync_threads_or<THREADS>(overflowed)) break;
        sort(entries, CAPACITY);
        ceiling = entries[wanted - 1];
        if (threadIdx.x == 0) *count = wanted;
        sync_threads<THREADS>();
      }
    }
  }

  static DEVICE Entry entry(typename Body::Value value, int source) {
    return {Body::DESCENDING ? ~sort_key(value) : sort_key(value), source};
  }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int row, unsigned char* shared, Hooks& hooks) {
    Entry* const entries = reinterpret_cast<Entry*>(shared);
    int* const count = reinterpret_cast<int*>(entries + CAPACITY);
    const int columns = row < Body::rows(p) ? min(Body::columns(p), Body::sources(p)) : 0;
    const int batch = Body::sources(p) <= CAPACITY ? CAPACITY : CAPACITY / 2;
    hooks.wait_inputs();
    Entry floor = before_all();
    for (int done = 0; done < columns; done += batch) {
      const int wanted = min(batch, columns - done);
      if (threadIdx.x == 0) *count = 0;
      sync_threads<THREADS>();
      collect(p, row, floor, wanted, entries, count);
      const int filled = *count, size = 1 << (32 - __clz(filled - 1));
      for (int place = filled + threadIdx.x; place < size; place += THREADS) entries[place] = after_all();
      sync_threads<THREADS>();
      sort(entries, size);
      for (int place = threadIdx.x; place < wanted; place += THREADS)
        Body::store(p, row, done + place, entries[place].source);
      floor = entries[wanted - 1];
    }
    hooks.signal_done();
  }
};

}  // namespace mlcc
