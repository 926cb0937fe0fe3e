#include "system.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>

#include "failure.h"

namespace mlcc {
namespace {

constexpr size_t HUGE_PAGE_BYTES = 2 << 20;

using File = Owner<FILE*, std::fclose>;

// The numbers that a file starts with, with 0 for each that it lacks.
std::pair<long, long> numbers_in(const std::string& path) {
  std::pair<long, long> numbers;
  const File file(std::fopen(path.c_str(), "re"));
  return file && std::fscanf(file.get(), "%ld %ld", &numbers.first, &numbers.second) > 0 ? numbers : std::pair(0L, 0L);
}

// Two threads on one core would share its multipliers.
int physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return sysconf(_SC_NPROCESSORS_ONLN);
  std::set<long> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string siblings = "/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list";
    cores.insert(access(siblings.c_str(), R_OK) ? cpu : numbers_in(siblings).first);
  }
  return cores.size();
}

// Rounded down, since a thread that is throttled holds up the others.
long cores_in(long quota, long period) { return quota > 0 && period > 0 ? std::max(quota / period, 1L) : INT_MAX; }

// Any group from the process's own up to the root may have a quota, in the files of either version.
int quota_cores() {
  long cores = INT_MAX;
  const File groups(std::fopen("/proc/self/cgroup", "re"));
  for (char line[4096]; groups && std::fgets(line, sizeof line, groups.get());) {
    const char* slash = std::strchr(line, '/');
    if (!slash || (std::strncmp(line, "0::", 3) && !std::strstr(line, "cpu,") && !std::strstr(line, "cpu:"))) continue;
    for (std::string group(slash, std::strcspn(slash, "\n"));; group.resize(group.rfind('/'))) {
      const auto [quota, period] = numbers_in("/sys/fs/cgroup" + group + "/cpu.max");
      const std::string older = "/sys/fs/cgroup/cpu" + group + "/cpu.cfs_";
      cores = std::min({cores, cores_in(quota, period),
                        cores_in(numbers_in(older + "quota_us").first, numbers_in(older + "period_us").first)});
      if (group.empty()) break;
    }
  }
  return cores;
}

int usable_cores() { return std::max(std::min(physical_cores(), quota_cores()), 1); }

}  // namespace

int default_threads() {
  const char* text = std::getenv("MLCC_THREADS");
  if (!text || !*text) return usable_cores();
  char* end;
  const long threads = std::strtol(text, &end, 10);
  if (*end || threads < 0 || threads > MOST_THREADS)
    fail(MLCC_INVALID_ARGUMENT, "MLCC_THREADS is '%.40s', but must be 1 to %d, or 0 for every core", text,
         MOST_THREADS);
  return threads ? threads : usable_cores();
}

// Huge pages spare most misses of the TLB, which cost several times as much in a virtual machine.
Pages::Pages(size_t bytes, const char* purpose) : mapped_bytes_(bytes + HUGE_PAGE_BYTES) {
  void* mapped = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail(MLCC_OUT_OF_MEMORY, "out of memory: %zu bytes are needed for %s", bytes, purpose);
  mapped_ = static_cast<char*>(mapped);
  start_ = mapped_ + -reinterpret_cast<uintptr_t>(mapped) % HUGE_PAGE_BYTES;
  madvise(start_, bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

Pages::~Pages() { munmap(mapped_, mapped_bytes_); }

#ifdef __x86_64__
constexpr unsigned MASKED_AND_FLUSHING = 0x1f80 | 0x8040;
FlushingMode::FlushingMode() : previous_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(MASKED_AND_FLUSHING); }
FlushingMode::~FlushingMode() { __builtin_ia32_ldmxcsr(previous_); }
void pause_spinning() { __builtin_ia32_pause(); }
#else
constexpr unsigned FLUSHING = 1 << 24;
FlushingMode::FlushingMode() : previous_(__builtin_aarch64_get_fpcr()) { __builtin_aarch64_set_fpcr(FLUSHING); }
FlushingMode::~FlushingMode() { __builtin_aarch64_set_fpcr(previous_); }
void pause_spinning() { asm volatile("isb"); }
#endif

int64_t nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void sleep_while(const std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr);
}

void wake_all(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX); }

}  // namespace mlcc
