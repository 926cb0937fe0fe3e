// Greedy non-maximum suppression, with one block for each row (a class of one image).
//
// The best candidates that are left are collected and sorted a batch at a time, as a top-k's are. Each thread then
// takes one, and tests it against the boxes kept so far. The warps take turns to settle their own 32 among themselves.
// So a row is read once for each batch, and all other work follows the candidates visited and the boxes kept.
//
// The generated Body has what Sort's has, and CACHED (kept boxes that shared memory holds), limit(p), threshold(p),
// box(p, row, source), overlaps(first, second, threshold) and stored(p, row, column), which reads a result back.
#pragma once
#include <mlcc/sequences/sort.cuh>

namespace mlcc {

struct alignas(16) Box {
  float edges[4];  // The low ones along both axes, and then the high ones.
};

template <class Body> struct Suppress {
  using Sorter = Sort<Body>;
  using Entry = typename Sorter::Entry;
  static constexpr int THREADS = Body::THREADS, CAPACITY = Body::CAPACITY, CACHED = Body::CACHED;
  static constexpr int BATCH = CAPACITY / 2;  // The fewest entries that a pass finds, if the row has more.

  struct Shared {
    Box boxes[CACHED];
    Entry entries[CAPACITY];
    int filled;
    int kept[2];  // Turns alternate between these, so that each needs only one barrier.
  };

  // Every thread has the same copy.
  struct Progress {
    int row, limit;
    float threshold;
    int kept, turns;
  };

  // Most pairs are apart, which spares them the division.
  static DEVICE bool overlaps(const Box& first, const Box& second, float threshold) {
    const bool apart = first.edges[2] <= second.edges[0] || second.edges[2] <= first.edges[0] ||
                       first.edges[3] <= second.edges[1] || second.edges[3] <= first.edges[1];
    return !apart && Body::overlaps(first, second, threshold);
  }

  template <class Parameters> static DEVICE Box kept_box(const Parameters& p, const Shared& shared, int row, int place) {
    return place < CACHED ? shared.boxes[place] : Body::box(p, row, Body::stored(p, row, place));
  }

  // Returns the lanes of this warp whose boxes are kept, which are at most `room`.
  static DEVICE unsigned settle(const Box& own, bool alive, int room, float threshold) {
    unsigned chosen = 0;
    for (unsigned waiting = __ballot_sync(~0u, alive); waiting && __popc(chosen) < room;) {
      const int best = __ffs(waiting) - 1;
      Box winner;
      EACH_LANE(4) winner.edges[lane] = shuffle(own.edges[lane], best);
      chosen |= 1u << best;
      alive = alive && int(threadIdx.x % 32) != best && !overlaps(winner, own, threshold);
      waiting = __ballot_sync(~0u, alive);
    }
    return chosen;
  }

  // Visits `count` sorted entries, which are at most one for each thread.
  template <class Parameters>
  static DEVICE void visit(const Parameters& p, Shared& shared, const Entry* entries, int count, Progress& progress) {
    const int warp = warp_index(), lane = threadIdx.x % 32;
    bool alive = int(threadIdx.x) < count;
    const int source = alive ? entries[threadIdx.x].source : 0;
    const Box own = alive ? Body::box(p, progress.row, source) : Box{};

    for (int turn = 0, tested = 0; 32 * turn < count && progress.kept < progress.limit; ++turn) {
      for (; alive && tested < progress.kept; ++tested)
        alive = !overlaps(kept_box(p, shared, progress.row, tested), own, progress.threshold);

      int& kept = shared.kept[progress.turns++ % 2];
      if (warp == turn) {
        const unsigned chosen = settle(own, alive, progress.limit - progress.kept, progress.threshold);
        const int place = progress.kept + __popc(chosen & ((1u << lane) - 1));
        if (chosen >> lane & 1) {
          if (place < CACHED) shared.boxes[place] = own;
          Body::store(p, progress.row, place, source);
        }
        if (lane == 0) kept = progress.kept + __popc(chosen);
        alive = false;
      }
      sync_threads<THREADS>();
      progress.kept = kept;
    }
  }

  // Leaves the next candidates after `floor` in the buffer, in order, and returns how many they are.
  template <class Parameters> static DEVICE int next_batch(const Parameters& p, Shared& shared, int row, Entry floor) {
    if (threadIdx.x == 0) shared.filled = 0;
    sync_threads<THREADS>();
    Sorter::collect(p, row, floor, BATCH, shared.entries, &shared.filled);
    const int filled = shared.filled, size = filled ? 1 << (32 - __clz(filled - 1)) : 0;
    for (int place = filled + threadIdx.x; place < size; place += THREADS) shared.entries[place] = Sorter::after_all();
    sync_threads<THREADS>();
    Sorter::sort(shared.entries, size);
    return filled;
  }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int row, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int columns = row < Body::rows(p) ? Body::columns(p) : 0;
    hooks.wait_inputs();
    Progress progress = {row, min(Body::limit(p), columns), Body::threshold(p), 0, 0};

    Entry floor = {Sorter::entry(not_a_number(), 0).key, Sorter::after_all().source};  // NaN would be sorted first.
    while (progress.kept < progress.limit) {
      const int filled = next_batch(p, shared, row, floor);
      for (int first = 0; first < filled && progress.kept < progress.limit; first += THREADS)
        visit(p, shared, shared.entries + first, min(filled - first, THREADS), progress);
      if (filled < BATCH || Body::sources(p) <= CAPACITY) break;
      floor = shared.entries[filled - 1];
    }

    for (int place = progress.kept + threadIdx.x; place < columns; place += THREADS) Body::store(p, row, place, -1);
    hooks.signal_done();
  }
};

}  // namespace mlcc
