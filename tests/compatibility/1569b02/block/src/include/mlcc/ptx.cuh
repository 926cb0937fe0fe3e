// Every line of inline PTX, as thin named wrappers. Each has a host twin in the emulator's header of
// this name, which takes this one's place by defining the same guard.
//
// Shared memory is passed as ordinary pointers and a peer block's as (own pointer, cluster rank), so
// that no kernel depends on the hardware's address windows. A wrapper that needs sm_90 costs other
// targets nothing unless it is called. Fragment layouts use g = lane / 4 and q = lane % 4.
#ifndef MLCC_PTX_CUH
#define MLCC_PTX_CUH
#include <stdint.h>

#define DEVICE __device__ __forceinline__

#include "ptx/types.cuh"

#include "ptx/barriers.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/numbers.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

#endif
