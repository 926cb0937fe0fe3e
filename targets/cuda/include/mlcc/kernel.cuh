// The frame around every kernel.
//
// A template is a struct with one function, which computes one tile with all the threads of a block:
//
//   template <class Hooks> static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks);
//
// It never reads blockIdx or orders itself against other kernels. It calls the hooks instead, so the same function
// can be one launch of many or one task inside a persistent kernel (megakernel.cuh). There the block may have more
// threads, and its shared memory goes on to the next task. So a template calls `sync_threads` and never
// __syncthreads, and one that initialises mbarriers also has a function that invalidates them all, which one warp
// calls when the tile is done:
//
//   static DEVICE void retire_barriers(unsigned char* shared, int lane);
#pragma once
#include <mlcc/scalar.cuh>

namespace mlcc {

// The shuffle proves to ptxas that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

// The barrier among all of a tile's THREADS threads. The second also says whether any of them voted true.
#ifdef MLCC_MEGAKERNEL
template <int THREADS> DEVICE void sync_threads() { ptx::named_barrier(0, THREADS); }
template <int THREADS> DEVICE bool sync_threads_or(bool vote) { return ptx::named_barrier_or(0, THREADS, vote); }
#else
template <int THREADS> DEVICE void sync_threads() { __syncthreads(); }
template <int THREADS> DEVICE bool sync_threads_or(bool vote) { return __syncthreads_or(vote); }
#endif

// For accumulators that their first wgmma overwrites. To ptxas that reads them, so in a megakernel they would stay
// live all around the loop over tasks.
template <class Sum, int COUNT> DEVICE void start_lifetime([[maybe_unused]] Sum (&registers)[COUNT]) {
#ifdef MLCC_MEGAKERNEL
  EACH_LANE(COUNT) registers[lane] = 0;
#endif
}

// The hooks of a kernel in a chain of programmatic dependent launches.
struct LaunchHooks {
  bool overlaps_previous;

  // A thread may touch anything but weights only after this, or after a barrier with a thread that has called it.
  // At least one thread of each block must. The next kernel is released here and not on entry, where several
  // would pile up and compete.
  DEVICE void wait_inputs() const {
    if (overlaps_previous) ptx::fence_acquire();  // Its inputs were complete when the previous kernel released it.
    else ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

  // Each thread that stores results calls this after its last store. Here, the kernel's end says it all.
  DEVICE void signal_done() const {}

  // Move registers between warpgroups. All the threads of a warpgroup make the call.
  template <int REGISTERS> DEVICE void shrink_registers() const { ptx::shrink_registers<REGISTERS>(); }
  template <int REGISTERS> DEVICE void grow_registers() const { ptx::grow_registers<REGISTERS>(); }
};

// The blocks share out a later kernel's weights (see prefetch.py). A block cannot end until its share is on its way,
// so a kernel of few blocks fetches only a part.
DEVICE void prefetch_weights(const char* weights, int bytes) {
  constexpr int PIECE = 16384, MOST_PIECES = 6;
  if (threadIdx.x != blockDim.x - 1) return;
  const unsigned pieces = min(ceil_divide(bytes, PIECE), int(min(gridDim.x, 1u << 16)) * MOST_PIECES);
  UNROLL(1) for (unsigned piece = blockIdx.x; piece < pieces; piece += gridDim.x)
    ptx::bulk_prefetch_l2(weights + piece * PIECE, min(PIECE, bytes - int(piece) * PIECE));
}

// A kernel that is bound by memory may ask for the next one to start at once, so that its weights are on their way
// sooner. The plan never lets a kernel overlap such a one.
template <class Kernel, class = void> constexpr bool releases_on_entry = false;
template <class Kernel>
constexpr bool releases_on_entry<Kernel, decltype(void(Kernel::RELEASES_ON_ENTRY))> = Kernel::RELEASES_ON_ENTRY;

// For a kernel whose inputs say which weights it reads.
template <class Kernel> struct WaitingFirst : Kernel {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    hooks.wait_inputs();
    Kernel::run(p, tile, shared, hooks);
  }
};

template <class Kernel, class Parameters> DEVICE void launch_tile(const Parameters& p) {
  if constexpr (releases_on_entry<Kernel>) ptx::pdl_launch_dependents();
  if (p.prefetch_bytes) prefetch_weights(p.prefetch, p.prefetch_bytes);
  LaunchHooks hooks{p.overlaps_previous != 0};
  Kernel::run(p, blockIdx.x, ptx::shared_base(), hooks);
  // The next kernel waits for this one alone, so this one must not end before the one that it overlaps.
  if (hooks.overlaps_previous && blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) ptx::pdl_wait();
}

}  // namespace mlcc
