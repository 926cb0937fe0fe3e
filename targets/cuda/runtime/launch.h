// The one launcher. Models, megakernels and the tuner all load and start their kernels through it.
#pragma once
#include <vector>

#include "cublas.h"
#include "device.h"

namespace mlcc {

KernelLibrary load_kernels(const void* image, const char* subject);

// A kernel that is ready to launch. Its library must outlive it.
struct Kernel {
  Kernel(cudaLibrary_t library, const KernelInfo& info);

  KernelInfo info;
  cudaKernel_t function;
};

// A kernel with all its arguments.
struct KernelCall {
  const Kernel* kernel;
  unsigned blocks;
  std::vector<CUtensorMap> maps;
  std::vector<char*> buffers;
  std::vector<int> sizes;
  char* prefetch = nullptr;
  int prefetch_bytes = 0;
  bool dependent = false;          // It may start before the previous kernel has finished.
  bool overlaps_previous = false;  // If so, it need not wait for that one before it works.
  bool cooperative = false;        // Its blocks wait for each other, so they must all be resident, or none may start.
  std::vector<int64_t> product;    // If there is one, it is a LibraryProduct, which `cublas` does in the kernel's place.
  const Cublas* cublas = nullptr;  // The emulator has none, and runs the kernel.

  void enqueue(cudaStream_t stream) const;
  // Takes the place of the call that the node was captured from.
  void update(cudaGraphExec_t executable, cudaGraphNode_t node) const;
};

// Null on the emulator.
std::unique_ptr<const Cublas> open_cublas();

// What `enqueue()` puts into the stream, which must be idle.
template <class Enqueue> Graph capture(cudaStream_t stream, Enqueue enqueue) {
  Graph graph;
  auto finish = [&] {
    cudaGraph_t captured = nullptr;
    const cudaError_t error = cudaStreamEndCapture(stream, &captured);
    graph.reset(captured);
    return error;
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  try {
    enqueue();
  } catch (...) {
    finish();
    throw;
  }
  check(finish(), "capturing a graph");
  return graph;
}

ExecutableGraph instantiate(const Graph& graph);

}  // namespace mlcc
