#include "sequence.h"

#include <algorithm>
#include <utility>

namespace mlcc {

namespace {

constexpr size_t LONG_STRETCH = 512;  // Launches. The GPU should not idle while the host lists a whole loop.

class Recorder final : public Launcher {
 public:
  Recorder(const Device& device, IssueStretch issue, ReadSize read, Transfers* transfers)
      : device_(device), issue_(std::move(issue)), read_(std::move(read)), transfers_(transfers) {}

  void go_to(int position) override {
    if (issue_ && position < seen_ && launches.size() >= LONG_STRETCH) end_stretch();
    seen_ = position;
  }

  int64_t read(Place place) override {
    end_stretch();
    return read_(place);
  }

  // A stretch's first launch does not start early, so it reads no weights that are still on their way.
  Transfers& aside() override {
    end_stretch();
    return *transfers_;
  }

  void end_stretch() {
    if (!launches.empty()) issue_(std::exchange(launches, {}));
  }

  void launch(int kernel, int64_t blocks, Order order, std::initializer_list<Place> buffers, Numbers sizes,
              std::initializer_list<MapLayout> maps) override {
    const int position = seen_++;
    const Prefetch prefetch = std::exchange(prefetch_, {});
    const std::vector<int64_t> product = std::exchange(product_, {});
    if (blocks <= 0) return;
    if (blocks > INT32_MAX)
      fail(MLCC_INVALID_ARGUMENT, "kernel %s needs too many blocks at these sizes", description.kernels[kernel].symbol);
    // The first kernel is fully ordered after the stream's earlier work, which may be a run on the same arena.
    // So are a library's kernels, and whatever follows them.
    const bool follows_ours = !launches.empty() && launches.back().product.empty();
    const bool dependent = description.dependent_launch && follows_ours && product.empty();
    // A kernel is known to be independent only of the launch just before it, which may have been skipped.
    const bool overlaps = dependent && order == Order::OverlapsPrevious && launches.back().position == position - 1;
    const std::vector<int> narrow_sizes(sizes.begin(), sizes.end());
    launches.push_back(
        {position, kernel, unsigned(blocks), dependent, overlaps, maps, buffers, narrow_sizes, prefetch, product});
  }

  void prefetch(Place weights, int bytes) override { prefetch_ = {weights, bytes}; }
  void offload(Numbers product) override { product_.assign(product.begin(), product.end()); }
  int64_t multiprocessors() const override { return device_.multiprocessors(); }

  std::vector<Launch> launches;

 private:
  const Device& device_;
  IssueStretch issue_;
  ReadSize read_;
  Transfers* transfers_;
  int seen_ = 0;
  Prefetch prefetch_;
  std::vector<int64_t> product_;
};

// The port that a place is, or -1.
int port_of(Place place) {
  if (place.home == Home::Input) return place.position;
  return place.home == Home::Output ? description.info.input_count + place.position : -1;
}

cudaGraphNode_t last_captured_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "capturing a graph");
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated, "capturing a graph");
  if (count != 1) fail(MLCC_CUDA_ERROR, "capturing a launch left %zu open graph nodes, and not one", count);
  return nodes[0];
}

}  // namespace

std::vector<Launch> record_launches(const Device& device, std::vector<int64_t> sizes) {
  Recorder recorder(device, nullptr, nullptr, nullptr);
  recorder.launches.reserve(description.info.launch_count);
  description.launch_all(recorder, sizes.data());
  return std::move(recorder.launches);
}

void take_steps(const Device& device, int64_t* sizes, const IssueStretch& issue, const ReadSize& read,
                Transfers* transfers) {
  Recorder recorder(device, issue, read, transfers);
  description.launch_all(recorder, sizes);
  recorder.end_stretch();
}

// A launch's tensor maps follow from its kernel, places and sizes.
std::vector<int64_t> fingerprint(const std::vector<Launch>& launches) {
  std::vector<int64_t> numbers;
  for (const Launch& launch : launches) {
    numbers.insert(numbers.end(), {launch.position, launch.kernel, launch.blocks});
    numbers.insert(numbers.end(), launch.sizes.begin(), launch.sizes.end());
    for (Place place : launch.buffers) numbers.push_back(place.position);
  }
  return numbers;
}

std::vector<int64_t> outline(const std::vector<Launch>& launches) {
  std::vector<int64_t> numbers;
  for (const Launch& launch : launches) numbers.insert(numbers.end(), {launch.position, launch.kernel});
  return numbers;
}

char* address_of(const Model& model, Place place, const Addresses& addresses) {
  switch (place.home) {
    case Home::Arena: return addresses.arena + place.position;
    case Home::Weights: return model.weights() + place.position;
    case Home::HostArena: return addresses.host_arena + place.position;
    case Home::HostWeights: return model.host_weights() + place.position;
    case Home::Queues: return static_cast<char*>(addresses.queues->address(QueueMemory(place.position)));
    default: return static_cast<char*>(addresses.ports[port_of(place)]);
  }
}

KernelCall resolve(const Model& model, const Launch& launch, const Addresses& addresses) {
  auto address = [&](Place place) { return address_of(model, place, addresses); };
  KernelCall call{&model.kernel(launch.kernel), addresses.queues ? addresses.queues->blocks() : launch.blocks};
  for (const MapLayout& layout : launch.maps)
    model.device().encode(layout, address(layout.place), &call.maps.emplace_back());
  for (Place place : launch.buffers) call.buffers.push_back(address(place));
  call.sizes = launch.sizes;
  call.prefetch = address(launch.prefetch.weights);
  call.prefetch_bytes = launch.prefetch.bytes;
  call.dependent = launch.dependent;
  call.overlaps_previous = launch.overlaps_previous;
  call.cooperative = addresses.queues != nullptr;
  call.product = launch.product;
  call.cublas = model.cublas();
  return call;
}

Replay::Replay(const Model& model, const std::vector<Launch>& launches, size_t count, const Addresses& addresses,
               cudaStream_t idle_stream)
    : model_(model), launches_(launches), idle_stream_(idle_stream), ports_(addresses.ports), users_(port_count()) {
  for (size_t index = 0; index < count; ++index)
    for (Place place : launches[index].buffers)  // A tensor map's buffer is always among them.
      if (const int port = port_of(place); port >= 0) users_[port].push_back(index);
  record(count, addresses);
}

void Replay::record(size_t count, const Addresses& addresses) {
  std::vector<cudaGraphNode_t> nodes;
  Graph graph = capture(idle_stream_, [&] {
    for (size_t index = 0; index < count; ++index) {
      resolve(model_, launches_[index], addresses).enqueue(idle_stream_);
      nodes.push_back(launches_[index].product.empty() ? last_captured_node(idle_stream_) : nullptr);
    }
  });
  executable_ = instantiate(graph);
  graph_ = std::move(graph);
  nodes_ = std::move(nodes);
}

void Replay::mark_changed(const std::vector<Launch>& earlier) {
  auto same_place = [](Place a, Place b) { return a.position == b.position; };
  for (size_t index = 0; index < nodes_.size(); ++index) {
    const Launch &now = launches_[index], &then = earlier[index];
    const bool same_buffers = std::equal(now.buffers.begin(), now.buffers.end(), then.buffers.begin(), same_place);
    if (now.blocks != then.blocks || now.sizes != then.sizes || !same_buffers) stale_.push_back(index);
  }
}

// If it fails half way, the next launch starts it again.
void Replay::patch(const Addresses& addresses) {
  for (size_t port = 0; port < ports_.size(); ++port)
    if (ports_[port] != addresses.ports[port]) stale_.insert(stale_.end(), users_[port].begin(), users_[port].end());
  ports_ = addresses.ports;

  std::sort(stale_.begin(), stale_.end());
  stale_.erase(std::unique(stale_.begin(), stale_.end()), stale_.end());
  if (std::all_of(stale_.begin(), stale_.end(), [&](size_t index) { return nodes_[index]; }))
    for (size_t index : stale_) resolve(model_, launches_[index], addresses).update(executable_.get(), nodes_[index]);
  else
    record(nodes_.size(), addresses);  // Only a library knows its kernels' arguments.
  stale_.clear();
}

void Replay::launch(const Addresses& addresses, cudaStream_t stream) {
  if (addresses.ports != ports_ || !stale_.empty()) patch(addresses);
  check(cudaGraphLaunch(executable_.get(), stream), "launching the model's graph");
}

}  // namespace mlcc
