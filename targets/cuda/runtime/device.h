// The GPU: failures, owners for CUDA's handles, and the driver functions that the CUDA runtime does not wrap.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "description.h"
#include "failure.h"

namespace mlcc {

// Fails with "`doing` `subject` failed: ..." unless `error` is success.
void check(cudaError_t error, const char* doing, const char* subject = nullptr);

using DeviceMemory = Owner<void*, cudaFree>;
using PinnedMemory = Owner<void*, cudaFreeHost>;
using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using KernelLibrary = Owner<cudaLibrary_t, cudaLibraryUnload>;
using Graph = Owner<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

DeviceMemory allocate(size_t bytes, const char* purpose);
PinnedMemory allocate_pinned(size_t bytes, const char* purpose);  // Kernels can read it too. Null for 0 bytes.
Stream create_stream();  // It does not synchronise with the default stream.
Event create_event(unsigned flags);

class Device;

// While this lives, the device's CUDA context is the thread's. Then the thread has what it had before, if anything.
class ContextScope {
 public:
  explicit ContextScope(const Device& device) noexcept;
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUcontext previous_ = nullptr;
  CUresult (*restore_)(CUcontext) = nullptr;  // null if nothing changed
};

// The CUDA context that is current when this is constructed, on a GPU that can run the model.
class Device {
 public:
  Device();

  // Refuses a thread that is in another context of the same GPU, since its arrays and streams would be that one's.
  [[nodiscard]] ContextScope enter() const;

  int multiprocessors() const { return multiprocessors_; }
  void encode(const MapLayout& layout, char* base, CUtensorMap* map) const;

 private:
  friend class ContextScope;

  int ordinal_, multiprocessors_;
  CUcontext context_ = nullptr;
  CUresult (*get_context_)(CUcontext*);
  CUresult (*set_context_)(CUcontext);
  decltype(&cuTensorMapEncodeTiled) encode_tiled_;
  decltype(&cuTensorMapEncodeIm2col) encode_im2col_;
  decltype(&cuGetErrorString) explain_;
};

}  // namespace mlcc
