// Flash decoding: attention for a few queries, bound by latency and by reading the KV cache. All arithmetic is float32.
//
// A block has ROWS queries, of heads that share their keys and values, and the blocks of a cluster divide the keys.
// A team of lanes takes ITEMS keys in a step, each lane WIDTH elements of them. The *cached* keys are read where they
// lie. The queries and the few *fresh* keys and values that follow the cache are costly formulas, such as a rotary
// embedding, so a block evaluates them once, into shared memory, while its first cached keys are on their way.
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc::attention {

// Weighted sums of four columns over some of the keys, with the weights taken relative to the score `row_max`.
template <int PARTS, int QUADS> struct PartialSums {
  float4 sums[PARTS][QUADS];
  float2 max_and_sum[PARTS][QUADS];
};

template <class Config, class Queries, class Keys, class Values, class Epilogue> struct FlashDecoding {
  static constexpr bool RELEASES_ON_ENTRY = Config::RELEASES_ON_ENTRY;
  static constexpr int WARPS = Config::WARPS, THREADS = 32 * WARPS, SPLIT_K = Config::SPLIT_K;
  static constexpr int ROWS = Config::HEADS * Config::QUERIES, ITEMS = Config::ITEMS;
  static constexpr int WIDTH = Config::WIDTH, TEAM = Config::TEAM, TEAMS = THREADS / TEAM;
  static constexpr int ROW_QUADS = Config::COLUMNS / 4, QUADS = ROWS * ROW_QUADS;
  static constexpr int FRESH = Config::MOST_FRESH > 0 ? Config::MOST_FRESH : 1;
  static_assert(Epilogue::WIDTH == 4);
  using Chunk = Vector<float, WIDTH>;
  using Math = typename Config::Math;

  struct Shared {
    PartialSums<WARPS, QUADS> of_warps;
    PartialSums<SPLIT_K, (SPLIT_K > 1 ? QUADS : 2)> of_blocks;
    alignas(16) float queries[ROWS][TEAM * WIDTH], keys[FRESH][TEAM * WIDTH], values[FRESH][TEAM * WIDTH];
    uint64_t received;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  // What a thread works on: keys `begin` up to `end`, of which those below `cached` are in the cache.
  struct Place {
    int group, first_batch, begin, end, cached, team, chunk;
    DEVICE int key(int first, int i) const { return first + i * TEAMS + team; }
    DEVICE bool is_cached(int key) const { return key < min(end, cached); }
    DEVICE int batch(int row) const { return first_batch + row / Config::QUERIES; }
  };

  // One step's keys or values, from the moment that they are asked for.
  template <class Source> struct Pending {
    typename Source::Cached::Loaded loaded[ITEMS];

    template <class Parameters> DEVICE void fetch(const Parameters& p, const Place& at, int first) {
      UNROLL_ALL for (int i = 0; i < ITEMS; ++i) {
        loaded[i] = {};
        if (at.is_cached(at.key(first, i))) loaded[i] = Source::Cached::fetch(p, at.group, at.key(first, i), at.chunk);
      }
    }
    template <class Parameters>
    DEVICE Chunk get(const Parameters& p, const Place& at, int key, int i, const float (*fresh)[TEAM * WIDTH]) const {
      if (at.is_cached(key)) return Source::Cached::evaluate(p, at.group, key, at.chunk, loaded[i]);
      return Config::MOST_FRESH > 0 && key < at.end ? read(fresh[key - at.cached], at.chunk) : Chunk{};
    }
  };

  // The online softmax. `row_max` is the same across the warp, so its teams' sums can simply be added at the end.
  struct Row {
    float row_max = -infinity(), row_sum = 0;
    Chunk sums = {};

    DEVICE void weigh(float (&scores)[ITEMS]) {
      float greatest = row_max;
      EACH_LANE(ITEMS) greatest = fmaxf(greatest, scores[lane]);
      UNROLL_ALL for (int step = TEAM; step < 32; step *= 2) greatest = fmaxf(greatest, shuffle_xor(greatest, step));
      const float rescale = weight(row_max, greatest);
      row_max = greatest, row_sum *= rescale;
      EACH_LANE(WIDTH) sums[lane] *= rescale;
      EACH_LANE(ITEMS) row_sum += scores[lane] = weight(scores[lane], row_max);
    }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int rank = remainder_of(tile, SPLIT_K), share = ceil_divide(Config::keys(p), SPLIT_K);
    const int first_batch = quotient(tile, SPLIT_K) * Config::HEADS;
    const Place at{quotient(first_batch, Config::SHARING), first_batch, rank * share,
                   min((rank + 1) * share, Config::keys(p)), Config::cached(p),
                   int(threadIdx.x / TEAM), int(threadIdx.x % TEAM)};
    if constexpr (SPLIT_K > 1) {
      if (threadIdx.x == 0 && rank == 0) {
        ptx::mbar_init(&shared.received, 1);
        ptx::mbar_init_fence();
        ptx::mbar_arrive_expect(&shared.received, sizeof shared.of_blocks);
      }
      ptx::cluster_arrive_relaxed();
    }
    UNROLL(1) for (int i = 0; i < Config::PREFETCHED && at.is_cached(at.key(at.begin, i)); ++i)
      Config::prefetch(p, at.group, at.key(at.begin, i), at.chunk);
    if constexpr (SPLIT_K > 1) ptx::cluster_wait();

    hooks.wait_inputs();
    Row rows[ROWS];
    attend(p, at, shared, rows);
    UNROLL_ALL for (int row = 0; row < ROWS; ++row) write_warp_sums(rows[row], row, at, shared);
    sync_threads<THREADS>();
    if constexpr (SPLIT_K > 1) {
      UNROLL(1) for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) {
        const Merged merged = merge(shared.of_warps, quad);
        ptx::store_async_peer(&shared.of_blocks.sums[rank][quad], bit_cast<float4>(merged.sums), &shared.received, 0);
        ptx::store_async_peer(&shared.of_blocks.max_and_sum[rank][quad], float2{merged.row_max, merged.row_sum},
                              &shared.received, 0);
      }
      if (rank > 0) return;
      ptx::mbar_wait(&shared.received, 0);
      finish(p, at, shared.of_blocks);
    } else {
      finish(p, at, shared.of_warps);
    }
    hooks.signal_done();
  }

 private:
  // A row that has had only masked keys so far must get weights of 0, and not NaN.
  static DEVICE float weight(float score, float row_max) {
    return Math::exp(score - (row_max == -infinity() ? 0.f : row_max));
  }
  static DEVICE Chunk read(const float* row, int chunk) { return bit_cast<Chunk>(load<WIDTH, 4>(row + chunk * WIDTH)); }

  // Rows past the last query repeat it, and are not stored.
  template <class Parameters> static DEVICE int query_of(const Parameters& p, int row) {
    return min(row % Config::QUERIES, Epilogue::rows(p) - 1);
  }

  template <class Source, class Parameters>
  static DEVICE void stage(const Parameters& p, int batch, int outer, int chunk, float* row) {
    const auto loaded = Source::fetch(p, batch, outer, chunk);
    store<WIDTH, 4>(row + chunk * WIDTH, Source::evaluate(p, batch, outer, chunk, loaded));
  }

  // Different warps take the three formulas, so that their loads are in flight together.
  template <class Parameters> static DEVICE void stage_formulas(const Parameters& p, const Place& at, Shared& shared) {
    UNROLL(1) for (int row = at.team; row < ROWS; row += TEAMS)
      stage<Queries>(p, at.batch(row), query_of(p, row), at.chunk, shared.queries[row]);
    if constexpr (Config::MOST_FRESH > 0) {
      UNROLL(1) for (int i = (at.team + TEAMS / 2) % TEAMS; at.cached + i < at.end; i += TEAMS)
        stage<typename Keys::Fresh>(p, at.group, i, at.chunk, shared.keys[i]);
      UNROLL(1) for (int i = (at.team + TEAMS / 4) % TEAMS; at.cached + i < at.end; i += TEAMS)
        stage<typename Values::Fresh>(p, at.group, i, at.chunk, shared.values[i]);
    }
    sync_threads<THREADS>();
  }

  template <class Parameters>
  static DEVICE void attend(const Parameters& p, const Place& at, Shared& shared, Row (&rows)[ROWS]) {
    Pending<Keys> keys;
    Pending<Values> values;
    keys.fetch(p, at, at.begin), values.fetch(p, at, at.begin);
    stage_formulas(p, at, shared);
    UNROLL(1) for (int first = at.begin; first < at.end; first += ITEMS * TEAMS) {
      float scores[ROWS][ITEMS];
      Chunk chunks[ITEMS];
      UNROLL_ALL for (int i = 0; i < ITEMS; ++i) chunks[i] = keys.get(p, at, at.key(first, i), i, shared.keys);
      UNROLL_ALL for (int row = 0; row < ROWS; ++row) {
        const Chunk query = read(shared.queries[row], at.chunk);
        UNROLL_ALL for (int i = 0; i < ITEMS; ++i)
          scores[row][i] = score(p, at, row, at.key(first, i), query, chunks[i]);
      }
      keys.fetch(p, at, first + ITEMS * TEAMS);
      UNROLL_ALL for (int row = 0; row < ROWS; ++row) rows[row].weigh(scores[row]);
      UNROLL_ALL for (int i = 0; i < ITEMS; ++i) {
        const Chunk value = values.get(p, at, at.key(first, i), i, shared.values);
        UNROLL_ALL for (int row = 0; row < ROWS; ++row)
          EACH_LANE(WIDTH) rows[row].sums[lane] += scores[row][i] * value[lane];
      }
      values.fetch(p, at, first + ITEMS * TEAMS);
    }
  }

  template <class Parameters>
  static DEVICE float score(const Parameters& p, const Place& at, int row, int key, const Chunk& query,
                            const Chunk& keys) {
    float dot = 0;
    EACH_LANE(WIDTH) dot += query[lane] * keys[lane];
    UNROLL_ALL for (int step = 1; step < TEAM; step *= 2) dot += shuffle_xor(dot, step);
    const float result = Config::score(p, at.batch(row), query_of(p, row), min(key, at.end - 1), dot);
    return key < at.end ? result : -infinity();
  }

  static DEVICE void write_warp_sums(Row& sums, int row, const Place& at, Shared& shared) {
    UNROLL_ALL for (int step = TEAM; step < 32; step *= 2) {
      sums.row_sum += shuffle_xor(sums.row_sum, step);
      EACH_LANE(WIDTH) sums.sums[lane] += shuffle_xor(sums.sums[lane], step);
    }
    if (threadIdx.x % 32 >= Config::COLUMNS / WIDTH) return;
    const auto quads = bit_cast<Vector<float4, WIDTH / 4>>(sums.sums);
    UNROLL_ALL for (int i = 0; i < WIDTH / 4; ++i) {
      const int quad = row * ROW_QUADS + at.chunk * (WIDTH / 4) + i;
      shared.of_warps.sums[threadIdx.x / 32][quad] = quads[i];
      shared.of_warps.max_and_sum[threadIdx.x / 32][quad] = float2{sums.row_max, sums.row_sum};
    }
  }

  struct Merged {
    float row_max = -infinity(), row_sum = 0;
    Vector<float, 4> sums = {};
  };

  template <int PARTS> static DEVICE Merged merge(const PartialSums<PARTS, QUADS>& parts, int quad) {
    Merged merged;
    UNROLL_ALL for (int part = 0; part < PARTS; ++part)
      merged.row_max = fmaxf(merged.row_max, parts.max_and_sum[part][quad].x);
    UNROLL_ALL for (int part = 0; part < PARTS; ++part) {
      const float2 statistics = parts.max_and_sum[part][quad];
      const auto sums = bit_cast<Vector<float, 4>>(float4(parts.sums[part][quad]));
      const float scale = weight(statistics.x, merged.row_max);
      merged.row_sum += scale * statistics.y;
      EACH_LANE(4) merged.sums[lane] += scale * sums[lane];
    }
    return merged;
  }

  template <class Parameters, class Parts>
  static DEVICE void finish(const Parameters& p, const Place& at, const Parts& parts) {
    UNROLL(1) for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) {
      const int row = quotient(quad, ROW_QUADS), chunk = remainder_of(quad, ROW_QUADS), query = row % Config::QUERIES;
      if (query >= Epilogue::rows(p)) continue;
      const auto constants = Epilogue::load_constants(p, at.batch(row), chunk);
      const auto inputs = Epilogue::load_inputs(p, at.batch(row), query, chunk);
      Merged merged = merge(parts, quad);
      // The row's sum is 0 if every score is -inf, and NaN if one is NaN or +inf.
      const bool is_zero = Config::keys(p) == 0 || (Config::ZERO_NAN_WEIGHTS && !(merged.row_sum > 0));
      EACH_LANE(4) merged.sums[lane] = is_zero ? 0.f : Math::divide_by_moderate(merged.sums[lane], merged.row_sum);
      Epilogue::store(p, at.batch(row), query, chunk, merged.sums, constants, inputs);
    }
  }
};

}  // namespace mlcc::attention
