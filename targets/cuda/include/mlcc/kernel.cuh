// The frame around every kernel.
//
// A template is a struct with one function, which computes one tile with all the threads of a block:
//
//   template <class Hooks> static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks);
//
// It never reads blockIdx or orders itself against other kernels. It calls the hooks instead, so the same function
// can be one launch of many or one task inside a persistent kernel.
#pragma once
#include <mlcc/scalar.cuh>

namespace mlcc {

// The shuffle proves to ptxas that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

// The hooks of a kernel in a chain of programmatic dependent launches.
struct LaunchHooks {
  bool overlaps_previous;

  // A thread may touch anything but weights only after this, or after a barrier with a thread that has called it.
  // At least one thread of each block must. The next kernel is released here and not on entry, where several
  // would pile up and compete.
  DEVICE void wait_inputs() const {
    if (overlaps_previous) __threadfence();  // Its inputs were complete when the previous kernel released it.
    else ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

  // Each thread that stores results calls this after its last store. Here, the kernel's end says it all.
  DEVICE void signal_done() const {}

  // Move registers between warpgroups. All the threads of a warpgroup make the call.
  template <int REGISTERS> DEVICE void shrink_registers() const { ptx::shrink_registers<REGISTERS>(); }
  template <int REGISTERS> DEVICE void grow_registers() const { ptx::grow_registers<REGISTERS>(); }
};

// The blocks share out a later kernel's weights (see prefetch.py).
DEVICE void prefetch_weights(const char* weights, int bytes) {
  constexpr int PIECE = 16384;
  if (threadIdx.x != blockDim.x - 1) return;
  UNROLL(1) for (unsigned piece = blockIdx.x; piece < unsigned(ceil_divide(bytes, PIECE)); piece += gridDim.x)
    ptx::bulk_prefetch_l2(weights + piece * PIECE, min(PIECE, bytes - int(piece) * PIECE));
}

template <class Kernel, class Parameters> DEVICE void launch_tile(const Parameters& p) {
  if (p.prefetch_bytes) prefetch_weights(p.prefetch, p.prefetch_bytes);
  LaunchHooks hooks{p.overlaps_previous != 0};
  Kernel::run(p, blockIdx.x, ptx::shared_base(), hooks);
  // The next kernel waits for this one alone, so this one must not end before the one that it overlaps.
  if (hooks.overlaps_previous && blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) ptx::pdl_wait();
}

}  // namespace mlcc
