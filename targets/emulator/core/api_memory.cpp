// The runtime's allocations, copies and fills.
#include <cstdlib>

#include "device.h"

using namespace emulator;

namespace {

// In strict mode, the device's side of a copy must lie in one allocation.
cudaError_t check_range(const void* pointer, size_t bytes, bool on_device) {
  if (!pointer) return device().refuse(cudaErrorInvalidValue, "a copy or fill was given a null pointer");
  Memory& memory = device().memory;
  if (!options.strict || !(on_device || memory.nearest(pointer)) || memory.find(pointer, bytes)) return cudaSuccess;
  return device().refuse(cudaErrorInvalidValue,
                         formatted("a copy or fill of %zu bytes is not within a device allocation", bytes));
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const Call call;
  *pointer = nullptr;
  if (device().fault || !bytes) return device().fault;
  if ((*pointer = device().memory.allocate(bytes))) return cudaSuccess;
  return device().refuse(cudaErrorMemoryAllocation, formatted("out of memory: could not allocate %zu bytes", bytes));
}

cudaError_t cudaFree(void* pointer) {
  const Call call;
  if (!pointer) return device().fault;
  device().late_copies.finish_all();
  if (!device().memory.release(pointer))
    return device().refuse(cudaErrorInvalidValue, formatted("cudaFree of %p, which is not an allocation", pointer));
  if (device().memory.empty()) device().workers.clear();  // A library that is done with keeps no stacks.
  return cudaDeviceSynchronize();
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  const Call call;
  if (!posix_memalign(pointer, 256, bytes)) return cudaSuccess;
  return device().refuse(cudaErrorMemoryAllocation, formatted("out of memory: could not allocate %zu bytes", bytes));
}

// Kernels may touch mapped memory, so here it is the device's, which the host can read too.
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  const Call call;
  if (!(flags & cudaHostAllocMapped)) return cudaMallocHost(pointer, bytes);
  const cudaError_t error = cudaMalloc(pointer, bytes);
  if (*pointer) device().memory.find(*pointer, bytes)->is_pinned = true;
  return error;
}

cudaError_t cudaFreeHost(void* pointer) {
  const Call call;
  device().late_copies.finish_all();
  if (!device().memory.release(pointer)) std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Call call;
  if (!bytes) return device().fault;
  const bool between = kind == cudaMemcpyDeviceToDevice;
  if (cudaError_t error = check_range(destination, bytes, between || kind == cudaMemcpyHostToDevice)) return error;
  if (cudaError_t error = check_range(source, bytes, between || kind == cudaMemcpyDeviceToHost)) return error;
  return device().enqueue(CopyOperation{destination, source, bytes, between}, stream);
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t bytes, cudaStream_t stream) {
  const Call call;
  if (!bytes) return device().fault;
  if (cudaError_t error = check_range(destination, bytes, true)) return error;
  return device().enqueue(FillOperation{destination, value, bytes}, stream);
}

cudaError_t cudaMemcpy2DAsync(void* destination, size_t destination_pitch, const void* source, size_t source_pitch,
                              size_t bytes, size_t lines, cudaMemcpyKind kind, cudaStream_t stream) {
  cudaError_t error = bytes > destination_pitch || bytes > source_pitch ? cudaErrorInvalidValue : cudaSuccess;
  for (size_t line = 0; line < lines && !error; ++line)
    error = cudaMemcpyAsync(static_cast<char*>(destination) + line * destination_pitch,
                            static_cast<const char*>(source) + line * source_pitch, bytes, kind, stream);
  return error;
}

cudaError_t cudaMemset2DAsync(void* destination, size_t pitch, int value, size_t bytes, size_t lines,
                              cudaStream_t stream) {
  cudaError_t error = bytes > pitch ? cudaErrorInvalidValue : cudaSuccess;
  for (size_t line = 0; line < lines && !error; ++line)
    error = cudaMemsetAsync(static_cast<char*>(destination) + line * pitch, value, bytes, stream);
  return error;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(destination, source, bytes, kind, nullptr);
}

cudaError_t cudaMemset(void* destination, int value, size_t bytes) {
  return cudaMemsetAsync(destination, value, bytes, nullptr);
}
