// Attention for a few queries, which would leave most lanes empty: vectors run along the head.
//
// The HEADS that share their keys and values are computed together, so each is loaded once. Keys are
// divided into parts of a fixed length for the threads, and a second phase joins the parts. Prefetching them
// was measured, and is slower than leaving it to the hardware.
//
// The generated Body is that of attention.h, with key(p, batch, key, chunk) and value(...) in place of the matrices,
// and partials(p) for scratch memory. Its score(p, batch, query, chunk, dots) is for a chunk of keys.
#pragma once
#include <mlcc/attention.h>

#define EACH_HEAD UNROLL_ALL for (int head = 0; head < HEADS; ++head)
#define EACH_CHUNK(count) UNROLL(8) for (int chunk = 0; chunk < (count); ++chunk)

namespace mlcc {

template <class Body, class Epilogue> struct DecodeAttention {
  static constexpr int DEPTH_CHUNKS = ceil_divide(Body::DEPTH, LANES);
  static constexpr int COLUMN_CHUNKS = ceil_divide(Body::COLUMNS, LANES);
  static constexpr int HEADS = Body::HEADS, PART_KEYS = Body::PART_KEYS;

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    const int queries = Body::queries(p), parts = ceil_divide(Body::keys(p), PART_KEYS);
    const int64_t rows = int64_t(Body::batches(p)) * queries;
    Partial* partials = reinterpret_cast<Partial*>(Body::partials(p));  // [group of heads][query][part][head]

    const float cycles = 2.f * HEADS * min(Body::keys(p), PART_KEYS) * (DEPTH_CHUNKS + COLUMN_CHUNKS + 4);
    team.divide(rows / HEADS * parts, cycles, [&](int64_t item, int64_t last, char*) {
      for (; item < last; ++item)
        attend(p, item / parts / queries * HEADS, item / parts % queries, item % parts, partials + item * HEADS);
    });
    team.divide(rows, parts * (20.f + COLUMN_CHUNKS), [&](int64_t row, int64_t last, char*) {
      for (; row < last; ++row) {
        const int batch = row / queries, query = row % queries;
        const int64_t first = (int64_t(batch / HEADS) * queries + query) * parts * HEADS + batch % HEADS;
        join(p, batch, query, partials + first, parts);
      }
    });
  }

 private:
  // A running softmax. Its total is spread over the lanes.
  struct Partial {
    Floats greatest = splat(-infinity()), total = {}, sums[COLUMN_CHUNKS] = {};

    // Makes the sums relative to a new greatest score, and returns what to take from scores.
    INLINE Floats rebase(Floats latest) {
      const Floats base = latest == -infinity() ? Floats{} : latest, correction = simd::exp(greatest - base);
      greatest = latest;
      total *= correction;
      UNROLL(8) for (Floats& sum : sums) sum *= correction;
      return base;
    }

    INLINE Floats weigh(Floats scores) {
      const Floats latest = across_lanes(simd::at_least(greatest, scores), simd::at_least<Floats>);
      const Floats weights = simd::exp(scores - rebase(latest));
      total += weights;
      return weights;
    }
  };

  template <class Parameters> static void attend(const Parameters p, int batch, int query, int part, Partial* results) {
    Floats queries[HEADS][DEPTH_CHUNKS], terms[HEADS][LANES] = {}, weights[HEADS];
    for (int head = 0; head < HEADS; ++head) {
      EACH_CHUNK(DEPTH_CHUNKS) queries[head][chunk] = Body::query(p, batch + head, query, chunk);
      results[head] = Partial();
    }

    const int end = min((part + 1) * PART_KEYS, Body::keys(p));
    for (int first = part * PART_KEYS; first < end; first += LANES) {
      const int count = min(LANES, end - first);
      multiply_keys(p, batch, first, count, queries, terms);
      EACH_HEAD {
        const Floats dots = sum_each(terms[head]);
        const Floats scores = Body::score(p, batch + head, query, first / LANES, dots);
        weights[head] = results[head].weigh(LANE_NUMBERS < count ? scores : splat(-infinity()));
      }
      multiply_values(p, batch, first, count, weights, results);
    }
  }

  // Each key's products with each query, which are not yet summed across the lanes.
  template <class Parameters>
  static INLINE void multiply_keys(const Parameters& p, int batch, int first, int count,
                                   const Floats (&queries)[HEADS][DEPTH_CHUNKS], Floats (&terms)[HEADS][LANES]) {
    EACH_LANE(count) {
      Floats sums[HEADS] = {};
      EACH_CHUNK(DEPTH_CHUNKS) {
        const Floats key = Body::key(p, batch, first + lane, chunk);
        EACH_HEAD sums[head] += queries[head][chunk] * key;
      }
      EACH_HEAD terms[head][lane] = sums[head];
    }
  }

  template <class Parameters>
  static INLINE void multiply_values(const Parameters& p, int batch, int first, int count, const Floats* weights,
                                     Partial* results) {
    Floats sums[HEADS][COLUMN_CHUNKS];
    EACH_HEAD EACH_CHUNK(COLUMN_CHUNKS) sums[head][chunk] = results[head].sums[chunk];
    EACH_LANE(count) {
      EACH_CHUNK(COLUMN_CHUNKS) {
        const Floats value = Body::value(p, batch, first + lane, chunk);
        EACH_HEAD sums[head][chunk] += weights[head][lane] * value;
      }
    }
    EACH_HEAD EACH_CHUNK(COLUMN_CHUNKS) results[head].sums[chunk] = sums[head][chunk];
  }

  template <class Parameters> static void join(const Parameters p, int batch, int query, const Partial* next, int parts) {
    Partial whole;
    for (int part = 0; part < parts; ++part, next += HEADS) {
      const Floats share = simd::exp(next->greatest - whole.rebase(simd::at_least(whole.greatest, next->greatest)));
      whole.total += share * next->total;
      EACH_CHUNK(COLUMN_CHUNKS) whole.sums[chunk] += share * next->sums[chunk];
    }
    for (int chunk = 0; chunk < COLUMN_CHUNKS; ++chunk)
      Epilogue::store(p, batch, query, chunk, normalised<Body>(whole.sums[chunk], splat(sum_of_lanes(whole.total))));
  }
};

}  // namespace mlcc
