// Synchronisation: within a block, within a cluster, and between consecutive launches.
#pragma once
#include "memory.cuh"

namespace ptx {

// ---- Threads ------------------------------------------------------------------------------------

// threadIdx.x, read anew each time.
DEVICE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}
// True in one lane of a converged warp. Unlike `lane == 0`, it tells ptxas that one thread runs.
DEVICE bool elect_one() {
  uint32_t elected;
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
#else
  asm volatile("{.reg .pred p; .reg .u32 lane; mov.u32 lane, %%laneid; setp.eq.u32 p, lane, 0; selp.u32 %0, 1, 0, p;}"
               : "=r"(elected));
#endif
  return elected;
}
// Barrier among `threads` threads (whole warps). Id 0 is __syncthreads().
DEVICE void named_barrier(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
// The same, and whether any of them voted true.
DEVICE bool named_barrier_or(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(any) : "r"(id), "r"(threads), "r"(uint32_t(vote)) : "memory");
  return any;
}
// Counts towards that barrier without waiting for it.
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// Move registers between warpgroups. All four warps of the warpgroup must make the call.
template <int REGISTERS> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
// Bounds a spin-wait, so that a protocol bug is a launch error (after about 8 s on an mbarrier)
// instead of a hung GPU. Not `trap`: with one in a wait loop, ptxas 13.0 does not use the registers
// that setmaxnreg grants, and spills.
DEVICE void count_spin(int& spins) {
  if (++spins == 1 << 21) asm volatile("brkpt;");
}

// ---- Programmatic dependent launch (no-ops in an ordinary launch, and before sm_90) -------------

// Blocks until the preceding kernel has finished and its writes are visible.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// The next kernel may start once every block has called this or exited. It publishes no data.
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- mbarrier: a phase ends when its arrivals AND its expected bytes both reach zero ------------

DEVICE void mbar_init(uint64_t* bar, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_addr(bar)), "r"(arrivals) : "memory");
}
// Before its memory is used for anything else, another mbarrier included.
DEVICE void mbar_invalidate(uint64_t* bar) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(smem_addr(bar)) : "memory");
}
// After the inits, before the block or cluster barrier that publishes them.
DEVICE void mbar_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void mbar_arrive(uint64_t* bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_addr(bar)) : "memory");
}
// Bytes may land before they are announced: the outstanding arrival keeps the phase open.
DEVICE void mbar_arrive_expect(uint64_t* bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_addr(bar)), "r"(bytes) : "memory");
}
// True if the phase now open has the other parity; so parity 1 passes on a fresh barrier.
DEVICE bool mbar_try_wait(uint64_t* bar, uint32_t parity) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(smem_addr(bar)), "r"(parity) : "memory");
  return done;
}
DEVICE void mbar_wait(uint64_t* bar, uint32_t parity) {
  for (int spins = 0; !mbar_try_wait(bar, parity);) count_spin(spins);
}
// The same on any target, and with no bound of its own: for arrivals that come after a bounded wait.
DEVICE void mbar_await(uint64_t* bar, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  while (!mbar_try_wait(bar, parity)) {}
#else
  for (uint32_t done = 0; !done;)
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(smem_addr(bar)), "r"(parity) : "memory");
#endif
}

// ---- Clusters: a peer must have started, and not exited, whenever its memory is touched ---------

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
// Every thread of the cluster arrives, then waits. A relaxed arrival publishes no writes.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void mbar_arrive_peer(uint64_t* bar, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_addr(bar, rank)) : "memory");
}
// Writes `dst` in block `rank` (which may be this one) and counts its bytes on that block's `bar`.
DEVICE void store_async_peer(float4* dst, float4 v, uint64_t* bar, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
               ::"r"(peer_addr(dst, rank)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(peer_addr(bar, rank))
               : "memory");
}
DEVICE void store_async_peer(float2* dst, float2 v, uint64_t* bar, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1,%2}, [%3];"
               ::"r"(peer_addr(dst, rank)), "f"(v.x), "f"(v.y), "r"(peer_addr(bar, rank)) : "memory");
}

}  // namespace ptx
