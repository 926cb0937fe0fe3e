// The GPU: failures, owners for CUDA's handles, and the driver functions that the CUDA runtime does not wrap.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>

#include "description.h"

namespace mlcc {

// The only exception that the runtime throws. It never leaves the library.
struct Failure {
  mlcc_status status;
  cudaError_t cause;
  char message[1024];
};

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(mlcc_status status, const char* format, ...);
// Fails with "`doing` `subject` failed: ..." unless `error` is success.
void check(cudaError_t error, const char* doing, const char* subject = nullptr);

template <auto destroy> struct Destroyer {
  template <class T> void operator()(T* handle) const { destroy(handle); }
};
template <class Handle, auto destroy> using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

using DeviceMemory = Owner<void*, cudaFree>;
using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using KernelLibrary = Owner<cudaLibrary_t, cudaLibraryUnload>;
using Graph = Owner<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

DeviceMemory allocate(size_t bytes, const char* purpose);
Stream create_stream();  // It does not synchronise with the default stream.
Event create_event(unsigned flags);

// The CUDA context that is current when this is constructed, on a GPU that can run the model.
class Device {
 public:
  Device();

  // A thread that has no current CUDA context gets this one. A thread that has another is refused.
  void enter() const;
  bool try_to_enter() const noexcept;

  int multiprocessors() const;
  void encode(const MapLayout& layout, char* base, CUtensorMap* map) const;

 private:
  CUcontext context_ = nullptr;
  CUresult (*get_context_)(CUcontext*);
  CUresult (*set_context_)(CUcontext);
  decltype(&cuTensorMapEncodeTiled) encode_tiled_;
  decltype(&cuTensorMapEncodeIm2col) encode_im2col_;
  decltype(&cuGetErrorString) explain_;
};

}  // namespace mlcc
