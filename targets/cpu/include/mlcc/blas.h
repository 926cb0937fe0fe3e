// Matrix products by OpenBLAS. Each item is one call on one thread, and then the epilogue while its sums are in L2.
//
// The generated Left and Right have TRANSPOSED, start(p, batch) and pitch(p), as matrices of [outer, depth].
// MLCC_BLAS_PREFIX is that of the library's symbols.
#pragma once
#include <mlcc/nest.h>

extern "C" {
void blas_sgemm(int order, int left_form, int right_form, int rows, int columns, int depth, float alpha,
                const float* left, int left_pitch, const float* right, int right_pitch, float beta, float* result,
                int result_pitch) __asm__(MLCC_BLAS_PREFIX "cblas_sgemm");
void blas_set_threads(int threads) __asm__(MLCC_BLAS_PREFIX "openblas_set_num_threads");
}

namespace mlcc {

template <class Config, class Left, class Right, class Epilogue> struct BlasGemm {
  static constexpr int ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112;
  static constexpr int ROWS = Config::BLOCK_M, COLUMNS = Config::BLOCK_N;

  template <class Parameters> static void run(const Parameters& p, Team& team) {
    blas_set_threads(1);  // Its own would compete with the team's.
    const int down = ceil_divide(Epilogue::rows(p), ROWS), across = ceil_divide(Config::columns(p), COLUMNS);
    const float cycles = float(ROWS) * COLUMNS * Config::depth(p) / (2 * LANES);
    team.divide(int64_t(Epilogue::batches(p)) * down * across, cycles, [&](int64_t item, int64_t last, char* scratch) {
      for (; item < last; ++item)
        block(p, item / down / across, item / across % down * ROWS, item % across * COLUMNS, (float*)scratch);
    });
  }

  template <class Parameters> static void block(const Parameters p, int batch, int top, int first, float* sums) {
    const int rows = min(ROWS, Epilogue::rows(p) - top), columns = min(COLUMNS, Config::columns(p) - first);
    blas_sgemm(ROW_MAJOR, Left::TRANSPOSED ? TRANSPOSED : PLAIN, Right::TRANSPOSED ? PLAIN : TRANSPOSED, rows, columns,
               Config::depth(p), 1, line<Left>(p, batch, top), Left::pitch(p), line<Right>(p, batch, first),
               Right::pitch(p), 0, sums, COLUMNS);
    for (int row = 0; row < rows; ++row)
      for (int column = 0; column < columns; column += LANES)
        Epilogue::store(p, batch, top + row, (first + column) / LANES, load_vector(sums + row * COLUMNS + column));
  }

  template <class Matrix, class Parameters> static const float* line(const Parameters& p, int batch, int64_t outer) {
    return Matrix::start(p, batch) + (Matrix::TRANSPOSED ? outer : outer * Matrix::pitch(p));
  }
};

}  // namespace mlcc
