// The positions of a row's first few elements in order, by radix selection. One block holds the row in registers.
//
// Each pass counts the undecided elements by one more byte of their keys, from the top, and finds the byte at which
// the wanted number is reached. Those below it are in, and those above it are out. Ties go on to the bytes of their
// positions. Each winner then counts the others that are ahead of it, which takes no further barrier.
//
// The generated Body is that of a Sort, with CAPACITY for the winners and ITEMS of the row in each thread.
#pragma once
#include <mlcc/sequences/sort.cuh>

namespace mlcc {

template <class Body> struct Select {
  using Sorter = Sort<Body>;
  using Entry = typename Sorter::Entry;
  using Key = typename Sorter::Key;
  static constexpr int THREADS = Body::THREADS, ITEMS = Body::ITEMS, BINS = 256, PASSES = sizeof(Key) + 2;
  static_assert(ITEMS <= 32 && THREADS * ITEMS <= BINS * BINS, "a bit for each item, and two bytes for a position");

  struct Shared {
    alignas(16) int counts[PASSES][BINS];  // No pass clears another's, so each needs only one barrier.
    Entry winners[Body::CAPACITY];
    int filled;
  };
  struct Boundary {
    int bin, before, count;
  };

  static DEVICE int source_of(int item) { return item * THREADS + threadIdx.x; }

  static DEVICE int digit(Key key, int item, int pass) {
    constexpr int KEY_BYTES = sizeof(Key);
    return pass < KEY_BYTES ? key >> 8 * (KEY_BYTES - 1 - pass) & 255 : source_of(item) >> 8 * (PASSES - 1 - pass) & 255;
  }

  // The bin in which the running count reaches `wanted`. Every warp finds it for itself.
  static DEVICE Boundary find_boundary(const int* counts, int wanted) {
    constexpr int OWN = BINS / 32;
    const int first = threadIdx.x % 32 * OWN;
    const auto own = load<OWN, 4>(counts + first);
    int through = 0;
    EACH_LANE(OWN) through += own[lane];
    UNROLL_ALL for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = shuffle_up(through, distance);
      if (first >= distance * OWN) through += earlier;
    }

    const int finder = __popc(__ballot_sync(~0u, through < wanted));
    Boundary found = {};
    UNROLL_ALL for (int bin = OWN - 1; bin >= 0; through -= own[bin--]) {
      if (through >= wanted) found = {first + bin, through - own[bin], own[bin]};
    }
    return {shuffle(found.bin, finder), shuffle(found.before, finder), shuffle(found.count, finder)};
  }

  // Of the `undecided` items, those that are among the row's `wanted` first.
  static DEVICE unsigned choose(Shared& shared, const Vector<Key, ITEMS>& keys, unsigned undecided, int wanted) {
    unsigned chosen = 0;
    UNROLL(1) for (int pass = 0;; ++pass) {
      EACH_LANE(ITEMS) if (undecided >> lane & 1) atomicAdd(&shared.counts[pass][digit(keys[lane], lane, pass)], 1);
      sync_threads<THREADS>();
      const Boundary boundary = find_boundary(shared.counts[pass], wanted);
      EACH_LANE(ITEMS) {
        const int own = digit(keys[lane], lane, pass);
        if (own < boundary.bin) chosen |= undecided & 1u << lane;
        if (own != boundary.bin) undecided &= ~(1u << lane);
      }
      wanted -= boundary.before;
      if (wanted == boundary.count) return chosen | undecided;
    }
  }

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int row, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int wanted = row < Body::rows(p) ? min(Body::columns(p), Body::sources(p)) : 0;
    for (int bin = threadIdx.x; bin < PASSES * BINS; bin += THREADS) shared.counts[bin / BINS][bin % BINS] = 0;
    if (threadIdx.x == 0) shared.filled = 0;
    sync_threads<THREADS>();
    hooks.wait_inputs();

    if (wanted > 0) {
      Vector<Key, ITEMS> keys = {};
      unsigned present = 0;
      EACH_LANE(ITEMS) if (source_of(lane) < Body::sources(p)) {
        keys[lane] = Sorter::entry(Body::term(p, row, source_of(lane)), 0).key;
        present |= 1u << lane;
      }

      const unsigned chosen = choose(shared, keys, present, wanted);
      int place = chosen ? atomicAdd(&shared.filled, __popc(chosen)) : 0;
      EACH_LANE(ITEMS) if (chosen >> lane & 1) shared.winners[place++] = {keys[lane], source_of(lane)};
      sync_threads<THREADS>();

      for (int winner = threadIdx.x; winner < wanted; winner += THREADS) {
        const Entry own = shared.winners[winner];
        int ahead = 0;
        UNROLL(8) for (int other = 0; other < wanted; ++other) ahead += shared.winners[other] < own;
        Body::store(p, row, ahead, own.source);
      }
    }
    hooks.signal_done();
  }
};

}  // namespace mlcc
