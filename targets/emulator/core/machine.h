// The state of a running launch: its threads, warps, blocks and clusters, and the host threads that run them.
#pragma once
#include <cuda_runtime_api.h>
#include <emulator/instructions.h>

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "fiber.h"
#include "memory.h"
#include "tensor_map.h"

namespace emulator {

struct Block;
struct Cluster;
struct Warp;
struct Worker;

constexpr uint32_t ALL_LANES = ~0u;
constexpr uint32_t SHARED_WINDOW_START = 1024;  // As on hardware, whose first kilobyte is reserved.

template <class Visit> inline void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

struct Random {
  uint64_t state = 0;
  uint64_t below(uint64_t bound) {  // SplitMix64
    uint64_t x = state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return __uint128_t(x ^ x >> 31) * bound >> 64;
  }
};

// ---- Asynchronous operations that have been issued and not yet waited for -----------------------

// A thread's operations of one kind, oldest first, in the groups that it has committed.
template <class Operation> struct InFlight {
  std::vector<Operation> operations;
  uint32_t groups = 0;

  Operation& issue() {
    Operation& operation = operations.emplace_back();
    operation.group = groups;
    return operation;
  }
  // How many must complete for at most `pending` groups to remain.
  size_t due(int pending) const {
    size_t count = 0;
    while (count < operations.size() && groups - operations[count].group > uint32_t(pending)) ++count;
    return count;
  }
  void retire(size_t count) { operations.erase(operations.begin(), operations.begin() + count); }
};

struct AsyncCopy {
  uint32_t group;
  void* destination;
  const void* source;
  int size, source_bytes;
};

struct TensorStore {
  uint32_t group;
  Box box;
  uint32_t offset;                  // in shared memory
  std::vector<unsigned char> rows;  // empty until they have been read from there
};

struct Multiply {
  uint32_t group;
  WgmmaShape shape;
  bool accumulate, a_in_registers;
  float* d;
  uint64_t a, b;
  uint32_t a_registers[4];
};

// Data on its way to shared memory, which counts on an mbarrier when it lands.
struct Transfer {
  uint32_t offset, bytes;
  std::optional<Box> box;        // The data is this box,
  const void* source = nullptr;  // or else contiguous here,
  unsigned char value[16] = {};  // or else this.
};

// ---- Threads, warps, blocks, clusters -----------------------------------------------------------

// What a warp does once all of `lanes` have arrived at a collective instruction. It must see to their waking.
using Collective = void (*)(Warp& warp, uint32_t lanes);

struct Thread {
  Fiber* fiber = nullptr;  // none before it starts and after it ends
  Warp* warp;
  Block* block;
  Worker* worker;
  int lane;
  bool ordered;  // after a pdl_wait, its own or another's
  bool has_issued = false;
  unsigned index[3];

  const char* waiting_for;
  Collective collective;
  uint32_t collective_mask;
  void* operands;
  uint32_t cluster_arrivals;

  InFlight<Multiply> multiplies;
  InFlight<AsyncCopy> copies;
  InFlight<TensorStore> stores;
};

struct Warp {
  Thread* threads;
  int index;
  uint32_t live, ready, yielded;
  uint32_t arrived;  // at some collective instruction
  bool scheduled;    // running, or in the queue to

  template <class T> T& operands(int lane) const { return *static_cast<T*>(threads[lane].operands); }
};

struct BlockBarrier {
  uint32_t waiting_warps;
  int arrived_warps, expected_warps;  // An expectation of 0 means all that are live.
  int votes;
  bool ordered;
};

struct Mbarrier {
  uint32_t offset;
  int arrivals, missing_arrivals;
  int64_t missing_bytes;
  uint32_t parity;          // of the open phase
  bool open_phase_ordered;  // whether an ordered thread has taken part in it
  bool ordered;             // or in one that is complete
  std::vector<Thread*> waiters;
  std::vector<Transfer> transfers;
};

struct Block {
  struct alignas(1024) Kilobyte {
    unsigned char bytes[1024];
  };
  std::vector<Kilobyte> storage;
  unsigned char* shared;
  uint32_t shared_bytes;

  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Cluster* cluster;
  unsigned index[3];
  int rank, live_warps;
  BlockBarrier barriers[16];
  int warps_at_wgmma_wait[8];
  std::deque<Mbarrier> mbarriers;
  bool waited, triggered_unordered;
};

struct Cluster {
  std::vector<Block> blocks;
  int live_threads, arrived_threads;
  uint32_t generation;
  bool open_ordered, ordered;
  std::vector<Thread*> waiters;
};

// ---- Launches -----------------------------------------------------------------------------------

struct LaunchShape {
  dim3 grid, block, cluster;
  size_t shared_bytes = 0;
  bool programmatic = false, cooperative = false;
};

inline uint64_t volume(dim3 size) { return uint64_t(size.x) * size.y * size.z; }

struct Launch {
  const Kernel& kernel;
  const LaunchShape& shape;
  const void* parameters;
  Memory& memory;
  Random& random;

  std::atomic<uint64_t> multiply_adds{0}, wgmma_multiply_adds{0};
  uint64_t written_bytes = 0;                     // Of global memory. Strict mode counts them, on its one thread.
  std::atomic<bool> waited{false};                // Some thread called pdl_wait.
  std::atomic<bool> holds_back_dependents{false};  // Some block lets them start only after it has waited.
  std::atomic<cudaError_t> error{cudaSuccess};
  char fault[512] = "";
};

// A host thread's share of a launch. It runs one cluster at a time, or all of a cooperative launch's.
struct Worker {
  Launch* launch;
  std::vector<Cluster> clusters;
  Stacks stacks;
  std::vector<Fiber*> idle_fibers;
  void* host_context;

  Warp* running;
  std::deque<Warp*> queue;
  int first_lane, live_blocks;
  uint32_t fruitless_yields;
  uint64_t multiply_adds, wgmma_multiply_adds;
  alignas(64) float wgmma_sums[256][64];  // [n][m]
};

// ---- scheduler.cpp ------------------------------------------------------------------------------

inline __attribute__((always_inline)) Thread& self() { return *fiber_of(__builtin_frame_address(0))->thread; }

// Runs the worker's clusters to their end, or to a fault.
void run_clusters(Worker& worker);
void wake(Warp& warp, uint32_t lanes);
inline void wake(Thread& thread) { wake(*thread.warp, 1u << thread.lane); }
// Returns once the thread has been woken.
void suspend(Thread& thread, const char* waiting_for);
// Ends the launch with an error. Fibers are abandoned, so nothing on their stacks may own memory.
[[noreturn]] __attribute__((format(printf, 3, 4), cold)) void fault(Thread& thread, cudaError_t error,
                                                                    const char* format, ...);

// ---- warps.cpp, barriers.cpp, mbarriers.cpp -----------------------------------------------------

// Waits for the lanes of `mask` to arrive at the same instruction, which then runs once for all of them.
void join(Thread& thread, uint32_t mask, const char* instruction, Collective collective, void* operands);
void require_whole_warp(Warp& warp, uint32_t lanes);
bool any_ordered(const Warp& warp, uint32_t lanes);
void mark_ordered(Warp& warp, uint32_t lanes);
// Lets go of those that were waiting only for a thread that has now exited.
void leave_collectives(Warp& warp);
void leave_barriers(Thread& thread);

Block& block_of_rank(Thread& thread, int rank);
void start_transfer(Thread& thread, Block& target, const uint64_t* barrier, const Transfer& transfer);

// ---- copies.cpp, tma.cpp ------------------------------------------------------------------------

void complete_copies(Thread& thread, size_t count);
void load_box(const Box& box, unsigned char* shared, uint32_t offset);
void complete_stores(Thread& thread, size_t count, bool write);

// ---- checks.cpp ---------------------------------------------------------------------------------

enum class Access { Read, Write };
// The offset of an instruction's shared-memory operand, checked for bounds and alignment in both modes.
uint32_t shared_offset(Thread& thread, const void* pointer, size_t bytes, size_t alignment, const char* instruction);
// Strict mode's checks of bounds and of the dependent-launch rule.
void check_global(Thread& thread, const void* pointer, size_t bytes, Access access);
void check_any_space(Thread& thread, const void* pointer, size_t bytes, Access access);
void check_alignment(Thread& thread, const void* pointer, size_t alignment, const char* instruction);
// Whether the instrumented code that is running is a kernel. Strict mode runs one at a time.
inline bool strict_kernel_running = false;

}  // namespace emulator
