// How an operand of the mma.sync kernel travels from global memory, through a ring of stages, into fragments.
//
// A stage holds OUTER rows (of the left operand) or columns (of the right one) by 128 bytes of depth, which is four
// slices of one mma each. It is filled in chunks of 16 bytes. Every kind of ring has these members:
//
//   start(p, step)   fills the first STAGES - 1 steps; it may run before the wait if the operand is CONSTANT
//   land(p)          ends the start
//   advance(p, step) is called when the team has left step - 1, whose stage is then free
//   read(fragment, step, slice, outer)
#pragma once
#include <mlcc/gemm/tiled.cuh>

namespace mlcc {

enum class Route { Copied, CopiedTransposed, Gathered, Resident };

// One half of an element's address: either the half that depends on its row or that which depends on its depth.
// A convolution's coordinates are added up like the offsets, and say whether the element lies in the padding.
template <int AXES, class Offset = int> struct Place {
  Offset offset;
  int coordinates[AXES];
};
template <class Offset> struct Place<0, Offset> {
  Offset offset;
};

// An operand's own kind of place, whose offset is as wide as its size needs.
template <class Function> struct ResultOf;
template <class Result, class... Arguments> struct ResultOf<Result(Arguments...)> { using Type = Result; };
template <class Operand> using PlaceOf = typename ResultOf<decltype(Operand::depth_place)>::Type;

// What the two sides of the product differ in.
template <class Config, bool IS_LEFT> struct Side {
  static constexpr int OUTER = IS_LEFT ? Config::TILE_M : Config::TILE_N;
  static constexpr int THREADS = 32 * Config::WARPS_M * Config::WARPS_N, PASSES = 8 * OUTER / THREADS;
  static constexpr int CHUNK = 16 / ptx::ELEMENT_BYTES<Config::FORMAT>, STEP_DEPTH = 8 * CHUNK;
  using Walk = DepthWalk<STEP_DEPTH, Config::DEPTH_GROUPS>;
  static constexpr bool DIVIDES_EVENLY = 8 * OUTER % THREADS == 0;  // Every thread that moves chunks moves as many.

  // Where matrix i of ldmatrix's four lies in a fragment of 16 by one slice.
  static DEVICE constexpr int outer_half(int i) { return IS_LEFT ? i % 2 : i / 2; }
  static DEVICE constexpr int depth_half(int i) { return IS_LEFT ? i / 2 : i % 2; }

  // mma leaves a thread two of every eight columns. With the right operand's columns staged in this order, its pairs
  // from WIDTH / 2 successive fragments are adjacent in the result. The order only moves bits, so it distributes
  // over a sum of numbers that share none.
  static DEVICE constexpr int staged_at(unsigned line) {
    constexpr unsigned WIDTH = IS_LEFT ? 2 : Config::WIDTH, GROUP = 4 * WIDTH;
    return line / GROUP * GROUP + line % 8 / 2 * WIDTH + line % GROUP / 8 * 2 + line % 2;
  }

  // Lines of 128 bytes, their chunks swizzled so that eight lines' worth of one chunk covers all banks.
  static DEVICE int swizzled(unsigned line, unsigned chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

  static DEVICE void read_swizzled(uint32_t (&fragment)[4], const unsigned char* stage, int slice, int outer) {
    const int lane = threadIdx.x % 32;
    const int within = swizzled(8 * outer_half(lane / 8) + lane % 8, 2 * slice + depth_half(lane / 8));
    ptx::ldmatrix_x4(fragment, stage + outer * 128 + within);
  }

  static DEVICE void round_to_format(uint32_t (&fragment)[4]) {
    if constexpr (Config::FORMAT == ptx::Format::TFloat32) {
      EACH(i, 4) fragment[i] = __float_as_uint(ptx::round_to_tf32(__uint_as_float(fragment[i])));
    }
  }

  // How much of a chunk is there, if `remaining` elements are. cp.async fills the rest with zeros.
  static DEVICE int chunk_bytes(int remaining, bool whole_chunks) {
    return whole_chunks ? (remaining > 0 ? 16 : 0) : max(0, min(remaining, int(CHUNK))) * (16 / CHUNK);
  }
};

template <class Config, class Operand, bool IS_LEFT, Route = Operand::ROUTE> struct Ring;

// Memory is adjacent along the depth: cp.async, eight threads to a line.
template <class Config, class Operand, bool IS_LEFT> struct Ring<Config, Operand, IS_LEFT, Route::Copied> {
  using S = Side<Config, IS_LEFT>;
  static_assert(S::DIVIDES_EVENLY);
  static constexpr int STAGE_BYTES = S::OUTER * 128, BYTES = Operand::BUFFERS * STAGE_BYTES, LINES = S::THREADS / 8;
  unsigned char* stages;
  typename S::Walk walk;
  unsigned thread;
  PlaceOf<Operand> lines[S::PASSES];

  template <class Parameters>
  DEVICE Ring(const Parameters& p, unsigned char* stages, typename S::Walk walk, int thread, int batch, int first)
      : stages(stages), walk(walk), thread(thread) {
    EACH(i, S::PASSES) {
      const int outer = first + S::staged_at(this->thread / 8) + S::staged_at(i * LINES);
      // A line beyond the end repeats the last one. Its results are never stored.
      lines[i] = Operand::outer_place(p, batch, Operand::RAGGED_OUTER ? min(outer, Operand::outers(p) - 1) : outer);
      if constexpr (Operand::AXES > 0) {  // The divisions behind these belong before the wait.
        lines[i].offset = pinned(lines[i].offset);
        EACH(axis, Operand::AXES) lines[i].coordinates[axis] = pinned(lines[i].coordinates[axis]);
      }
    }
  }

  template <class Parameters> DEVICE void start(const Parameters& p, int step) {
    if (step >= walk.steps) return;
    const int depth = walk.depth(step) + thread % 8 * S::CHUNK;
    const auto place = Operand::depth_place(p, depth);
    const int bytes = Operand::RAGGED_DEPTH ? S::chunk_bytes(Operand::depths(p) - depth, Operand::WHOLE_CHUNKS) : 16;
    unsigned char* stage = stages + remainder_of(step, Config::STAGES) * STAGE_BYTES;
    EACH(i, S::PASSES) {
      unsigned char* to = stage + i * LINES / 8 * 1024 + S::swizzled(thread / 8 + i * LINES % 8, thread % 8);
      const auto* from = Operand::data(p) + (place.offset + lines[i].offset);
      ptx::cp_async_16(to, from, Operand::inside(p, lines[i], place) ? bytes : 0);
    }
  }
  template <class Parameters> DEVICE void land(const Parameters&) {}
  template <class Parameters> DEVICE void advance(const Parameters& p, int step) {
    start(p, step + Config::STAGES - 1);
  }

  DEVICE void read(uint32_t (&fragment)[4], int step, int slice, int outer) const {
    S::read_swizzled(fragment, stages + remainder_of(step, Config::STAGES) * STAGE_BYTES, slice, outer);
    if constexpr (!Operand::ROUNDED) S::round_to_format(fragment);
  }
};

// Memory is adjacent along the outer axis. A stage is [depth][outer], its lines padded to fall on different banks.
template <class Config, class Operand, bool IS_LEFT> struct Ring<Config, Operand, IS_LEFT, Route::CopiedTransposed> {
  using S = Side<Config, IS_LEFT>;
  static_assert(S::DIVIDES_EVENLY);
  static constexpr int ELEMENT_BYTES = 16 / S::CHUNK, PITCH = (S::OUTER + 8) * ELEMENT_BYTES;
  static constexpr int STAGE_BYTES = S::STEP_DEPTH * PITCH, BYTES = Operand::BUFFERS * STAGE_BYTES;
  static constexpr int CHUNKS = S::OUTER / S::CHUNK, LINES = S::THREADS / CHUNKS;
  static_assert(S::THREADS % CHUNKS == 0, "a thread keeps to one chunk of the lines");
  static_assert(IS_LEFT || Config::WIDTH == 2, "columns that arrive together cannot be reordered");
  unsigned char* stages;
  typename S::Walk walk;
  unsigned thread;
  decltype(PlaceOf<Operand>::offset) offset;
  int bytes;

  template <class Parameters>
  DEVICE Ring(const Parameters& p, unsigned char* stages, typename S::Walk walk, int thread, int batch, int first)
      : stages(stages), walk(walk), thread(thread) {
    const int outer = first + this->thread % CHUNKS * S::CHUNK;
    offset = Operand::outer_place(p, batch, outer).offset;
    bytes = Operand::RAGGED_OUTER ? S::chunk_bytes(Operand::outers(p) - outer, Operand::WHOLE_CHUNKS) : 16;
  }

  template <class Parameters> DEVICE void start(const Parameters& p, int step) {
    if (step >= walk.steps) return;
    unsigned char* stage = stages + remainder_of(step, Config::STAGES) * STAGE_BYTES;
    unsigned char* to = stage + thread / CHUNKS * PITCH + thread % CHUNKS * 16;
    EACH(i, S::PASSES) {
      const int depth = walk.depth(step) + thread / CHUNKS + i * LINES;
      const bool wanted = !Operand::RAGGED_DEPTH || depth < Operand::depths(p);
      const auto* from = Operand::data(p) + (offset + Operand::depth_place(p, depth).offset);
      ptx::cp_async_16(to + i * LINES * PITCH, from, wanted ? bytes : 0);
    }
  }
  template <class Parameters> DEVICE void land(const Parameters&) {}
  template <class Parameters> DEVICE void advance(const Parameters& p, int step) {
    start(p, step + Config::STAGES - 1);
  }

  DEVICE void read(uint32_t (&fragment)[4], int step, int slice, int outer) const {
    const int lane = threadIdx.x % 32;
    auto at = [&](int matrix, int line, int along) {
      return stages + remainder_of(step, Config::STAGES) * STAGE_BYTES +
             ((2 * slice + S::depth_half(matrix)) * S::CHUNK + line) * PITCH +
             (outer + 8 * S::outer_half(matrix) + along) * ELEMENT_BYTES;
    };
    if constexpr (ELEMENT_BYTES == 2) {
      ptx::ldmatrix_x4_trans(fragment, at(lane / 8, lane % 8, 0));
    } else {  // ldmatrix transposes only 16-bit elements.
      EACH(i, 4) fragment[i] = *reinterpret_cast<const uint32_t*>(at(i, lane % 4, lane / 4));
      S::round_to_format(fragment);
    }
  }
};

// The whole left operand is in shared memory already, its rows padded to fall on different banks.
template <class Config, class Operand> struct Ring<Config, Operand, true, Route::Resident> {
  using S = Side<Config, true>;
  static constexpr int BYTES = 0, PITCH = Operand::PITCH * ptx::ELEMENT_BYTES<Config::FORMAT>;
  const unsigned char* own;

  template <class Parameters> DEVICE Ring(const Parameters& p, unsigned char*, typename S::Walk, int thread, int, int) {
    own = reinterpret_cast<const unsigned char*>(Operand::data(p)) + thread % 16 * PITCH + thread % 32 / 16 * 16;
  }
  template <class Parameters> DEVICE void start(const Parameters&, int) {}
  template <class Parameters> DEVICE void land(const Parameters&) {}
  template <class Parameters> DEVICE void advance(const Parameters&, int) {}

  DEVICE void read(uint32_t (&fragment)[4], int step, int slice, int outer) const {
    ptx::ldmatrix_x4(fragment, own + outer * PITCH + step * 128 + slice * 32);
    S::round_to_format(fragment);
  }
};

// Any expression. What it reads waits in registers for one step, and is then evaluated into one of two stages.
template <class Config, class Operand, bool IS_LEFT> struct Ring<Config, Operand, IS_LEFT, Route::Gathered> {
  using S = Side<Config, IS_LEFT>;
  static_assert(S::DIVIDES_EVENLY);
  using Loaded = typename Operand::Loaded[S::PASSES];
  static constexpr int STAGE_BYTES = S::OUTER * 128, BYTES = Operand::BUFFERS * STAGE_BYTES;
  unsigned char* stages;
  typename S::Walk walk;
  unsigned thread;
  int batch, first;
  Loaded initial, pending;  // The first two steps are in flight together, while the sums need no registers yet.

  template <class Parameters>
  DEVICE Ring(const Parameters&, unsigned char* stages, typename S::Walk walk, int thread, int batch, int first)
      : stages(stages), walk(walk), thread(thread), batch(batch), first(first) {}

  template <class Parameters> DEVICE void start(const Parameters& p, int step) {
    if (step > 0) return;
    fetch(p, initial, 0);
    fetch(p, pending, 1);
  }
  template <class Parameters> DEVICE void land(const Parameters& p) { evaluate(p, initial, 0); }
  template <class Parameters> DEVICE void advance(const Parameters& p, int step) {
    evaluate(p, pending, step + 1);
    fetch(p, pending, step + 2);
  }

  DEVICE void read(uint32_t (&fragment)[4], int step, int slice, int outer) const {
    S::read_swizzled(fragment, stages + (step & 1) * STAGE_BYTES, slice, outer);
  }

 private:
  // Neighbouring threads go along whichever axis memory does.
  DEVICE unsigned line(int i) const {
    return Operand::DEPTH_ADJACENT ? thread / 8 + i * (S::THREADS / 8) : (thread + i * S::THREADS) % S::OUTER;
  }
  DEVICE unsigned chunk(int i) const {
    return Operand::DEPTH_ADJACENT ? thread % 8 : (thread + i * S::THREADS) / S::OUTER;
  }
  DEVICE int outer_of(int i) const { return first + S::staged_at(line(i)); }
  DEVICE int chunk_of(int i, int step) const { return quotient(walk.depth(step), S::CHUNK) + chunk(i); }

  template <class Parameters> DEVICE void fetch(const Parameters& p, Loaded& loaded, int step) const {
    if (step >= walk.steps) return;
    EACH(i, S::PASSES) loaded[i] = Operand::fetch(p, batch, outer_of(i), chunk_of(i, step));
  }

  template <class Parameters> DEVICE void evaluate(const Parameters& p, const Loaded& loaded, int step) const {
    if (step >= walk.steps) return;
    EACH(i, S::PASSES) {
      const auto values = Operand::evaluate(p, batch, outer_of(i), chunk_of(i, step), loaded[i]);
      Vector<uint32_t, 4> words;
      EACH_LANE(4) words[lane] = operand_word<Config::FORMAT>(values, lane);
      unsigned char* to = stages + (step & 1) * STAGE_BYTES + S::swizzled(line(i), chunk(i));
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(words);
    }
  }
};

}  // namespace mlcc
