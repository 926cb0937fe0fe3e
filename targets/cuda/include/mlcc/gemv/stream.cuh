// A product of up to 16 rows, at the speed at which memory delivers the weights.
//
// A block takes an even share of the columns, in strips of 8. Its warps divide the depth, and each streams its part of
// the weights through a ring of its own in shared memory, so nothing but the final sums needs a barrier. The rings
// fill before the wait for the previous kernel. They leave room for the next kernel's, which keep memory busy while
// this one ends.
//
// The weights are packed as [strip][fragment][lane]: lane 4g + q has the q-th 16 bytes of the fragment's 64 bytes of
// depth, in column g. That is not mma's order of depth, but the left operand is read in the same one. Quantised
// weights lie as in codes.cuh, and their parameters go through the ring with them. Those that a tiled GEMM reads too
// have each two fragments side by side, in lines of 128 bytes.
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/gemm/codes.cuh>

namespace mlcc::stream {

constexpr int STRIP = 8;

// Weights in the product's own format.
struct Dense {
  static constexpr int PARAMETER_WORDS = 0, EXPANSION = 1;
  static constexpr int STRIP_FRAGMENTS = 0;  // If not 0, a strip has just so many, and no padding for any schedule.
  static constexpr bool IN_LINES = false;
  template <class Parameters> DEVICE Dense(const Parameters&, int) {}

  // Adds a lane's word of a fragment to the sums. `left(row, word)` reads from the fragment's part of a row.
  template <class Sums, class Left>
  DEVICE void add(Sums& sums, int fragment, uint4 word, const uint4*, Left left) const {
    sums.add(fragment, word, [&](int row) { return left(row, 0); });
  }
};

template <int FRAGMENTS> struct SharedDense : Dense {
  using Dense::Dense;
  static constexpr int STRIP_FRAGMENTS = FRAGMENTS;
  static constexpr bool IN_LINES = true;
};

template <class C, ptx::Format FORMAT> struct Quantised {
  using Codes = C;
  static constexpr int STRIP_FRAGMENTS = C::FRAGMENTS;
  static constexpr bool IN_LINES = false;
  using Unpack = Unpacker<C, FORMAT>;
  static constexpr int PARAMETER_WORDS = Unpack::PARAMETER_BYTES / 16, EXPANSION = Unpack::LANE_OCTETS * Unpack::PARTS;
  Unpack unpack;
  template <class Parameters> DEVICE Quantised(const Parameters& p, int matrix) : unpack(C::codebook(p, matrix)) {}

  template <class Sums, class Left>
  DEVICE void add(Sums& sums, int, uint4 word, const uint4* parameters, Left left) const {
    const auto octets = bit_cast<Vector<typename Unpack::Octet, Unpack::LANE_OCTETS>>(word);
    const int column = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    EACH(i, Unpack::LANE_OCTETS) {
      const auto own = Unpack::parameters(parameters, column, 4 * i + quarter);
      EACH(part, Unpack::PARTS) {
        const int at = (4 * i + quarter) * Unpack::PARTS + part - quarter;
        sums.add(i + part, bit_cast<uint4>(unpack(octets[i], own, part)), [&](int row) { return left(row, at); });
      }
    }
  }
};

// One warp's weights, a step at a time. With BULK, a step is one copy; otherwise each lane copies what it will read.
template <class Config> struct Ring {
  static constexpr int STAGES = Config::STAGES, WORDS = 32 * Config::FRAGMENTS;
  static constexpr int PARAMETER_WORDS = Config::Weights::PARAMETER_WORDS * Config::FRAGMENTS;
  struct Shared {
    alignas(128) uint4 stages[Config::WARPS][STAGES][WORDS + PARAMETER_WORDS];
    uint64_t full[Config::WARPS][STAGES];
  };
  Shared& shared;
  int warp, first_strip, steps;
  int step = 0, slot = 0, lap = 0;

  template <class Parameters> DEVICE void start(const Parameters& p) {
    if constexpr (Config::BULK) {
      if (threadIdx.x % 32 < STAGES) ptx::mbar_init(&shared.full[warp][threadIdx.x % 32], 1);
      ptx::mbar_init_fence();
      __syncwarp();
    }
    UNROLL(1) for (int ahead = 0; ahead < STAGES; ++ahead) fill(p, ahead, ahead);
    if constexpr (Config::PREFETCHED > 0) {
      const int ahead = STAGES + threadIdx.x % 32;
      if (ahead < min(steps, STAGES + Config::PREFETCHED)) ptx::bulk_prefetch_l2(source(p, ahead), 16 * WORDS);
    }
  }

  // This lane's word of the step's first fragment, once the step has arrived.
  DEVICE const uint4* acquire() const {
    if constexpr (Config::BULK) ptx::mbar_wait(&shared.full[warp][slot], lap);
    else ptx::cp_async_wait<STAGES - 1>();
    // Lanes then read what others have copied.
    if constexpr (!Config::BULK && (PARAMETER_WORDS > 0 || Config::Weights::IN_LINES)) __syncwarp();
    const int lane = threadIdx.x % 32;
    return &shared.stages[warp][slot][Config::Weights::IN_LINES ? lane / 4 * 8 + lane % 4 : lane];
  }

  // In lines, odd columns read their two fragments the other way round, or they would share the even ones' banks.
  static DEVICE uint4 word(const uint4* first, int fragment) {
    if constexpr (!Config::Weights::IN_LINES) return first[32 * fragment];
    const int is_odd = threadIdx.x / 4 % 2;
    const uint4* line = first + fragment / 2 * 64;
    const uint4 earlier = line[4 * is_odd], later = line[4 - 4 * is_odd];
    return fragment % 2 == is_odd ? earlier : later;
  }

  DEVICE const uint4* parameters(int fragment) const {
    return shared.stages[warp][slot] + WORDS + fragment * Config::Weights::PARAMETER_WORDS;
  }

  template <class Parameters> DEVICE void release(const Parameters& p) {
    __syncwarp();
    fill(p, STAGES + step++, slot);
    if (++slot == STAGES) slot = 0, lap ^= 1;
  }

 private:
  // The steps go by strip, then by matrix, then along the depth.
  template <class Parameters> DEVICE const uint4* source(const Parameters& p, int at) const {
    const int turn = quotient(at, Config::STEPS), strip = first_strip + quotient(turn, Config::MATRICES);
    const size_t piece = (strip * Config::STEPS + remainder_of(at, Config::STEPS)) * Config::WARPS + warp;
    const auto* weights = static_cast<const uint4*>(Config::weights(p, remainder_of(turn, Config::MATRICES)));
    if constexpr (Config::Weights::STRIP_FRAGMENTS > 0) return weights + unpadded_fragment(at) * 32;
    else return weights + piece * WORDS;
  }

  // Past a strip's end come the next one's weights, which meet zeros.
  DEVICE size_t unpadded_fragment(int at) const {
    constexpr int FRAGMENTS = Config::Weights::STRIP_FRAGMENTS;
    const int strip = first_strip + quotient(at, Config::STEPS * Config::MATRICES);
    const int first = (remainder_of(at, Config::STEPS) * Config::WARPS + warp) * Config::FRAGMENTS;
    return size_t(strip) * FRAGMENTS + min(first, FRAGMENTS - 1 - Config::Weights::IN_LINES);
  }

  template <class Parameters> DEVICE const uint4* parameter_source(const Parameters& p, int at) const {
    const int matrix = remainder_of(quotient(at, Config::STEPS), Config::MATRICES);
    const auto* all = static_cast<const uint4*>(Config::Weights::Codes::parameters(p, matrix));
    return all + unpadded_fragment(at) * Config::Weights::PARAMETER_WORDS;
  }

  template <class Parameters> DEVICE void fill(const Parameters& p, int at, int into) const {
    uint4* stage = shared.stages[warp][into];
    if constexpr (Config::BULK) {
      if (at < steps && ptx::elect_one()) {
        ptx::mbar_arrive_expect(&shared.full[warp][into], 16 * (WORDS + PARAMETER_WORDS));
        ptx::bulk_load_streaming(stage, source(p, at), 16 * WORDS, &shared.full[warp][into]);
        if constexpr (PARAMETER_WORDS > 0)
          ptx::bulk_load_streaming(stage + WORDS, parameter_source(p, at), 16 * PARAMETER_WORDS,
                                   &shared.full[warp][into]);
      }
    } else {
      if (at < steps) {
        const int word = threadIdx.x % 32;
        EACH_LANE(Config::FRAGMENTS) ptx::cp_async_16(stage + 32 * lane + word, source(p, at) + 32 * lane + word, 16);
        if constexpr (PARAMETER_WORDS > 0) {
          for (int i = word; i < PARAMETER_WORDS; i += 32)
            ptx::cp_async_16(stage + WORDS + i, parameter_source(p, at) + i, 16);
        }
      }
      ptx::cp_async_commit();
    }
  }
};

// A warp's sums for one strip. The weights are mma's narrow operand, which lets blocks share out columns in eights.
template <int ROWS, ptx::Format FORMAT> struct TensorCoreSums {
  using Sum = ptx::Sum<FORMAT>;
  Sum chains[2][2][4] = {};  // Independent, so that a full ring is not drained at the pace of mma's latency.

  // `left(row)` is the word of that row which goes with `weights`.
  template <class Left> DEVICE void add(int fragment, uint4 weights, Left left) {
    const int row = threadIdx.x % 32 / 4;
    const uint4 top = left(min(row, ROWS - 1)), bottom = ROWS > 8 ? left(min(row + 8, ROWS - 1)) : uint4{};
    multiply_add<FORMAT>(chains[fragment % 2][0], {top.x, bottom.x, top.y, bottom.y}, weights.x, weights.y);
    multiply_add<FORMAT>(chains[fragment % 2][1], {top.z, bottom.z, top.w, bottom.w}, weights.z, weights.w);
  }

  // `place(row)` points to the strip's columns in that row.
  template <class Place> DEVICE void write(Place place) const {
    UNROLL_ALL for (int i = 0; i < (ROWS > 8 ? 4 : 2); i += 2) {
      const int row = threadIdx.x % 32 / 4 + 4 * i;
      Sum pair[2];
      EACH_LANE(2) pair[lane] = (chains[0][0][i + lane] + chains[0][1][i + lane]) +
                                (chains[1][0][i + lane] + chains[1][1][i + lane]);
      if (row < ROWS) store<2, 2>(place(row) + threadIdx.x % 4 * 2, pair);
    }
  }
};

// The same in strict float32.
template <int ROWS> struct FloatSums {
  using Sum = float;
  float sums[ROWS] = {};

  template <class Left> DEVICE void add(int, uint4 weights, Left left) {
    UNROLL_ALL for (int row = 0; row < ROWS; ++row) {
      const auto a = bit_cast<Vector<float, 4>>(left(row)), b = bit_cast<Vector<float, 4>>(weights);
      EACH_LANE(4) sums[row] += a[lane] * b[lane];
    }
  }

  template <class Place> DEVICE void write(Place place) const {
    UNROLL_ALL for (int row = 0; row < ROWS; ++row) {
      const float half = sums[row] + shuffle_xor(sums[row], 1), whole = half + shuffle_xor(half, 2);
      if (threadIdx.x % 4 == 0) place(row)[threadIdx.x % 32 / 4] = whole;
    }
  }
};

// The threads that evaluate one row of the left operand into shared memory.
template <class Config> struct Team {
  static constexpr int SIZE = Config::TEAM, WARPS = SIZE / 32;
  using Totals = uint64_t[Config::REDUCTIONS + 1][Config::WARPS];
  uint4* row;  // Null if the block has more teams than rows.
  Totals& totals;

  DEVICE int thread() const { return threadIdx.x % SIZE; }

  // Every thread of the block makes the call, each time with a new `number`.
  template <class Combine, class T> DEVICE T combine(int number, T value) const {
    UNROLL_ALL for (int distance = (SIZE < 32 ? SIZE : 32) / 2; distance > 0; distance /= 2)
      value = Combine::of(value, shuffle_xor(value, distance));
    if constexpr (WARPS > 1) {
      if (threadIdx.x % 32 == 0) totals[number][threadIdx.x / 32] = to_bits(value);
      sync_threads<32 * Config::WARPS>();
      const uint64_t* parts = &totals[number][threadIdx.x / SIZE * WARPS];
      value = from_bits<T>(Bits<T>(parts[0]));
      UNROLL_ALL for (int i = 1; i < WARPS; ++i) value = Combine::of(value, from_bits<T>(Bits<T>(parts[i])));
    }
    return value;
  }

  template <class Lanes> DEVICE void put(int word, const Lanes& values) const {
    Packed<typename Config::Element, 16 / sizeof(typename Config::Element)> packed;
    if constexpr (Config::ROUNDS_TO_TF32) {
      EACH_LANE(4) packed.items[lane] = ptx::round_to_tf32(values[lane]);
    } else {
      pack(packed, values);
    }
    if (row) row[word] = bit_cast<uint4>(packed);
  }
};

template <class Config, class Left, class Epilogue> struct Gemv {
  static constexpr bool RELEASES_ON_ENTRY = Config::RELEASES_ON_ENTRY;
  static constexpr int WARPS = Config::WARPS, ROWS = Config::ROWS, MATRICES = Config::MATRICES;
  static constexpr int ROUND = Config::ROUND;  // Strips between barriers.
  static constexpr int FRAGMENT_WORDS = 4 * Config::Weights::EXPANSION, STEP_WORDS = FRAGMENT_WORDS * Config::FRAGMENTS;
  static constexpr int PITCH = Config::STEPS * WARPS * STEP_WORDS + 4;  // Two adjacent rows share no bank.
  static_assert(Epilogue::WIDTH == 2 && ROWS * ROUND * STRIP / 2 <= 32 * WARPS);

  using Sum = typename Config::Sums::Sum;
  using Sums = Sum[WARPS][MATRICES][ROWS][ROUND * STRIP];
  struct Shared {
    typename Ring<Config>::Shared ring;
    uint4 left[ROWS][PITCH];
    Sums sums[Config::STRIPS > ROUND ? 2 : 1];  // One round's are added up while the next round's are written.
    typename Team<Config>::Totals totals;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  // The two columns of one row that a thread finishes in a round, with what the epilogue reads for them.
  struct Result {
    int row, pair, chunk;
    bool exists;
    typename Epilogue::Constants constants = {};
    typename Epilogue::Inputs inputs = {};

    template <class Parameters> DEVICE void locate(const Parameters& p, int first_strip, int strips) {
      row = threadIdx.x / (ROUND * STRIP / 2), pair = threadIdx.x % (ROUND * STRIP / 2);
      chunk = first_strip * (STRIP / 2) + pair;
      exists = row < Epilogue::rows(p) && pair < strips * (STRIP / 2) && chunk < Epilogue::chunks(p);
      if (exists) constants = Epilogue::load_constants(p, 0, chunk);
    }
    template <class Parameters> DEVICE void load_inputs(const Parameters& p) {
      if (exists) inputs = Epilogue::load_inputs(p, 0, row, chunk);
    }
    template <class Parameters> DEVICE void finish(const Parameters& p, const Sums& sums) const {
      if (!exists) return;
      Vector<Sum, 2> totals[MATRICES] = {};
      UNROLL_ALL for (int i = 0; i < WARPS * MATRICES; ++i) {
        const auto part = load<2, 2>(&sums[i / MATRICES][i % MATRICES][row][2 * pair]);
        EACH_LANE(2) totals[i % MATRICES][lane] += part[lane];
      }
      if constexpr (MATRICES == 1) Epilogue::store(p, 0, row, chunk, totals[0], constants, inputs);
      else Epilogue::store(p, 0, row, chunk, totals[0], totals[1], constants, inputs);
    }
  };

  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* memory, Hooks& hooks) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = warp_index(), first = tile * Config::STRIPS;
    const int strips = min(int(Config::STRIPS), Config::ALL_STRIPS - first);
    Ring<Config> ring{shared.ring, warp, first, strips * MATRICES * Config::STEPS};
    ring.start(p);
    const int row = threadIdx.x / Config::TEAM;
    const Team<Config> team{row < ROWS ? shared.left[row] : nullptr, shared.totals};
    Left::prefetch(p, min(row, Epilogue::rows(p) - 1), team.thread());
    Result result;
    result.locate(p, first, strips);

    hooks.wait_inputs();
    result.load_inputs(p);
    Left::evaluate(p, min(row, Epilogue::rows(p) - 1), team.thread(), team);
    sync_threads<32 * Config::WARPS>();

    UNROLL(1) for (int done = 0, round = 0; done < strips; round ^= 1) {
      Sums& sums = shared.sums[round];
      UNROLL(1) for (int turn = 0; turn < min(int(ROUND), strips - done) * MATRICES; ++turn) {
        const int matrix = remainder_of(turn, MATRICES), column = quotient(turn, MATRICES) * STRIP;
        multiply_strip(p, ring, shared, matrix).write([&](int row) { return &sums[warp][matrix][row][column]; });
      }
      sync_threads<32 * Config::WARPS>();
      result.finish(p, sums);
      done += ROUND;
      if constexpr (Config::STRIPS > ROUND) result.locate(p, first + done, strips - done), result.load_inputs(p);
    }
    hooks.signal_done();
  }

  static DEVICE void retire_barriers(unsigned char* memory, int lane) {
    if (!Config::BULK || lane >= Config::STAGES) return;
    for (auto& full : reinterpret_cast<Shared*>(memory)->ring.full) ptx::mbar_invalidate(&full[lane]);
  }

 private:
  template <class Parameters>
  static DEVICE auto multiply_strip(const Parameters& p, Ring<Config>& ring, const Shared& shared, int matrix) {
    typename Config::Sums sums;
    const typename Config::Weights form(p, matrix);
    UNROLL(1) for (int step = 0; step < Config::STEPS; ++step) {
      const int word = (step * WARPS + ring.warp) * STEP_WORDS + threadIdx.x % 4;
      const uint4* weights = ring.acquire();
      UNROLL_ALL for (int i = 0; i < Config::FRAGMENTS; ++i) {
        auto left = [&](int row, int further) { return shared.left[row][word + FRAGMENT_WORDS * i + further]; };
        form.add(sums, i, ring.word(weights, i), ring.parameters(i), left);
      }
      ring.release(p);
    }
    return sums;
  }
};

}  // namespace mlcc::stream
