// What kernels call in the core. These are declarations only, which keeps a kernel quick to compile.
// Every function acts for the emulated thread that calls it.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Not the copy in a model's folder, which may be from a release with fewer formats.
#include "../../../cuda/include/mlcc/ptx/types.cuh"

#pragma GCC visibility push(hidden)
namespace emulator {

// ---- What a library tells the core about itself -------------------------------------------------

struct Options {
  bool strict;
  int compute_capability;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes_per_block;  // the most that a kernel can opt in to
};
extern const Options options;

// Constructing one makes it known to cudaLibraryGetKernel. A cudaKernel_t points to it.
struct Kernel {
  Kernel(const char* name, void (*run)(const void* parameters), size_t parameter_bytes, int most_threads);
  const char* name;
  void (*run)(const void* parameters);
  size_t parameter_bytes;
  int most_threads;
  int most_shared_bytes = 48 * 1024;
  int most_cluster_blocks = 8;
};

template <class Parameters> Parameters parameters_of(void (*)(Parameters));

template <auto FUNCTION> struct KernelFor : Kernel {
  using Parameters = decltype(parameters_of(FUNCTION));
  KernelFor(const char* name, int most_threads) : Kernel(name, call, sizeof(Parameters), most_threads) {}
  static void call(const void* parameters) { FUNCTION(*static_cast<const Parameters*>(parameters)); }
};

// ---- Threads and warps --------------------------------------------------------------------------

__attribute__((const)) unsigned thread_index(int axis);
__attribute__((const)) unsigned block_index(int axis);
__attribute__((const)) unsigned block_size(int axis);
__attribute__((const)) unsigned grid_size(int axis);
__attribute__((const)) int lane_index();
__attribute__((const)) int cluster_rank();
__attribute__((const)) unsigned char* shared_base();
uint32_t shared_address(const void* pointer);

void yield();
[[noreturn]] void trap(const char* cause);
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool vote);

// ---- Barriers -----------------------------------------------------------------------------------

// With `threads` 0, the whole block meets. Returns how many of those that met voted true.
int block_barrier(int id, int threads, bool vote);
void block_barrier_arrive(int id, int threads);
void cluster_arrive();
void cluster_wait();
void pdl_wait();
void pdl_launch_dependents();

constexpr int OWN_BLOCK = -1;  // as a cluster rank
void mbarrier_init(uint64_t* barrier, int arrivals);
void mbarrier_invalidate(uint64_t* barrier);
void mbarrier_arrive(uint64_t* barrier, int rank, uint32_t expected_bytes);
bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity);
void mbarrier_wait(uint64_t* barrier, uint32_t parity);

// ---- Memory -------------------------------------------------------------------------------------

uint64_t atomic_load(const void* address, int bytes);
uint64_t atomic_compare_and_swap(void* address, int bytes, uint64_t expected, uint64_t desired);

void cp_async(void* destination, const void* source, int size, int source_bytes);
void cp_async_commit();
void cp_async_wait(int pending);

void bulk_prefetch(const void* source, uint32_t bytes);
void bulk_load(void* destination, const void* source, uint32_t bytes, uint64_t* barrier);
void store_to_peer(void* destination, const void* value, int bytes, uint64_t* barrier, int rank);

struct TensorBox {
  const void* map;
  int rank;
  const int* coordinates;
  const uint16_t* im2col_offsets;  // null in tiled mode
};
void tma_prefetch(const TensorBox& box);
// With `ranks` 0, the box goes to the caller's block alone.
void tma_load(void* destination, const TensorBox& box, uint64_t* barrier, uint16_t ranks);
void tma_store(const TensorBox& box, const void* source);
void tma_store_commit();
void tma_store_wait(int pending, bool until_written);

// ---- Tensor cores -------------------------------------------------------------------------------

void load_matrices(uint32_t* registers, int count, const void* row, bool transposed);
void store_matrices(void* row, const uint32_t* registers);
void mma(ptx::Format format, void* d, const uint32_t* a, uint32_t b0, uint32_t b1);

struct WgmmaShape {
  ptx::Format format;
  int16_t columns;
  bool transposed_b;
};
// A is `a_registers`, unless that is null.
void wgmma(WgmmaShape shape, float* d, const uint32_t* a_registers, uint64_t a, uint64_t b, bool accumulate);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
#pragma GCC visibility pop
