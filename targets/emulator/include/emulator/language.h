// CUDA C++ as nvcc provides it without any header: qualifiers, indices, warp functions and atomics.
#pragma once
#include "formats.h"
#include "instructions.h"
#include "math_library.h"
#include "vector_types.h"

#define __host__
#define __device__
#define __constant__
#define __global__ inline
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
#define __noinline__  // Empty, since standard headers use this word inside attributes.

#define MLCC_AXES(query) (uint3{emulator::query(0), emulator::query(1), emulator::query(2)})
#define threadIdx MLCC_AXES(thread_index)
#define blockIdx MLCC_AXES(block_index)
#define blockDim MLCC_AXES(block_size)
#define gridDim MLCC_AXES(grid_size)
constexpr int warpSize = 32;

// ---- Synchronisation ----------------------------------------------------------------------------

inline void __syncthreads() { emulator::block_barrier(0, 0, false); }
inline int __syncthreads_count(int vote) { return emulator::block_barrier(0, 0, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::ballot(mask, false); }
inline void __threadfence_block() { asm volatile("" ::: "memory"); }
inline void __threadfence() { __threadfence_block(); }  // Every atomic of the core is a full fence.
inline void __nanosleep(unsigned) { emulator::yield(); }
[[noreturn]] inline void __trap() { emulator::trap("the kernel trapped"); }

// ---- Votes and shuffles -------------------------------------------------------------------------

inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, !vote) == 0; }

namespace emulator {
template <size_t BYTES> struct UnsignedOf;
template <> struct UnsignedOf<1> { using Type = uint8_t; };
template <> struct UnsignedOf<2> { using Type = uint16_t; };
template <> struct UnsignedOf<4> { using Type = uint32_t; };
template <> struct UnsignedOf<8> { using Type = uint64_t; };
template <class T> MLCC_INLINE uint64_t to_word(T x) { return bit_cast<typename UnsignedOf<sizeof(T)>::Type>(x); }
template <class T> MLCC_INLINE T from_word(uint64_t word) {
  return bit_cast<T>(typename UnsignedOf<sizeof(T)>::Type(word));
}
template <class T> struct Exactly { using Type = T; };
}  // namespace emulator

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int lane = (emulator::lane_index() & -width) | (source & (width - 1));
  return emulator::from_word<T>(emulator::shuffle(mask, emulator::to_word(value), lane));
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = emulator::lane_index();
  return __shfl_sync(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = emulator::lane_index();
  return __shfl_sync(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = emulator::lane_index(), other = (lane ^ flip) & 31;
  return __shfl_sync(mask, value, other <= (lane | (width - 1)) ? other : lane);
}

// ---- Loads, stores and atomics ------------------------------------------------------------------

template <class T> MLCC_INLINE T __ldg(const T* p) { return *p; }
template <class T> MLCC_INLINE T __ldca(const T* p) { return *p; }
template <class T> MLCC_INLINE T __ldcg(const T* p) { return *p; }
template <class T> MLCC_INLINE T __ldcs(const T* p) { return *p; }
template <class T> MLCC_INLINE void __stcg(T* p, typename emulator::Exactly<T>::Type value) { *p = value; }
template <class T> MLCC_INLINE void __stcs(T* p, typename emulator::Exactly<T>::Type value) { *p = value; }

template <class T>
T atomicCAS(T* p, typename emulator::Exactly<T>::Type expected, typename emulator::Exactly<T>::Type desired) {
  using namespace emulator;
  return from_word<T>(atomic_compare_and_swap(p, sizeof(T), to_word(expected), to_word(desired)));
}

#define MLCC_ATOMIC(name, update)                                                      \
  template <class T> T name(T* p, typename emulator::Exactly<T>::Type value) {         \
    for (T old = emulator::from_word<T>(emulator::atomic_load(p, sizeof(T)));;) {      \
      const T seen = atomicCAS(p, old, update);                                        \
      if (emulator::to_word(seen) == emulator::to_word(old)) return old;               \
      old = seen;                                                                      \
    }                                                                                  \
  }
MLCC_ATOMIC(atomicAdd, old + value)
MLCC_ATOMIC(atomicSub, old - value)
MLCC_ATOMIC(atomicExch, value)
MLCC_ATOMIC(atomicMin, value < old ? value : old)
MLCC_ATOMIC(atomicMax, value > old ? value : old)
MLCC_ATOMIC(atomicAnd, old & value)
MLCC_ATOMIC(atomicOr, old | value)
MLCC_ATOMIC(atomicXor, old ^ value)
MLCC_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef MLCC_ATOMIC
