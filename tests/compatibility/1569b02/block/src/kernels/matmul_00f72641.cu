#include <mlcc/mma_product.cuh>

namespace matmul_00f72641_parts {

using namespace mlcc;
using math = HalfMath;

struct Parameters {
  const Half* b0;  // read
  const Half* b1;  // weight
  Half* b2;  // write
  const char* prefetch;
  int size0;
  int prefetch_bytes, overlaps_previous;
};

struct Config {
  static constexpr ptx::Format FORMAT = ptx::Format::Float16;
  static constexpr int TILE_ROWS = 16;
  static constexpr int TILE_COLUMNS = 16;
  static constexpr int WARPS_DOWN = 1;
  static constexpr int WARPS_ACROSS = 1;
  static constexpr int STAGES = 2;
  static constexpr int SPLIT = 1;
  static constexpr int SLICES = 1;
  static constexpr int WIDTH = 4;
  static constexpr int SHARED_BYTES = 4096;
  static constexpr bool EARLY_CONSTANTS = true;
  static constexpr bool EARLY_INPUTS = true;
  static constexpr int ROWS_AT_ONCE = 2;
  static constexpr bool BATCHED = false;
  static constexpr bool ROWS_FIRST = false;
  static constexpr bool RAGGED_ROWS = true;
  static constexpr bool RAGGED_COLUMNS = false;
  static DEVICE int rows(const Parameters& p) { return p.size0 * 36; }
  static DEVICE int columns(const Parameters& p) { return 16; }
  static DEVICE int depth(const Parameters& p) { return 16; }
};

struct Left {
  static constexpr Route ROUTE = Route::Copied;
  static constexpr int BUFFERS = 1;
  static constexpr bool CONSTANT = false;
  static constexpr int AXES = 0;
  static constexpr bool ROUNDED = true;
  static constexpr bool RAGGED_OUTER = true;
  static constexpr bool RAGGED_DEPTH = true;
  static constexpr bool WHOLE_CHUNKS = true;
  static DEVICE auto data(const Parameters& p) { return p.b0; }
  static DEVICE int outers(const Parameters& p) { return p.size0 * 36; }
  static DEVICE int depths(const Parameters& p) { return 16; }
  static DEVICE Place<AXES> outer_place(const Parameters& p, int batch, int outer) {
    return {outer * 16};
  }
  static DEVICE Place<AXES> depth_place(const Parameters& p, int depth) {
    return {depth};
  }
  static DEVICE bool inside(const Parameters& p, const Place<AXES>& a, const Place<AXES>& b) {
    return true;
  }
};

struct Right {
  static constexpr Route ROUTE = Route::Copied;
  static constexpr int BUFFERS = 1;
  static constexpr bool CONSTANT = true;
  static constexpr int AXES = 0;
  static constexpr bool ROUNDED = true;
  static constexpr bool RAGGED_OUTER = false;
  static constexpr bool RAGGED_DEPTH = false;
  static constexpr bool WHOLE_CHUNKS = true;
  static DEVICE auto data(const Parameters& p) { return p.b1; }
  static DEVICE int outers(const Parameters& p) { return 16; }
  static DEVICE int depths(const Parameters& p) { return 64; }
  static DEVICE Place<AXES> outer_place(const Parameters& p, int batch, int outer) {
    return {outer * 64};
  }
  static DEVICE Place<AXES> depth_place(const Parameters& p, int depth) {
    return {depth};
  }
  static DEVICE bool inside(const Parameters& p, const Place<AXES>& a, const Place<AXES>& b) {
    return true;
  }
};

struct Epilogue {
  static constexpr int WIDTH = 4;
  static DEVICE int batches(const Parameters& p) { return 1; }
  static DEVICE int rows(const Parameters& p) { return p.size0 * 36; }
  static DEVICE int chunks(const Parameters& p) { return 4; }
  struct Constants {};
  static DEVICE Constants load_constants(const Parameters& p, int batch, int chunk) {
    return {};
  }
  struct Inputs {};
  static DEVICE Inputs load_inputs(const Parameters& p, int batch, int row, int chunk) {
    return {};
  }
  static DEVICE void store(const Parameters& p, int batch, int row, int chunk, const Vector<float, WIDTH>& sums,
                           const Constants& constants, const Inputs& inputs) {
    mlcc::store<4, 4>(p.b2 + (row * 16 + chunk * 4), sums);
  }
};

using Kernel = MmaProduct<Config, Left, Right, Epilogue>;

}  // namespace matmul_00f72641_parts

extern "C" __global__ __launch_bounds__(32, 4)
void matmul_00f72641(const __grid_constant__ matmul_00f72641_parts::Parameters p) {
  mlcc::launch_tile<matmul_00f72641_parts::Kernel>(p);
}
