// What the tuner needs of the CPU: the runtime's own threads, and a clock. device.py is its only caller.
#include "runtime/failure.h"
#include "runtime/pool.h"

using namespace mlcc;

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

constexpr int64_t WAKING_NS = 150'000;

struct Call {
  KernelFunction* kernel;
  void* const* buffers;
  const int64_t* sizes;
};

Pool& pool() {
  static Pool pool(default_threads());
  return pool;
}

}  // namespace

EXPORTED const char* measure_error() { return last_message(); }

EXPORTED mlcc_status measure_threads(int* threads) {
  return guarded([&] { *threads = pool().threads(); });
}

EXPORTED mlcc_status measure_open(size_t shared_bytes, size_t thread_bytes, PooledTeam** team) {
  return guarded([&] { *team = new PooledTeam(pool(), shared_bytes, thread_bytes); });
}

EXPORTED void measure_close(PooledTeam* team) { delete team; }

// The microseconds of the calls. First the threads read `flush`, which empties their caches.
EXPORTED double measure_time(PooledTeam* own, const Call* calls, size_t count, const volatile char* flush,
                             size_t bytes) {
  const Pool::Run run(pool());
  Team& team = *own;
  team.divide(pool().threads(), 1e6, [](int64_t, int64_t, char*) {  // As within a run, they are awake.
    for (const int64_t start = nanoseconds(); nanoseconds() - start < WAKING_NS;) pause_spinning();
  });
  team.divide(bytes / 64, 16, [&](int64_t line, int64_t last, char*) {
    for (; line < last; ++line) flush[64 * line];
  });

  const int64_t start = nanoseconds();
  for (const Call* call = calls; call < calls + count; ++call) call->kernel(team, call->buffers, call->sizes);
  return (nanoseconds() - start) / 1e3;
}
