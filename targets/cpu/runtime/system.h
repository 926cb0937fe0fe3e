// What the runtime asks of Linux and of the processor.
#pragma once
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace mlcc {

constexpr int MOST_THREADS = 1024;

// $MLCC_THREADS, or else the least of the physical cores in the affinity mask and the container's quota.
int default_threads();

// Zeros, whose pages take no memory until they are touched.
class Pages {
 public:
  Pages(size_t bytes, const char* purpose);
  Pages(const Pages&) = delete;
  ~Pages();
  char* get() const { return start_; }

 private:
  size_t mapped_bytes_;
  char *mapped_, *start_;
};

// While this lives, the thread rounds to the nearest, traps nothing, and takes denormal numbers for 0.
class FlushingMode {
 public:
  FlushingMode();
  FlushingMode(const FlushingMode&) = delete;
  ~FlushingMode();

 private:
  uint64_t previous_;
};

int64_t nanoseconds();
void pause_spinning();
void sleep_while(const std::atomic<uint32_t>& word, uint32_t value);
void wake_all(std::atomic<uint32_t>& word);

}  // namespace mlcc
