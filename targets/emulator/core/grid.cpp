#include "grid.h"

#include <sched.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <thread>

namespace emulator {
namespace {

// A launch that has run for this long is worth starting more host threads for.
constexpr std::chrono::microseconds SOLO_TIME{500};

void unravel(uint64_t linear, dim3 size, unsigned* index) {
  index[0] = linear % size.x, index[1] = linear / size.x % size.y, index[2] = linear / size.x / size.y;
}

dim3 clusters_in_grid(const LaunchShape& shape) {
  return {shape.grid.x / shape.cluster.x, shape.grid.y / shape.cluster.y, shape.grid.z / shape.cluster.z};
}

void lay_out_block(Worker& worker, Block& block) {
  const LaunchShape& shape = worker.launch->shape;
  block.storage.resize(std::max(block.storage.size(), shape.shared_bytes / 1024 + 1));
  block.shared = block.storage.data()->bytes, block.shared_bytes = shape.shared_bytes;
  block.threads.resize(volume(shape.block));
  block.warps.resize((block.threads.size() + 31) / 32);
  for (size_t i = 0; i < block.threads.size(); ++i) {
    Thread& thread = block.threads[i];
    thread.warp = &block.warps[i / 32], thread.block = &block, thread.worker = &worker, thread.lane = i % 32;
    unravel(i, shape.block, thread.index);
  }
}

void prepare_worker(Worker& worker, Launch& launch, size_t resident_clusters) {
  worker.launch = &launch;
  worker.stacks.recycle();
  worker.idle_fibers.clear();
  worker.multiply_adds = worker.wgmma_multiply_adds = 0;
  worker.clusters.resize(resident_clusters);
  for (Cluster& cluster : worker.clusters) {
    cluster.blocks.resize(volume(launch.shape.cluster));
    for (Block& block : cluster.blocks) {
      block.cluster = &cluster, block.rank = &block - cluster.blocks.data();
      lay_out_block(worker, block);
    }
  }
}

void reset_block(Block& block) {
  if (options.strict) std::memset(block.shared, POISON, block.shared_bytes);
  block.live_warps = block.warps.size();
  for (int i = 0; i < block.live_warps; ++i) {
    const int lanes = std::min<int>(32, block.threads.size() - 32 * i);
    block.warps[i] = {&block.threads[32 * i], i, ALL_LANES >> (32 - lanes), 0, 0, 0, false};
  }
  std::fill(std::begin(block.barriers), std::end(block.barriers), BlockBarrier{});
  std::fill(std::begin(block.warps_at_wgmma_wait), std::end(block.warps_at_wgmma_wait), 0);
  block.mbarriers.clear();
  block.waited = block.triggered_unordered = false;
}

void place_cluster(Cluster& cluster, const LaunchShape& shape, uint64_t number) {
  cluster.live_threads = volume(shape.cluster) * volume(shape.block);
  cluster.arrived_threads = cluster.generation = 0;
  cluster.open_ordered = cluster.ordered = false;
  unsigned position[3];
  unravel(number, clusters_in_grid(shape), position);
  for (Block& block : cluster.blocks) {
    unravel(block.rank, shape.cluster, block.index);
    block.index[0] += position[0] * shape.cluster.x;
    block.index[1] += position[1] * shape.cluster.y;
    block.index[2] += position[2] * shape.cluster.z;
    reset_block(block);
  }
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

// Hands a launch's clusters to the workers that ask.
class Dispatcher {
 public:
  explicit Dispatcher(Launch& launch) : launch_(launch), count_(volume(clusters_in_grid(launch.shape))) {
    if (!options.strict) return;
    order_.resize(count_);
    std::iota(order_.begin(), order_.end(), 0);
    for (uint64_t i = count_; i > 1; --i) std::swap(order_[i - 1], order_[launch.random.below(i)]);
  }

  uint64_t remaining() const { return launch_.error ? 0 : count_ - std::min(count_, next_.load()); }

  // Runs clusters until there are none left, calling `between` after each.
  template <class Between> void work(Worker& worker, Between between) {
    try {
      prepare_worker(worker, launch_, launch_.shape.cooperative ? count_ : 1);
      while (!launch_.error && fill(worker)) run_clusters(worker), between();
      launch_.multiply_adds += worker.multiply_adds, launch_.wgmma_multiply_adds += worker.wgmma_multiply_adds;
    } catch (const std::exception& error) {
      if (cudaError_t none = cudaSuccess; launch_.error.compare_exchange_strong(none, cudaErrorMemoryAllocation))
        std::snprintf(launch_.fault, sizeof launch_.fault, "the host ran out of resources: %s", error.what());
    }
  }

 private:
  bool fill(Worker& worker) {
    for (Cluster& cluster : worker.clusters) {
      const uint64_t number = next_++;
      if (number >= count_) return false;
      place_cluster(cluster, launch_.shape, order_.empty() ? number : order_[number]);
    }
    return true;
  }

  Launch& launch_;
  const uint64_t count_;
  std::atomic<uint64_t> next_{0};
  std::vector<uint64_t> order_;
};

}  // namespace

void run_grid(Launch& launch, Workers& workers) {
  auto worker = [&](size_t index) {
    if (index == workers.size()) workers.push_back(std::make_unique<Worker>());
    return workers[index].get();
  };
  Dispatcher dispatcher(launch);
  std::vector<std::thread> helpers;
  bool may_start_helpers = !options.strict;
  const auto start = std::chrono::steady_clock::now();

  strict_kernel_running = options.strict;
  dispatcher.work(*worker(0), [&] {
    if (!may_start_helpers || std::chrono::steady_clock::now() - start < SOLO_TIME) return;
    may_start_helpers = false;
    const uint64_t wanted = std::min<uint64_t>(usable_cores(), dispatcher.remaining());
    for (size_t i = 1; i < wanted; ++i) helpers.emplace_back([&, own = worker(i)] { dispatcher.work(*own, [] {}); });
  });
  for (std::thread& helper : helpers) helper.join();
  strict_kernel_running = false;
  if (launch.error) workers.clear();  // Their threads were abandoned midway.
}

}  // namespace emulator
