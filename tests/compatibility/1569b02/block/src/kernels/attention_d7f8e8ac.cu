#include <mlcc/attention/wgmma.cuh>

namespace attention_d7f8e8ac_parts {

using namespace mlcc;
using math = FastMath;

struct Parameters {
  ptx::TensorMap maps[3];
  const Half* b0;  // read
  const Half* b1;  // read
  float* b2;  // write
  const char* prefetch;
  int size0;
  int prefetch_bytes, overlaps_previous;
};

struct Config {
  static constexpr ptx::Format FORMAT = ptx::Format::Float16;
  static constexpr int QUERIES = 64;
  static constexpr int KEYS = 48;
  static constexpr int TEAMS = 1;
  static constexpr int STAGES = 1;
  static constexpr int MOST_STEPS = 1;
  static constexpr int HEAD = 16;
  static constexpr int DEPTH = 16;
  static constexpr int CHUNKS = 2;
  static constexpr int COLUMNS = 64;
  static constexpr int SHARED_BYTES = 20992;
  static constexpr bool WHOLE_BLOCKS = false;
  static constexpr bool SKIPS = false;
  static constexpr bool REVISITS = false;
  static constexpr bool ZERO_NAN_WEIGHTS = false;
  static DEVICE int batches(const Parameters& p) { return p.size0; }
  static DEVICE int queries(const Parameters& p) { return 36; }
  static DEVICE int keys(const Parameters& p) { return 36; }
  static DEVICE int query_matrix(const Parameters& p, int batch) { return batch; }
  static DEVICE int key_matrix(const Parameters& p, int batch) { return batch; }
  static DEVICE int value_matrix(const Parameters& p, int batch) { return batch; }
};

struct Score {
  static constexpr bool HAS_LOWEST = false;
  static constexpr bool HAS_HIGHEST = false;
  static constexpr bool HAS_KEY_TERMS = false;
  static constexpr bool HAS_PAIR_TERMS = false;
  static constexpr bool READS_MEMORY = false;
  static constexpr float SCALE = 1.0f;
  static constexpr float CEILING = 0.0f;
  static DEVICE int lowest(const Parameters& p, int batch) { return 0; }
  static DEVICE int highest(const Parameters& p, int batch) { return 0; }
  struct QueryTerms {};
  static DEVICE QueryTerms query_terms(const Parameters& p, int batch, int query) {
    return {};
  }
  struct KeyLoads {};
  static DEVICE KeyLoads key_loads(const Parameters& p, int batch, int key) {
    return {};
  }
  struct KeyTerms {};
  static DEVICE KeyTerms key_terms(const Parameters& p, int batch, int key, const KeyLoads& loads) {
    return {};
  }
  struct PairTerms {};
  static DEVICE PairTerms pair_terms(const Parameters& p, int batch, int query, int chunk) {
    return {};
  }
  struct Terms {
    const QueryTerms& query;
    const KeyTerms& key;
    const PairTerms& pair;
  };
  static DEVICE float inside(const Parameters& p, int batch, int query, int key, int lane, float dot, Terms terms) {
    return dot;
  }
  static DEVICE float outside(const Parameters& p, int batch, int query, int key, int lane, float dot, Terms terms) {
    return float(-infinity());
  }
};

struct Epilogue {
  static constexpr int WIDTH = 8;
  static DEVICE int batches(const Parameters& p) { return p.size0; }
  static DEVICE int rows(const Parameters& p) { return 36; }
  static DEVICE int chunks(const Parameters& p) { return 2; }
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
    mlcc::store<8, 4>(p.b2 + (batch * 576 + row * 16 + chunk * 8), sums);
  }
};

using Kernel = attention::Attention<Config, Score, Epilogue, attention::WgmmaEngine<Config, Score>>;

}  // namespace attention_d7f8e8ac_parts

extern "C" __global__ __launch_bounds__(128, 4)
void attention_d7f8e8ac(const __grid_constant__ attention_d7f8e8ac_parts::Parameters p) {
  mlcc::launch_tile<attention_d7f8e8ac_parts::Kernel>(p);
}
