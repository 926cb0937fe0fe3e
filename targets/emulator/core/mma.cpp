// ldmatrix, stmatrix and mma.sync, each run once for its warp.
#include "machine.h"
#include "operands.h"

namespace emulator {
namespace {

struct MatrixOperands {
  uint32_t* registers;
  const void* row;
  int count;
};

unsigned char* checked_row(Warp& warp, int lane) {
  Thread& thread = warp.threads[lane];
  const void* row = warp.operands<MatrixOperands>(lane).row;
  return thread.block->shared + shared_offset(thread, row, 16, 16, thread.waiting_for);
}

template <bool TRANSPOSED> void run_ldmatrix(Warp& warp, uint32_t lanes) {
  require_whole_warp(warp, lanes);
  for (int matrix = 0; matrix < warp.operands<MatrixOperands>(0).count; ++matrix) {
    uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(rows[row], checked_row(warp, 8 * matrix + row), 16);
    for (int lane = 0; lane < 32; ++lane) {
      auto element = [&](int i) -> uint32_t { return TRANSPOSED ? rows[i][lane / 4] : rows[lane / 4][i]; };
      warp.operands<MatrixOperands>(lane).registers[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
  wake(warp, lanes);
}

void run_stmatrix(Warp& warp, uint32_t lanes) {
  require_whole_warp(warp, lanes);
  for (int row = 0; row < 32; ++row) {
    unsigned char* destination = checked_row(warp, row);
    for (int q = 0; q < 4; ++q)
      std::memcpy(destination + 4 * q, &warp.operands<MatrixOperands>(row % 8 * 4 + q).registers[row / 8], 4);
  }
  wake(warp, lanes);
}

struct MmaOperands {
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

template <ptx::Format F> void run_mma(Warp& warp, uint32_t lanes) {
  require_whole_warp(warp, lanes);
  constexpr int CHUNK = CHUNK_ELEMENTS<F>, K = 2 * CHUNK;
  float a[16][K], b_columns[8][K];
  for (int g = 0; g < 8; ++g) {
    const MmaOperands* quad[4];
    for (int q = 0; q < 4; ++q) quad[q] = &warp.operands<MmaOperands>(4 * g + q);
    for (int i = 0; i < 4; ++i)
      widen_fragment<F, LEFT>([&](int q) { return quad[q]->a[i]; }, &a[g + i % 2 * 8][i / 2 * CHUNK]);
    for (int i = 0; i < 2; ++i)
      widen_fragment<F, RIGHT>([&](int q) { return quad[q]->b[i]; }, &b_columns[g][i * CHUNK]);
  }
  Floats8 b[K], sums[16];
  for (int k = 0; k < K; ++k)
    for (int n = 0; n < 8; ++n) b[k][n] = b_columns[n][k];
  auto pair = [&](int lane, int half) { return reinterpret_cast<char*>(&sums[lane / 4 + half * 8]) + lane % 4 * 8; };
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half)
      std::memcpy(pair(lane, half), warp.operands<MmaOperands>(lane).d + 2 * half, 8);

  if constexpr (F == ptx::Format::Float8) {  // As sm_89 does, which keeps the fewest bits: 16 products at a time.
    for (int m = 0; m < 16; ++m)
      for (int first = 0; first < K; first += 16)
        add_truncating<16>(sums[m], [&](int k) -> const Floats8& { return b[first + k]; }, a[m] + first);
  } else {
    Floats8 product[16] = {};
    for (int k = 0; k < K; ++k)
      for (int m = 0; m < 16; ++m) product[m] += a[m][k] * b[k];
    for (int m = 0; m < 16; ++m) {
      if constexpr (F == ptx::Format::Int8) add_integers(sums[m], product[m]);
      else sums[m] += product[m];
    }
  }

  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half)
      std::memcpy(warp.operands<MmaOperands>(lane).d + 2 * half, pair(lane, half), 8);
  warp.threads->worker->multiply_adds += 16 * 8 * K;
  wake(warp, lanes);
}

}  // namespace

void load_matrices(uint32_t* registers, int count, const void* row, bool transposed) {
  MatrixOperands operands{registers, row, count};
  join(self(), ALL_LANES, "ldmatrix", transposed ? run_ldmatrix<true> : run_ldmatrix<false>, &operands);
}

void store_matrices(void* row, const uint32_t* registers) {
  MatrixOperands operands{const_cast<uint32_t*>(registers), row, 4};
  join(self(), ALL_LANES, "stmatrix", run_stmatrix, &operands);
}

void mma(ptx::Format format, void* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  using ptx::Format;
  static constexpr Collective BY_FORMAT[] = {run_mma<Format::Float16>, run_mma<Format::BFloat16>,
                                             run_mma<Format::TFloat32>, run_mma<Format::Int8>, run_mma<Format::Float8>};
  MmaOperands operands{static_cast<float*>(d), a, {b0, b1}};
  join(self(), ALL_LANES, "mma", BY_FORMAT[int(format)], &operands);
}

}  // namespace emulator
