#include "queues.h"

#include <algorithm>

namespace mlcc {
namespace {

constexpr size_t COUNTER_BYTES = 128;

// The host only moves these. mlcc/megakernel.cuh says what is in them.
struct TileTask {
  char bytes[128];
};

template <class T> std::vector<T> download(const char* source, size_t count, cudaStream_t stream) {
  std::vector<T> items(count);
  check(cudaMemcpyAsync(items.data(), source, count * sizeof(T), cudaMemcpyDeviceToHost, stream), "reading the tasks");
  check(cudaStreamSynchronize(stream), "reading the tasks");
  return items;
}

template <class T> DeviceMemory upload(const std::vector<T>& items, const char* what, cudaStream_t stream) {
  DeviceMemory memory = allocate(items.size() * sizeof(T), what);
  if (!items.empty())
    check(cudaMemcpyAsync(memory.get(), items.data(), items.size() * sizeof(T), cudaMemcpyHostToDevice, stream),
          "copying", what);
  check(cudaStreamSynchronize(stream), "copying", what);
  return memory;
}

std::vector<CUtensorMap> encode_fixed_maps(const Model& model, char* arena) {
  std::vector<MapLayout> layouts(description.megakernel->fixed_map_count);
  description.megakernel->fixed_maps(layouts.data());
  std::vector<CUtensorMap> maps(layouts.size());
  for (size_t i = 0; i < maps.size(); ++i) {
    const Place place = layouts[i].place;
    model.device().encode(layouts[i], (place.home == Home::Arena ? arena : model.weights()) + place.position, &maps[i]);
  }
  return maps;
}

void* allocate_flag() {
  void* flag = nullptr;
  check(cudaHostAlloc(&flag, sizeof(uint32_t), cudaHostAllocMapped), "allocating the megakernel's error flag");
  *static_cast<uint32_t*>(flag) = 0;
  return flag;
}

}  // namespace

Queues::Queues(const Model& model, char* arena, cudaStream_t stream)
    : blocks_(std::min(description.megakernel->queue_count, model.device().multiprocessors())),
      tasks_(deal_tasks(model, stream)),
      counters_(upload(std::vector<char>(description.megakernel->counter_count * COUNTER_BYTES), "the counters", stream)),
      maps_(upload(encode_fixed_maps(model, arena), "the tensor maps", stream)),
      failure_(allocate_flag()) {}

// On a card with fewer multiprocessors, a block takes several queues. Their tasks keep the table's order, in which
// each comes after all that it waits for, so the first unfinished task can always run.
DeviceMemory Queues::deal_tasks(const Model& model, cudaStream_t stream) const {
  const MegakernelInfo& info = *description.megakernel;
  const auto tasks = download<TileTask>(model.weights() + info.tasks_offset, info.task_count, stream);
  const auto queues = download<int32_t>(model.weights() + info.queues_offset, info.task_count, stream);
  std::vector<size_t> lengths(blocks_);
  std::vector<TileTask> dealt(2 * blocks_);
  for (size_t i = 0; i < tasks.size(); ++i) {
    const size_t block = queues[i] % blocks_, step = lengths[block]++;
    dealt.resize(std::max(dealt.size(), (step + 3) * blocks_));
    dealt[step * blocks_ + block] = tasks[i];
  }
  return upload(dealt, "the tasks", stream);
}

void* Queues::address(QueueMemory which) const {
  switch (which) {
    case QueueMemory::Tasks: return tasks_.get();
    case QueueMemory::Counters: return counters_.get();
    case QueueMemory::Maps: return maps_.get();
    default: return failure_.get();  // With unified addressing, the device uses the host's address.
  }
}

void Queues::check_waits() {
  volatile uint32_t& failure = *static_cast<uint32_t*>(failure_.get());
  if (!failure) return;
  failure = 0;
  fail(MLCC_CUDA_ERROR, "a task of the megakernel gave up waiting for its inputs, so that run's outputs are wrong: run "
                        "it again, or compile the model with --no-megakernel");
}

}  // namespace mlcc
