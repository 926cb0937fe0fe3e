// The tensor memory accelerator (sm_90). One thread issues a copy; coordinates are innermost first,
// and the shared-memory side is 128-byte aligned. Out-of-bounds elements load as zero and still count
// towards the barrier's bytes. Stores skip them, but only in whole 16-byte units of a row.
#pragma once
#include "memory.cuh"

namespace ptx {

// The space of a copy into the block's own shared memory. From sm_120 on, the cluster's form is a call into the
// driver, which reserves gigabytes for its stack.
#if __CUDA_ARCH__ >= 1200
#define MLCC_OWN_SHARED ".shared::cta"
#else
#define MLCC_OWN_SHARED ".shared::cluster"
#endif

// An instruction `BEFORE <rank>d AFTER`, whose coordinates go between AFTER and TAIL as operands
// %0 to %4. Its other operands are therefore numbered from %5, whatever the rank.
#define MLCC_TMA_RANK(R, SLOTS, BEFORE, AFTER, TAIL, ...)                                                          \
  if constexpr (RANK == R)                                                                                         \
    asm volatile(BEFORE #R "d" AFTER "{" SLOTS "}" TAIL ::"r"(coordinates[0]), "r"(coordinates[1 % R]),            \
                 "r"(coordinates[2 % R]), "r"(coordinates[3 % R]), "r"(coordinates[4 % R]), __VA_ARGS__ : "memory");
#define MLCC_TMA(...)                                                      \
  static_assert(1 <= RANK && RANK <= 5, "a tensor map has rank 1 to 5");   \
  MLCC_TMA_RANK(1, "%0", __VA_ARGS__)                                      \
  MLCC_TMA_RANK(2, "%0,%1", __VA_ARGS__)                                   \
  MLCC_TMA_RANK(3, "%0,%1,%2", __VA_ARGS__)                                \
  MLCC_TMA_RANK(4, "%0,%1,%2,%3", __VA_ARGS__)                             \
  MLCC_TMA_RANK(5, "%0,%1,%2,%3,%4", __VA_ARGS__)

DEVICE void prefetch_tensor_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }
// Before a block first uses a map in global memory that the host wrote.
DEVICE void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// Pulls a box into L2. A hint that reads no value, so it may come before pdl_wait.
template <int RANK> DEVICE void tma_prefetch(const void* map, const int (&coordinates)[RANK]) {
  MLCC_TMA("cp.async.bulk.prefetch.tensor.", ".L2.global [%5, ", "];", "l"(map))
}
template <int RANK> DEVICE void tma_load(void* dst, const void* map, uint64_t* bar, const int (&coordinates)[RANK]) {
  MLCC_TMA("cp.async.bulk.tensor.", MLCC_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%5], [%6, ", "], [%7];",
           "r"(smem_addr(dst)), "l"(map), "r"(smem_addr(bar)))
}
// Writes the same `dst`, and counts the bytes on the same `bar`, in every block of the bit mask `ranks`.
template <int RANK>
DEVICE void tma_load_multicast(void* dst, const void* map, uint64_t* bar, const int (&coordinates)[RANK],
                               uint16_t ranks) {
  MLCC_TMA("cp.async.bulk.tensor.",
           ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6, ", "], [%7], %8;",
           "r"(smem_addr(dst)), "l"(map), "r"(smem_addr(bar)), "h"(ranks))
}
// Coordinates must not be negative.
template <int RANK> DEVICE void tma_store(const void* map, const void* src, const int (&coordinates)[RANK]) {
  MLCC_TMA("cp.async.bulk.tensor.", ".global.shared::cta.bulk_group [%5, ", "], [%6];", "l"(map), "r"(smem_addr(src)))
}
#undef MLCC_TMA
#undef MLCC_TMA_RANK

// One shared-memory row per pixel. The walk starts at (w, h, n) and steps by the map's strides through
// its bounding box, wrapping w, then h, then n; each row reads channels c.. of pixel (w + dw, h + dh).
DEVICE void tma_load_im2col(void* dst, const void* map, uint64_t* bar, int c, int w, int h, int n, uint16_t dw,
                            uint16_t dh) {
  asm volatile("cp.async.bulk.tensor.4d" MLCC_OWN_SHARED ".global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};"
               ::"r"(smem_addr(dst)), "l"(map), "r"(smem_addr(bar)), "r"(c), "r"(w), "r"(h), "r"(n), "h"(dw), "h"(dh)
               : "memory");
}
// The same with a depth axis, which wraps after h.
DEVICE void tma_load_im2col_3d(void* dst, const void* map, uint64_t* bar, int c, int w, int h, int d, int n,
                               uint16_t dw, uint16_t dh, uint16_t dd) {
  asm volatile("cp.async.bulk.tensor.5d" MLCC_OWN_SHARED ".global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10};"
               ::"r"(smem_addr(dst)), "l"(map), "r"(smem_addr(bar)), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(dw),
               "h"(dh), "h"(dd) : "memory");
}
// A contiguous copy, of a multiple of 16 bytes.
DEVICE void bulk_load(void* dst, const void* src, uint32_t bytes, uint64_t* bar) {
  asm volatile("cp.async.bulk" MLCC_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(smem_addr(dst)), "l"(src), "r"(bytes), "r"(smem_addr(bar)) : "memory");
}
// The same for data that is read once: first in line for eviction from L2.
DEVICE void bulk_load_streaming(void* dst, const void* src, uint32_t bytes, uint64_t* bar) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "cp.async.bulk" MLCC_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], policy;}"
               ::"r"(smem_addr(dst)), "l"(src), "r"(bytes), "r"(smem_addr(bar)) : "memory");
}
#undef MLCC_OWN_SHARED

// Each thread that wrote shared memory which TMA or wgmma will read calls this, then joins a barrier.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Between acquiring global memory that plain stores of the same launch wrote, and reading it through TMA.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// All but this thread's last PENDING groups have read their shared memory, so it may be reused or freed.
template <int PENDING> DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
// They have also written their global memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace ptx
