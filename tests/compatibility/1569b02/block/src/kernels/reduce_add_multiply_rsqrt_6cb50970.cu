#include <mlcc/row_nest.cuh>

namespace reduce_add_multiply_rsqrt_6cb50970_parts {

using namespace mlcc;
using math = HalfMath;

struct Parameters {
  const Half* b0;  // read
  const float* b1;  // weight
  Half* b2;  // write
  const char* prefetch;
  int size0;
  int prefetch_bytes, overlaps_previous;
};

struct Body {
  static constexpr int THREADS = 32;
  static constexpr int MEMBERS = 2;
  static constexpr int ACROSS = 1;
  static constexpr int CLUSTER = 1;
  static constexpr int PHASES = 2;
  static DEVICE int tasks(const Parameters& p) { return p.size0 * 36; }
  template <class Hooks>
  static DEVICE void run(const Parameters& p, int task, const Team<Body>& team, Hooks& hooks) {
    const int row2 = pinned(task);
    const int member = team.member;
    const auto v0 = load<8, 4>(p.b1 + (member * 8));
    auto* const at1 = pinned(p.b0 + (row2 * 16 + member * 8));
    auto* const at2 = pinned(p.b2 + (row2 * 16 + member * 8));
    hooks.wait_inputs();
    const auto v3 = load<8, 8>(at1);
    Vector<float, 8> v4;
    EACH_LANE(8) v4[lane] = 0.0f;
    EACH_LANE(8) v4[lane] = (v4[lane] + v3[lane]);
    const auto part0 = team.offer<Add>(0, 0, fold<Add>(v4));
    team.meet(0, 0);
    const auto total0 = team.total<Add>(0, part0, 0.0f);
    Vector<float, 8> v5;
    EACH_LANE(8) v5[lane] = 0.0f;
    Vector<float, 8> v6;
    EACH_LANE(8) v6[lane] = (v3[lane] - (total0[0] * 0.0625f));
    EACH_LANE(8) v5[lane] = (v5[lane] + (v6[lane] * v6[lane]));
    const auto part1 = team.offer<Add>(1, 0, fold<Add>(v5));
    team.meet(1, 0);
    const auto total1 = team.total<Add>(0, part1, 0.0f);
    if (team.has_task) {
      Vector<float, 8> v7;
      EACH_LANE(8) v7[lane] = ((v6[lane] * math::rsqrt(((total1[0] * 0.0625f) + 1e-05f))) * v0[lane]);
      mlcc::store<8, 8>(at2, v7);
    }
  }
};

using Kernel = RowNest<Body>;

}  // namespace reduce_add_multiply_rsqrt_6cb50970_parts

extern "C" __global__ __launch_bounds__(32, 1)
void reduce_add_multiply_rsqrt_6cb50970(const __grid_constant__ reduce_add_multiply_rsqrt_6cb50970_parts::Parameters p) {
  mlcc::launch_tile<reduce_add_multiply_rsqrt_6cb50970_parts::Kernel>(p);
}
