// The emulated GPU, of which each library has its own. Work runs to its end when it is enqueued, but for late copies.
#pragma once
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <variant>

#include "grid.h"
#include "late_copies.h"

namespace emulator {

struct KernelOperation {
  const Kernel* kernel;
  LaunchShape shape;
  std::vector<ptx::TensorMap> parameters;  // as raw storage that is aligned enough for any of them
};
struct FillOperation {
  void* destination;
  int value;
  size_t bytes;
};
// In the order of cudaGraphNodeType.
using Operation = std::variant<KernelOperation, CopyOperation, FillOperation>;

struct Counters {
  uint64_t launches, multiply_adds, wgmma_multiply_adds;
};

class Device {
 public:
  // Runs the operation, or adds it to the graph that the stream is capturing.
  cudaError_t enqueue(Operation operation, cudaStream_t stream);
  cudaError_t run(const Operation& operation, cudaStream_t stream);

  // Makes `text` what cudaGetErrorString says of `error`, and returns that.
  cudaError_t describe(cudaError_t error, const std::string& text);
  // The same, for an error that cudaGetLastError reports too.
  cudaError_t refuse(cudaError_t error, const std::string& text) { return last_error = describe(error, text); }
  const char* description(cudaError_t error) const;

  std::recursive_mutex mutex;
  std::map<std::string, Kernel*> kernels;
  Memory memory;
  LateCopies late_copies{memory};
  Workers workers;
  Random random;
  Counters counters{};
  uint64_t written_bytes = 0;
  cudaError_t fault = cudaSuccess;  // Once a kernel has faulted, all later work fails with its error.
  static inline thread_local cudaError_t last_error = cudaSuccess;

 private:
  cudaError_t run_kernel(const KernelOperation& operation, cudaStream_t stream);

  cudaStream_t last_stream_ = nullptr;
  std::set<std::string> texts_;  // never dropped, since callers may hold on to them
  std::map<cudaError_t, const char*> descriptions_;
};

Device& device();

// Held through each call of the API, which makes it safe from several host threads.
struct Call {
  std::lock_guard<std::recursive_mutex> lock{device().mutex};
};

__attribute__((format(printf, 1, 2))) std::string formatted(const char* format, ...);

// Checks the shape against the device's and the kernel's limits, and copies the kernel's parameters.
cudaError_t bind_kernel(KernelOperation& operation, const void* kernel, void** arguments);
// Adds the operation to the stream's graph, if it is capturing one.
bool capture(Operation& operation, cudaStream_t stream);

}  // namespace emulator
