// Running operations, errors, what the device says about itself, and the emulator's own exports.
#include "device.h"

#include <cuda.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

namespace emulator {

Device& device() {
  static Device& instance = *new Device;  // Never destroyed, so that a model may be freed while the process exits.
  return instance;
}

std::string formatted(const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return text;
}

cudaError_t Device::describe(cudaError_t error, const std::string& text) {
  if (error != fault) descriptions_[error] = texts_.insert(text).first->c_str();
  return error;
}

const char* Device::description(cudaError_t error) const {
  const auto found = descriptions_.find(error);
  return found != descriptions_.end() ? found->second : error ? cudaGetErrorName(error) : "no error";
}

cudaError_t Device::enqueue(Operation operation, cudaStream_t stream) {
  if (capture(operation, stream)) return fault;
  if (const auto* copy = std::get_if<CopyOperation>(&operation); copy && late_copies.takes(*copy)) {
    if (late_copies.begin(*copy, stream)) return fault;
    return fault = refuse(cudaErrorLaunchFailure, "a copy does not wait for the launches that used its memory");
  }
  late_copies.wait(stream, late_copies.progress(stream));
  return run(operation, stream);
}

cudaError_t Device::run(const Operation& operation, cudaStream_t stream) {
  if (fault) return fault;
  const auto* copy = std::get_if<CopyOperation>(&operation);
  counters.launches += !copy || copy->within_device;  // Staging to and from the host is no part of a model.
  if (auto* kernel = std::get_if<KernelOperation>(&operation)) return run_kernel(*kernel, stream);
  memory.forget_launches();  // Only a kernel can overlap a kernel.
  if (copy) std::memmove(copy->destination, copy->source, copy->bytes);
  if (auto* fill = std::get_if<FillOperation>(&operation)) std::memset(fill->destination, fill->value, fill->bytes);
  return cudaSuccess;
}

cudaError_t Device::run_kernel(const KernelOperation& operation, cudaStream_t stream) {
  if (stream != last_stream_) memory.forget_launches();
  last_stream_ = stream;
  Launch launch{*operation.kernel, operation.shape, operation.parameters.data(), memory, random};
  run_grid(launch, workers);
  counters.multiply_adds += launch.multiply_adds, counters.wgmma_multiply_adds += launch.wgmma_multiply_adds;
  written_bytes += launch.written_bytes;

  const char* name = operation.kernel->name;
  if (options.strict) memory.retire_launch(operation.shape.programmatic && !launch.holds_back_dependents);
  if (launch.error) return fault = refuse(launch.error, formatted("kernel %s: %s", name, launch.fault));
  // Otherwise it could finish before its predecessor, and waiting for it would mean nothing.
  if (options.strict && operation.shape.programmatic && !launch.waited)
    return fault = refuse(cudaErrorLaunchFailure,
                          formatted("kernel %s: a dependent launch never called pdl_wait", name));
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
#define MLCC_NAMED(name) case name: return #name;
    MLCC_NAMED(cudaSuccess)
    MLCC_NAMED(cudaErrorInvalidValue)
    MLCC_NAMED(cudaErrorMemoryAllocation)
    MLCC_NAMED(cudaErrorInvalidConfiguration)
    MLCC_NAMED(cudaErrorInvalidDevice)
    MLCC_NAMED(cudaErrorInvalidResourceHandle)
    MLCC_NAMED(cudaErrorIllegalState)
    MLCC_NAMED(cudaErrorSymbolNotFound)
    MLCC_NAMED(cudaErrorIllegalAddress)
    MLCC_NAMED(cudaErrorIllegalInstruction)
    MLCC_NAMED(cudaErrorMisalignedAddress)
    MLCC_NAMED(cudaErrorLaunchFailure)
    MLCC_NAMED(cudaErrorCooperativeLaunchTooLarge)
    MLCC_NAMED(cudaErrorNotSupported)
    MLCC_NAMED(cudaErrorStreamCaptureUnsupported)
    MLCC_NAMED(cudaErrorInvalidClusterSize)
#undef MLCC_NAMED
    default: return "cudaErrorUnknown";
  }
}

const char* cudaGetErrorString(cudaError_t error) {
  const Call call;
  return device().description(error);
}

cudaError_t cudaPeekAtLastError() {
  const Call call;
  return device().fault ? device().fault : Device::last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  Device::last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* number) { return *number = 0, cudaSuccess; }

cudaError_t cudaSetDevice(int number) {
  const Call call;
  return number == 0 ? cudaSuccess : device().refuse(cudaErrorInvalidDevice, "the emulator has only device 0");
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int number) {
  *properties = {"mlcc emulator", options.compute_capability / 10, options.compute_capability % 10,
                 options.multiprocessors, size_t(options.shared_bytes_per_block)};
  return cudaSetDevice(number);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int number) {
  const Call call;
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMultiProcessorCount: *value = options.multiprocessors; break;
    case cudaDevAttrL2CacheSize: *value = 0; break;
    case cudaDevAttrComputeCapabilityMajor: *value = options.compute_capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = options.compute_capability % 10; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *value = options.shared_bytes_per_block + SHARED_WINDOW_START;
      break;
    case cudaDevAttrCooperativeLaunch: *value = 1; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = options.shared_bytes_per_block; break;
    default: return device().refuse(cudaErrorInvalidValue, formatted("device attribute %d is not emulated", attribute));
  }
  return cudaSetDevice(number);
}

cudaError_t cudaDeviceSynchronize() {
  const Call call;
  device().late_copies.finish_all();
  device().memory.forget_launches();
  return device().fault;
}

// A thread starts in the device's one context. It may be given any other value, to see that being refused.
static thread_local CUcontext current_context = reinterpret_cast<CUcontext>(&device());
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current_context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current_context = context, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = nullptr;
#define MLCC_ENTRY_POINT(entry) \
  if (!std::strcmp(name, #entry)) *function = reinterpret_cast<void*>(entry);
  MLCC_ENTRY_POINT(cuTensorMapEncodeTiled)
  MLCC_ENTRY_POINT(cuTensorMapEncodeIm2col)
  MLCC_ENTRY_POINT(cuTensorMapReplaceAddress)
  MLCC_ENTRY_POINT(cuCtxGetCurrent)
  MLCC_ENTRY_POINT(cuCtxSetCurrent)
  MLCC_ENTRY_POINT(cuGetErrorString)
#undef MLCC_ENTRY_POINT
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

#pragma GCC visibility push(default)
extern "C" {

// Launches (with fills and device-to-device copies), tensor-core multiply-adds, and those of them in wgmma.
void mlcc_emulator_counters(uint64_t out[3]) {
  const Call call;
  std::memcpy(out, &device().counters, sizeof(Counters));
}

// What kernels have ever stored in global memory. Only strict mode sees that.
uint64_t mlcc_emulator_written_bytes() {
  const Call call;
  return device().written_bytes;
}

void mlcc_emulator_reset_counters() {
  const Call call;
  device().counters = {};
}

// Seeds the order in which strict mode runs blocks, warps and lanes.
void mlcc_emulator_set_seed(uint64_t seed) {
  const Call call;
  device().random.state = seed;
}

// Lets the library run again after a kernel has faulted.
void mlcc_emulator_clear_fault() {
  const Call call;
  device().fault = Device::last_error = cudaSuccess;
  device().memory.forget_launches();
}

// Device memory, which the host may read and write directly. Null if there is none left.
void* mlcc_emulator_malloc(size_t bytes) {
  const Call call;
  return device().memory.allocate(bytes);
}

void mlcc_emulator_free(void* pointer) { cudaFree(pointer); }
}
#pragma GCC visibility pop
