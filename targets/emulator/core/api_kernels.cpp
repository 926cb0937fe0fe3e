// Finding kernels, and launching them within the device's limits.
#include <algorithm>
#include <cstring>

#include "device.h"

namespace emulator {
namespace {

constexpr size_t MOST_PARAMETER_BYTES = 32764;

// Registers are not counted, as the emulator does not know how many a kernel needs.
int blocks_per_multiprocessor(int threads, size_t shared_bytes) {
  const bool data_center = options.compute_capability == 80 || (90 <= options.compute_capability &&
                                                                options.compute_capability < 110);
  const int by_threads = (data_center ? 64 : 48) / ((std::max(threads, 1) + 31) / 32);
  const int by_memory = (options.shared_bytes_per_block + SHARED_WINDOW_START) / (shared_bytes + SHARED_WINDOW_START);
  return std::min({by_threads, by_memory, data_center ? 32 : 16});
}

cudaError_t check_limits(const Kernel& kernel, const LaunchShape& shape) {
  auto refuse = [&](cudaError_t error, const std::string& cause) {
    return device().refuse(error, formatted("kernel %s: %s", kernel.name, cause.c_str()));
  };
  const auto &grid = shape.grid, &block = shape.block, &cluster = shape.cluster;
  if (!volume(grid) || grid.x >> 31 || grid.y >> 16 || grid.z >> 16)
    return refuse(cudaErrorInvalidConfiguration, formatted("a grid of %ux%ux%u blocks is empty, or beyond 2147483647x"
                                                           "65535x65535", grid.x, grid.y, grid.z));
  if (!volume(block) || volume(block) > uint64_t(kernel.most_threads) || block.z > 64)
    return refuse(cudaErrorInvalidConfiguration, formatted("a block of %ux%ux%u threads is empty, or beyond the limit "
                                                           "of %d", block.x, block.y, block.z, kernel.most_threads));
  if (shape.shared_bytes > size_t(kernel.most_shared_bytes))
    return refuse(cudaErrorInvalidValue, formatted("%zu bytes of shared memory are beyond its limit of %d",
                                                   shape.shared_bytes, kernel.most_shared_bytes));
  if (kernel.parameter_bytes > MOST_PARAMETER_BYTES)
    return refuse(cudaErrorInvalidValue, formatted("%zu bytes of parameters are too many", kernel.parameter_bytes));
  const uint64_t most_in_cluster = options.compute_capability >= 90 ? kernel.most_cluster_blocks : 1;
  if (!volume(cluster) || volume(cluster) > most_in_cluster || grid.x % cluster.x || grid.y % cluster.y ||
      grid.z % cluster.z)
    return refuse(cudaErrorInvalidClusterSize,
                  formatted("a cluster of %ux%ux%u must divide the grid, and have at most %d blocks", cluster.x,
                            cluster.y, cluster.z, int(most_in_cluster)));
  const uint64_t resident = options.multiprocessors * blocks_per_multiprocessor(volume(block), shape.shared_bytes);
  if (shape.cooperative && volume(grid) > resident)
    return refuse(cudaErrorCooperativeLaunchTooLarge,
                  formatted("a cooperative launch has more blocks than the %d that fit at once", int(resident)));
  return cudaSuccess;
}

LaunchShape shape_of(const cudaLaunchConfig_t& config) {
  LaunchShape shape{config.gridDim, config.blockDim, {}, config.dynamicSmemBytes};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& [id, value] = config.attrs[i];
    if (id == cudaLaunchAttributeCooperative) shape.cooperative = value.cooperative;
    if (id == cudaLaunchAttributeClusterDimension)
      shape.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    if (id == cudaLaunchAttributeProgrammaticStreamSerialization)
      shape.programmatic = value.programmaticStreamSerializationAllowed && options.compute_capability >= 90;
  }
  return shape;
}

}  // namespace

Kernel::Kernel(const char* name, void (*run)(const void*), size_t parameter_bytes, int most_threads)
    : name(name), run(run), parameter_bytes(parameter_bytes), most_threads(most_threads) {
  const Call call;
  device().kernels[name] = this;
}

cudaError_t bind_kernel(KernelOperation& operation, const void* handle, void** arguments) {
  if (!handle || !arguments) return device().refuse(cudaErrorInvalidValue, "a launch lacks its kernel or arguments");
  const Kernel& kernel = *static_cast<const Kernel*>(handle);
  if (cudaError_t error = check_limits(kernel, operation.shape)) return error;
  operation.kernel = &kernel;
  operation.parameters.resize(kernel.parameter_bytes / sizeof operation.parameters[0] + 1);
  std::memcpy(operation.parameters.data(), arguments[0], kernel.parameter_bytes);
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

// Every kernel is linked in already, so the image is not looked at.
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void*, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
  return *library = reinterpret_cast<cudaLibrary_t>(&device()), cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t) { return cudaSuccess; }

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t, const char* name) {
  const Call call;
  const auto found = device().kernels.find(name);
  if (found == device().kernels.end())
    return device().refuse(cudaErrorSymbolNotFound, formatted("there is no kernel named %s", name));
  return *kernel = reinterpret_cast<cudaKernel_t>(found->second), cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* handle, cudaFuncAttribute attribute, int value) {
  const Call call;
  Kernel& kernel = *static_cast<Kernel*>(const_cast<void*>(handle));
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) kernel.most_cluster_blocks = value ? 16 : 8;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value < 0 || value > options.shared_bytes_per_block)
    return device().refuse(cudaErrorInvalidValue,
                           formatted("kernel %s: %d bytes of shared memory are beyond the device's %d", kernel.name,
                                     value, options.shared_bytes_per_block));
  return kernel.most_shared_bytes = value, cudaSuccess;
}

cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, cudaFuncAttribute attribute, int value, int) {
  return cudaFuncSetAttribute(kernel, attribute, value);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads, size_t shared_bytes) {
  return *blocks = blocks_per_multiprocessor(threads, shared_bytes), cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const Call call;
  KernelOperation operation{nullptr, shape_of(*config), {}};
  if (cudaError_t error = bind_kernel(operation, kernel, arguments)) return error;
  return device().enqueue(std::move(operation), config->stream);
}
