#include <mlcc/stem_product.cuh>

namespace conv3x3_maximum_950bfb7f_parts {

using namespace mlcc;
using math = HalfMath;

struct Parameters {
  const float* b0;  // read
  const Half* b1;  // weight
  Half* b2;  // write
  const char* prefetch;
  int size0;
  int prefetch_bytes, overlaps_previous;
};

struct Config {
  static constexpr ptx::Format FORMAT = ptx::Format::Float16;
  static constexpr int WARPS = 4;
  static constexpr int WARP_PIXELS = 16;
  static constexpr int FILTERS = 16;
  static constexpr int FILTER_TILES = 1;
  static constexpr int CHANNELS = 3;
  static constexpr int ITEMS = 9;
  static constexpr int POINTS = 100;
  static constexpr int TILE_STRIDE = 528;
  static constexpr bool LOOPS = false;
  static constexpr bool RAGGED_ROWS = true;
  static constexpr bool RAGGED_COLUMNS = false;
  static constexpr int SHARED_BYTES = 3136;
  static constexpr bool EARLY_CONSTANTS = true;
  static constexpr bool EARLY_INPUTS = true;
  static constexpr int ROWS_AT_ONCE = 4;
  static DEVICE auto weights(const Parameters& p) { return p.b1; }
};

struct Patch {
  struct Loaded {
    Vector<float, 3> x0;
  };
  static DEVICE Loaded fetch(const Parameters& p, int tile, int point) {
    int j0 = quotient(point, 10);
    int j1 = remainder_of(point, 10);
    Vector<float, 3> v2;
    EACH_LANE(3) v2[lane] = load(p.b0 + (tile * 108 + lane * 36 + j0 * 6 + j1) - 7, j0 >= 1 && j1 >= 1 && 6 >= j0 && 6 >= j1);
    return {v2};
  }
  static DEVICE Vector<float, 3> evaluate(const Parameters& p, int tile, int point, const Loaded& loaded) {
    Vector<float, 3> values;
    EACH_LANE(3) values[lane] = loaded.x0[lane];
    return values;
  }
  static DEVICE int tiles(const Parameters& p) { return p.size0; }
  static DEVICE int item_cell(const Parameters& p, int item) { int j0 = quotient(item, 9); int j1 = quotient(item, 3); int j2 = remainder_of(j1, 3); int j3 = remainder_of(item, 3); return j0 * 100 + j2 * 10 + j3; }
  static DEVICE int pixel_cell(const Parameters& p, int warp, int fragment, int pixel) { return warp * 20 + fragment * 10 + pixel; }
  static DEVICE int row(const Parameters& p, int tile, int warp, int fragment, int pixel) {
    return 5 >= warp * 2 + fragment && 5 >= pixel ? tile * 36 + warp * 12 + fragment * 6 + pixel : p.size0 * 36;
  }
};

struct Epilogue {
  static constexpr int WIDTH = 2;
  static DEVICE int batches(const Parameters& p) { return 1; }
  static DEVICE int rows(const Parameters& p) { return p.size0 * 36; }
  static DEVICE int chunks(const Parameters& p) { return 8; }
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
    Vector<float, 2> v0;
    EACH_LANE(2) v0[lane] = math::maximum(sums[lane], 0.0f);
    mlcc::store<2, 2>(p.b2 + (row * 16 + chunk * 2), v0);
  }
};

using Kernel = StemProduct<Config, Patch, Epilogue>;

}  // namespace conv3x3_maximum_950bfb7f_parts

extern "C" __global__ __launch_bounds__(128, 4)
void conv3x3_maximum_950bfb7f(const __grid_constant__ conv3x3_maximum_950bfb7f_parts::Parameters p) {
  mlcc::launch_tile<conv3x3_maximum_950bfb7f_parts::Kernel>(p);
}
