// Shared memory's addresses, global memory shared between running blocks, and cp.async.
#pragma once

namespace ptx {

// The block's dynamic shared memory. It is 1024-byte aligned, as swizzled tiles need, because no
// kernel has any static shared memory.
DEVICE unsigned char* shared_base() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}
DEVICE uint32_t smem_addr(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }
// Where `p` lies in the shared memory of the cluster's block `rank`.
DEVICE uint32_t peer_addr(const void* p, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem_addr(p)), "r"(rank));
  return address;
}

// ---- Global memory shared between running blocks (served by L2, never by L1) --------------------

// Later loads see what has reached L2, and no stale line of L1. It does not wait for this thread's own accesses.
DEVICE void fence_acquire() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}
DEVICE void add_release(uint32_t* p, uint32_t v) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}
DEVICE uint32_t load_acquire(const uint32_t* p) {
  uint32_t v;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
  return v;
}
DEVICE void store_relaxed(uint32_t* p, uint32_t v) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}
// Each of the four words is read atomically, the vector as a whole is not.
DEVICE uint4 load_relaxed(const uint4* p) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}

// ---- Prefetches: hints that read no value, so they may come before pdl_wait ---------------------

DEVICE void prefetch_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
// The address and the size are multiples of 16. Does nothing before sm_90.
DEVICE void bulk_prefetch_l2(const void* p, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
#endif
}

// ---- cp.async: reads `bytes` and zero-fills the rest. Both addresses are aligned to the size ----

#if __CUDA_ARCH__ >= 800
DEVICE void cp_async_4(void* dst, const void* src, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(smem_addr(dst)), "l"(src), "r"(bytes) : "memory");
}
DEVICE void cp_async_8(void* dst, const void* src, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(smem_addr(dst)), "l"(src), "r"(bytes) : "memory");
}
DEVICE void cp_async_16(void* dst, const void* src, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_addr(dst)), "l"(src), "r"(bytes) : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Covers this thread's copies only: a barrier must follow before other threads read them.
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
// Turing has none, so a copy goes through registers, and is over at once. Like cp.async.cg, it leaves L1 alone.
template <class Vector> DEVICE void copy_now(void* dst, const void* src, int bytes) {
  Vector value = {};
  if (bytes) value = __ldcg(static_cast<const Vector*>(src));  // An aligned vector never crosses a page.
  uint32_t* words = reinterpret_cast<uint32_t*>(&value);
#pragma unroll
  for (int i = 0; i < int(sizeof value) / 4; ++i)
    if (const int left = bytes - 4 * i; left < 4) words[i] &= left > 0 ? (1u << 8 * left) - 1 : 0;
  *static_cast<Vector*>(dst) = value;
}
DEVICE void cp_async_4(void* dst, const void* src, int bytes) { copy_now<uint32_t>(dst, src, bytes); }
DEVICE void cp_async_8(void* dst, const void* src, int bytes) { copy_now<uint2>(dst, src, bytes); }
DEVICE void cp_async_16(void* dst, const void* src, int bytes) { copy_now<uint4>(dst, src, bytes); }
DEVICE void cp_async_commit() {}
template <int PENDING> DEVICE void cp_async_wait() {}
#endif

}  // namespace ptx
