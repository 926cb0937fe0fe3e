#include "device.h"

#include <cstdio>

namespace mlcc {

void check(cudaError_t error, const char* doing, const char* subject) {
  if (error == cudaSuccess) return;
  Failure failure{error == cudaErrorMemoryAllocation ? MLCC_OUT_OF_MEMORY : MLCC_CUDA_ERROR, error, ""};
  std::snprintf(failure.message, sizeof failure.message, "%s%s%s failed: %s (%s)", doing, subject ? " " : "",
                subject ? subject : "", cudaGetErrorString(error), cudaGetErrorName(error));
  throw failure;
}

DeviceMemory allocate(size_t bytes, const char* purpose) {
  void* pointer = nullptr;
  const cudaError_t error = cudaMalloc(&pointer, bytes ? bytes : 1);
  if (error == cudaErrorMemoryAllocation)
    fail(MLCC_OUT_OF_MEMORY, "the GPU is out of memory: %zu bytes are needed for %s", bytes, purpose);
  check(error, "allocating", purpose);
  return DeviceMemory(pointer);
}

PinnedMemory allocate_pinned(size_t bytes, const char* purpose) {
  void* pointer = nullptr;
  if (bytes) check(cudaHostAlloc(&pointer, bytes, cudaHostAllocMapped), "pinning the host's memory for", purpose);
  return PinnedMemory(pointer);
}

Stream create_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event create_event(unsigned flags) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

namespace {

void require_driver() {
  int version = 0, devices = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0)
    fail(MLCC_NO_DEVICE, "no NVIDIA driver was found: libcuda.so.1 could not be loaded");
  if (version / 1000 < CUDART_VERSION / 1000)
    fail(MLCC_NO_DEVICE, "the NVIDIA driver is too old: it supports CUDA %d.%d, and the model needs CUDA %d",
         version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error != cudaSuccess || devices == 0)
    fail(MLCC_NO_DEVICE, "no usable GPU was found: %s", cudaGetErrorString(error ? error : cudaErrorNoDevice));
}

int current_ordinal() {
  int ordinal;
  check(cudaGetDevice(&ordinal), "finding the current GPU");
  return ordinal;
}

int attribute(cudaDeviceAttr which) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, current_ordinal()), "querying the GPU");
  return value;
}

// Jetson Orin runs only its own machine code, which runs nowhere else.
bool is_tegra(int capability) { return capability == 87; }

// Other machine code also runs on the later GPUs of its generation, if they have the shared memory.
void require_architecture() {
  const int found = attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor);
  const int wanted = description.capability, shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const bool exact = description.exact_capability || is_tegra(wanted) || is_tegra(found);
  bool fits = exact ? found == wanted : found / 10 == wanted / 10 && found >= wanted;
  for (int i = 0; i < description.kernel_count; ++i) fits &= description.kernels[i].shared_bytes <= shared_bytes;
  if (!fits)
    fail(MLCC_WRONG_DEVICE, "the model was compiled for sm_%d, but this GPU is sm_%d: compile it with -t native",
         wanted, found);
}

// Fetched through the runtime, so that the library does not link against libcuda and loads without it.
template <class Function> void fetch(Function& function, const char* name) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult result;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, &result), "looking up", name);
  if (!address) fail(MLCC_NO_DEVICE, "the NVIDIA driver lacks %s", name);
  function = reinterpret_cast<Function>(address);
}

CUtensorMapDataType data_type(MapFormat format) {
  switch (format) {
    case MapFormat::Float16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case MapFormat::BFloat16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case MapFormat::TFloat32: return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;  // Rounds to nearest as it loads.
    case MapFormat::Float32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case MapFormat::Int8:
    case MapFormat::Float8: break;
  }
  return CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

int bytes_of(MapFormat format) {
  if (format == MapFormat::Int8 || format == MapFormat::Float8) return 1;
  return format == MapFormat::Float16 || format == MapFormat::BFloat16 ? 2 : 4;
}

}  // namespace

Device::Device() {
  require_driver();
  check(cudaFree(nullptr), "starting CUDA");  // Makes the primary context current, unless another one is.
  require_architecture();
  ordinal_ = current_ordinal();
  multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
  fetch(get_context_, "cuCtxGetCurrent");
  fetch(set_context_, "cuCtxSetCurrent");
  fetch(encode_tiled_, "cuTensorMapEncodeTiled");
  fetch(encode_im2col_, "cuTensorMapEncodeIm2col");
  fetch(explain_, "cuGetErrorString");
  if (get_context_(&context_) != CUDA_SUCCESS || !context_) fail(MLCC_CUDA_ERROR, "no CUDA context could be created");
}

ContextScope Device::enter() const {
  CUcontext current = nullptr;
  if (get_context_(&current) != CUDA_SUCCESS) fail(MLCC_CUDA_ERROR, "the current CUDA context could not be found");
  if (current && current != context_ && current_ordinal() == ordinal_)
    fail(MLCC_WRONG_CONTEXT, "the model was loaded in another CUDA context of this GPU than the current one: use the "
                             "same for loading and running (with PyCUDA, import pycuda.autoprimaryctx first)");
  return ContextScope(*this);
}

// If the context has been destroyed, it cannot be set, and the calls that follow fail with their own reasons.
ContextScope::ContextScope(const Device& device) noexcept {
  if (device.get_context_(&previous_) != CUDA_SUCCESS || previous_ == device.context_) return;
  if (device.set_context_(device.context_) == CUDA_SUCCESS) restore_ = device.set_context_;
}

ContextScope::~ContextScope() {
  if (restore_) restore_(previous_);
}

void Device::encode(const MapLayout& layout, char* base, CUtensorMap* map) const {
  const int element_bytes = bytes_of(layout.format);
  cuuint64_t byte_strides[MapLayout::MOST_AXES];
  for (int i = 0; i < MapLayout::MOST_AXES; ++i) byte_strides[i] = layout.strides[i] * element_bytes;
  void* address = base + layout.start * element_bytes;
  auto encode_with = [&](auto function, auto... box) {
    return function(map, data_type(layout.format), layout.rank, address, layout.shape, byte_strides, box...,
                    layout.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  const CUresult result = layout.is_im2col
                              ? encode_with(encode_im2col_, layout.lower, layout.upper, layout.box[0], layout.box[1])
                              : encode_with(encode_tiled_, layout.box);
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  explain_(result, &reason);
  fail(MLCC_CUDA_ERROR, "encoding a tensor map failed: %s (rank %d, extents %zu, %zu, ..., pitch %zu bytes, box %ux%u)",
       reason ? reason : "unknown error", layout.rank, size_t(layout.shape[0]), size_t(layout.shape[1]),
       size_t(byte_strides[0]), layout.box[0], layout.box[1]);
}

}  // namespace mlcc
