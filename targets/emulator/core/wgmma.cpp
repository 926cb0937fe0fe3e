// wgmma. Issuing one only takes a note. It runs, once for its warpgroup, when all four warps wait for it:
// the latest that hardware could read its operands, and the fewest switches between fibers.
#include "machine.h"
#include "operands.h"

namespace emulator {
namespace {

constexpr int ROWS = 64, WARPGROUP_THREADS = 128;
using Sums = decltype(Worker::wgmma_sums);

// The shared-memory operand that a descriptor describes.
class SharedOperand {
 public:
  SharedOperand(Thread& thread, uint64_t descriptor)
      : thread_(thread),
        start_(field(descriptor, 0) - SHARED_WINDOW_START),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        swizzle_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0) {
    if (descriptor & 0x3fffc000c000c000)
      fault(thread, cudaErrorNotSupported, "a wgmma descriptor has a base offset, or a field that overflowed");
  }

  // The `chunk`th 16 bytes along k of row m or n.
  const unsigned char* k_contiguous(int row, int chunk) const {
    const uint32_t group = row / 8 * stride_;
    return at(swizzle_ ? group + row % 8 * swizzle_ + chunk * 16 : group + row % 8 * 16 + chunk * leading_);
  }
  // The `chunk`th 16 bytes along n of row k.
  const unsigned char* n_contiguous(int k, int chunk) const {
    if (!swizzle_) return at(chunk * stride_ + k % 8 * 16 + k / 8 * leading_);
    return at(chunk * 16 / swizzle_ * leading_ + chunk * 16 % swizzle_ + k % 8 * swizzle_ + k / 8 * stride_);
  }

 private:
  static uint32_t field(uint64_t descriptor, int shift) { return (descriptor >> shift & 0x3fff) * 16; }

  const unsigned char* at(uint32_t relative) const {
    const uint32_t offset = swizzle(start_ + relative, swizzle_);
    if (uint64_t(offset) + 16 > thread_.block->shared_bytes)
      fault(thread_, cudaErrorIllegalAddress, "wgmma reads offset %d, out of bounds of %u bytes of shared memory",
            int(offset), thread_.block->shared_bytes);
    return thread_.block->shared + offset;
  }

  Thread& thread_;
  uint32_t start_, leading_, stride_, swizzle_;
};

template <ptx::Format F> void widen_a(Thread* threads, size_t index, float (*a)[ROWS]) {
  constexpr int CHUNK = CHUNK_ELEMENTS<F>;
  const Multiply& multiply = threads->multiplies.operations[index];
  const SharedOperand operand(*threads, multiply.a);
  for (int row = 0; row < ROWS; ++row)
    for (int chunk = 0; chunk < 2; ++chunk) {
      float values[CHUNK];
      const Thread* quad = threads + row / 16 * 32 + row % 8 * 4;
      auto held = [&](int q) { return quad[q].multiplies.operations[index].a_registers[2 * chunk + row / 8 % 2]; };
      if (multiply.a_in_registers) widen_fragment<F, LEFT>(held, values);
      else widen_chunk<F, LEFT>(operand.k_contiguous(row, chunk), values);
      for (int k = 0; k < CHUNK; ++k) a[chunk * CHUNK + k][row] = values[k];
    }
}

// column += A b, where b's elements lie `b_stride` apart.
template <ptx::Format F, int K>
inline void add_column(float* column, const float (*a)[ROWS], const float* b, int b_stride) {
  Floats8* totals = reinterpret_cast<Floats8*>(column);
  auto rows = [&](int k, int i) -> const Floats8& { return reinterpret_cast<const Floats8*>(a[k])[i]; };
  if constexpr (F == ptx::Format::Float8) {
    for (int i = 0; i < ROWS / 8; ++i)
      add_truncating<K>(totals[i], [&](int k) -> const Floats8& { return rows(k, i); }, b);
    return;
  }

  Floats8 sums[ROWS / 8];
  for (int i = 0; i < ROWS / 8; ++i) sums[i] = F == ptx::Format::Int8 ? Floats8{} : totals[i];
#pragma GCC unroll 1
  for (int k = 0; k < K; ++k)
    for (int i = 0; i < ROWS / 8; ++i) sums[i] += rows(k, i) * b[k * b_stride];
  for (int i = 0; i < ROWS / 8; ++i) {
    if constexpr (F == ptx::Format::Int8) add_integers(totals[i], sums[i]);
    else totals[i] = sums[i];
  }
}

template <ptx::Format F> void add_product(Thread* threads, size_t index, Sums& sums) {
  constexpr int CHUNK = CHUNK_ELEMENTS<F>, K = 2 * CHUNK;
  const Multiply& multiply = threads->multiplies.operations[index];
  const SharedOperand operand(*threads, multiply.b);
  alignas(64) float a[K][ROWS];
  widen_a<F>(threads, index, a);
  for (int first = 0; first < multiply.shape.columns; first += 8) {
    float b[8 * K];
    const bool transposed = multiply.shape.transposed_b;
    for (int i = 0; i < 16; ++i) {
      const auto* chunk = transposed ? operand.n_contiguous(i, first / 8) : operand.k_contiguous(first + i / 2, i % 2);
      widen_chunk<F, RIGHT>(chunk, b + i * CHUNK);
    }
    for (int n = 0; n < 8; ++n)
      add_column<F, K>(sums[first + n], a, transposed ? b + n : b + n * K, transposed ? 8 : 1);
  }
  const int multiply_adds = ROWS * multiply.shape.columns * K;
  threads->worker->multiply_adds += multiply_adds, threads->worker->wgmma_multiply_adds += multiply_adds;
}

// Calls `visit(register, its element of sums)` for every accumulator of the warpgroup.
template <class Visit> void for_each_accumulator(Thread* threads, size_t index, Sums& sums, Visit visit) {
  for (int thread = 0; thread < WARPGROUP_THREADS; ++thread) {
    const Multiply& multiply = threads[thread].multiplies.operations[index];
    const int row = thread / 32 * 16 + thread % 32 / 4, columns = multiply.shape.columns;
    float* d = multiply.d;
    for (int column = thread % 4 * 2; column < columns; column += 8, d += 4)
      for (int i = 0; i < 4; ++i) visit(d[i], sums[column + i % 2][row + i / 2 * 8]);
  }
}

void check_agreement(Thread* threads, size_t count, int pending) {
  for (Thread* thread = threads; thread < threads + WARPGROUP_THREADS; ++thread) {
    bool same = thread->multiplies.due(pending) == count;
    for (size_t i = 0; same && i < count; ++i) {
      const Multiply &own = thread->multiplies.operations[i], &first = threads->multiplies.operations[i];
      same = own.a == first.a && own.b == first.b && own.accumulate == first.accumulate &&
             own.shape.columns == first.shape.columns;
    }
    if (!same) fault(*thread, cudaErrorIllegalInstruction, "the warpgroup's threads issued different wgmmas");
  }
}

void run_multiplies(Thread* threads, int pending) {
  using ptx::Format;
  static constexpr void (*ADD_PRODUCT[])(Thread*, size_t, Sums&) = {
      add_product<Format::Float16>, add_product<Format::BFloat16>, add_product<Format::TFloat32>,
      add_product<Format::Int8>, add_product<Format::Float8>};
  const size_t count = threads->multiplies.due(pending);
  check_agreement(threads, count, pending);
  const std::vector<Multiply>& multiplies = threads->multiplies.operations;
  // A run of instructions on the same accumulators gathers and scatters them once.
  auto continues_run = [&](size_t i) {
    return i > 0 && i < count && multiplies[i].d == multiplies[i - 1].d &&
           multiplies[i].shape.columns == multiplies[i - 1].shape.columns;
  };
  Sums& sums = threads->worker->wgmma_sums;
  for (size_t i = 0; i < count; ++i) {
    if (!multiplies[i].accumulate) std::memset(sums, 0, multiplies[i].shape.columns * sizeof sums[0]);
    else if (!continues_run(i)) for_each_accumulator(threads, i, sums, [](float& d, float& sum) { sum = d; });
    ADD_PRODUCT[int(multiplies[i].shape.format)](threads, i, sums);
    if (!continues_run(i + 1)) for_each_accumulator(threads, i, sums, [](float& d, float& sum) { d = sum; });
  }
  for (int thread = 0; thread < WARPGROUP_THREADS; ++thread) threads[thread].multiplies.retire(count);
}

void wait_as_warp(Warp& warp, uint32_t lanes) {
  require_whole_warp(warp, lanes);
  Block& block = *warp.threads->block;
  int& waiting = block.warps_at_wgmma_wait[warp.index / 4];
  if (++waiting < 4) return;
  waiting = 0;
  Warp* warps = &block.warps[warp.index / 4 * 4];
  run_multiplies(warps->threads, warp.operands<int>(0));
  for (int i = 0; i < 4; ++i) wake(warps[i], ALL_LANES);
}

}  // namespace

void wgmma(WgmmaShape shape, float* d, const uint32_t* a_registers, uint64_t a, uint64_t b, bool accumulate) {
  Thread& thread = self();
  Multiply& multiply = thread.multiplies.issue();
  multiply.shape = shape, multiply.accumulate = accumulate, multiply.a_in_registers = a_registers;
  multiply.d = d, multiply.a = a, multiply.b = b;
  if (a_registers) std::memcpy(multiply.a_registers, a_registers, sizeof multiply.a_registers);
  thread.has_issued = true;
}

void wgmma_commit() { ++self().multiplies.groups; }

void wgmma_wait(int pending) {
  Thread& thread = self();
  if (thread.multiplies.due(pending)) join(thread, ALL_LANES, "wgmma_wait", wait_as_warp, &pending);
}

}  // namespace emulator
