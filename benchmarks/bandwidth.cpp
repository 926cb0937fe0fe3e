// Prints the GB/s at which THREADS threads read a buffer of MEGABYTES, the best of several passes.
//
//     bandwidth THREADS MEGABYTES
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

typedef long Line __attribute__((vector_size(64)));
volatile long sink;

// Several streams side by side keep more lines in flight than one does.
void read_lines(const Line* lines, size_t count, int streams) {
  Line seen = {};
  for (size_t at = 0, length = count / streams; at < length; ++at) {
    for (int stream = 0; stream < streams; ++stream) seen ^= lines[stream * length + at];
  }
  for (int lane = 0; lane < 8; ++lane) sink = sink ^ seen[lane];
}

int main(int, char** arguments) {
  const size_t threads = std::atoi(arguments[1]), bytes = std::atol(arguments[2]) << 20;
  const size_t share = bytes / sizeof(Line) / threads;
  Line* lines = static_cast<Line*>(std::aligned_alloc(2 << 20, bytes + (-bytes & ((2 << 20) - 1))));
  madvise(lines, bytes, MADV_HUGEPAGE);
  std::memset(lines, 1, bytes);

  double best = 0;
  for (int pass = 0; pass < 40; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> readers;
      for (size_t index = 0; index < threads; ++index)
        readers.emplace_back(read_lines, lines + index * share, share, 1 << pass % 4);
    }
    best = std::max(best, bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::printf("%.1f\n", best / 1e9);
}
