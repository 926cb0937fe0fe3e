#include "arrays.h"

#include <map>
#include <mutex>
#include <optional>

namespace mlcc {
namespace {

struct Array {
  size_t bytes;
  Device device;  // A copy, since an array may outlive its model.
};

std::mutex mutex;
auto& arrays = *new std::map<uintptr_t, Array, std::greater<>>;  // Never destroyed: one may be freed at exit.

std::optional<Device> owner_of(const void* pointer) {
  const std::lock_guard lock(mutex);
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto below = arrays.lower_bound(address);
  if (below == arrays.end() || address - below->first > below->second.bytes) return std::nullopt;
  return below->second.device;
}

}  // namespace

void* allocate_array(const Device& device, size_t bytes) {
  const ContextScope scope = device.enter();
  DeviceMemory memory = allocate(bytes, "an array");

  const std::lock_guard lock(mutex);
  arrays.insert_or_assign(reinterpret_cast<uintptr_t>(memory.get()), Array{bytes, device});
  return memory.release();
}

void free_array(void* pointer) {
  std::optional<ContextScope> scope;
  if (const auto device = owner_of(pointer)) scope.emplace(*device);
  const DeviceMemory memory(pointer);

  const std::lock_guard lock(mutex);
  arrays.erase(reinterpret_cast<uintptr_t>(pointer));
}

void copy_array(void* destination, const void* source, size_t bytes, cudaStream_t stream) {
  auto device = owner_of(source);
  if (!device) device = owner_of(destination);
  std::optional<ContextScope> scope;
  if (device) scope.emplace(*device);

  if (bytes) check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "copying an array");
  check(cudaStreamSynchronize(stream), "copying an array");
}

}  // namespace mlcc
