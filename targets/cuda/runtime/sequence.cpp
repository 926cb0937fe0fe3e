#include "sequence.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace mlcc {

// A tensor map cannot be empty, so an empty tensor's has extents of 1. No kernel uses what it would load.
MapLayout tiled_map(Place place, int64_t start, MapFormat format, Numbers shape, Numbers strides, Numbers box,
                    int swizzle_bytes) {
  MapLayout layout{};
  layout.place = place, layout.format = format, layout.rank = shape.size(), layout.swizzle_bytes = swizzle_bytes;
  layout.start = std::min(shape) > 0 ? start : 0;
  std::transform(shape.begin(), shape.end(), layout.shape, [](int64_t extent) { return std::max<int64_t>(extent, 1); });
  std::copy(strides.begin(), strides.end(), layout.strides);
  std::copy(box.begin(), box.end(), layout.box);
  std::fill_n(layout.steps, MapLayout::MOST_AXES, 1);
  return layout;
}

MapLayout im2col_map(Place place, int64_t start, MapFormat format, Numbers shape, Numbers strides, Numbers lower,
                     Numbers upper, Numbers steps, int channels, int pixels, int swizzle_bytes) {
  MapLayout layout = tiled_map(place, start, format, shape, strides, {channels, pixels}, swizzle_bytes);
  layout.is_im2col = true;
  std::copy(steps.begin(), steps.end(), layout.steps + 1);  // Axis 0 is the channels.
  if (std::min(shape) > 0) {
    std::copy(lower.begin(), lower.end(), layout.lower);
    std::copy(upper.begin(), upper.end(), layout.upper);
  }
  return layout;
}

namespace {

class Recorder final : public Launcher {
 public:
  explicit Recorder(const Device& device) : device_(device) {}

  void launch(int kernel, int64_t blocks, Order order, std::initializer_list<Place> buffers, Numbers sizes,
              std::initializer_list<MapLayout> maps) override {
    const int position = launches_++;
    const Prefetch prefetch = std::exchange(prefetch_, {});
    if (blocks <= 0) return;
    if (blocks > INT32_MAX)
      fail(MLCC_INVALID_ARGUMENT, "kernel %s needs too many blocks at these sizes", description.kernels[kernel].symbol);
    // The first kernel is fully ordered after the stream's earlier work, which may be a run on the same arena.
    const bool dependent = description.dependent_launch && !steps.empty();
    // A kernel is known to be independent only of the launch just before it, which may have been skipped.
    const bool overlaps = dependent && order == Order::OverlapsPrevious && steps.back().launch == position - 1;
    const std::vector<int> narrow_sizes(sizes.begin(), sizes.end());
    steps.push_back({position, kernel, unsigned(blocks), dependent, overlaps, maps, buffers, narrow_sizes, prefetch});
  }

  void prefetch(Place weights, int bytes) override { prefetch_ = {weights, bytes}; }
  int64_t multiprocessors() const override { return device_.multiprocessors(); }

  std::vector<Step> steps;

 private:
  const Device& device_;
  int launches_ = 0;
  Prefetch prefetch_;
};

// The port that a place is, or -1.
int port_of(Place place) {
  if (place.home == Home::Input) return place.position;
  return place.home == Home::Output ? description.info.input_count + place.position : -1;
}

// A kernel's one argument: the struct of its tensor maps, pointers, sizes, prefetch and overlap flag.
class Parameters {
 public:
  Parameters(const Model& model, const Step& step, const Addresses& addresses) {
    auto address = [&](Place place) {
      if (const int port = port_of(place); port >= 0) return static_cast<char*>(addresses.ports[port]);
      if (place.home == Home::Queues) return static_cast<char*>(addresses.queues->address(QueueMemory(place.position)));
      return (place.home == Home::Arena ? addresses.arena : model.weights()) + place.position;
    };
    const size_t rest = (step.buffers.size() + 1) * sizeof(void*) + (step.sizes.size() + 2) * sizeof(int);
    storage_.resize(step.maps.size() + rest / sizeof(CUtensorMap) + 1);
    CUtensorMap* map = storage_.data();
    for (const MapLayout& layout : step.maps) model.device().encode(layout, address(layout.place), map++);
    end_ = reinterpret_cast<char*>(map);
    for (Place place : step.buffers) append(address(place));
    append(address(step.prefetch.weights));
    for (int size : step.sizes) append(size);
    append(step.prefetch.bytes);
    append(int(step.overlaps_previous));
    argument_ = storage_.data();
  }

  void** arguments() { return &argument_; }

 private:
  template <class T> void append(T value) {
    std::memcpy(end_, &value, sizeof value);
    end_ += sizeof value;
  }

  std::vector<CUtensorMap> storage_;  // Whole maps give the alignment, and cover the struct's padding.
  char* end_;
  void* argument_;
};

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

std::vector<Step> record_steps(const Device& device, const int64_t* sizes) {
  Recorder recorder(device);
  recorder.steps.reserve(description.info.launch_count);
  description.launch_all(recorder, sizes);
  return std::move(recorder.steps);
}

void launch_step(const Model& model, const Step& step, const Addresses& addresses, cudaStream_t stream) {
  const KernelInfo& info = description.kernels[step.kernel];
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{dim3(step.blocks), dim3(info.threads), size_t(info.shared_bytes), stream, attributes, 0};
  auto add = [&](cudaLaunchAttributeID id) -> auto& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (step.dependent)
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (info.cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(info.cluster), 1, 1};
  if (addresses.queues) {  // Its blocks wait for each other, so they must all be resident, or none may start.
    add(cudaLaunchAttributeCooperative).cooperative = 1;
    config.gridDim = dim3(addresses.queues->blocks());
  }
  Parameters parameters(model, step, addresses);
  const void* kernel = model.kernel(step.kernel);
  check(cudaLaunchKernelExC(&config, kernel, parameters.arguments()), "launching kernel", info.symbol);
}

Replay::Replay(const Model& model, const std::vector<Step>& steps, size_t count, const Addresses& addresses,
               cudaStream_t idle_stream)
    : model_(model), steps_(steps), ports_(addresses.ports), users_(port_count()) {
  for (size_t index = 0; index < count; ++index)
    for (Place place : steps[index].buffers)  // A tensor map's buffer is always among them.
      if (const int port = port_of(place); port >= 0) users_[port].push_back(index);
  capture(count, addresses, idle_stream);
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph_.get(), 0), "instantiating a graph");
  executable_.reset(executable);
}

void Replay::capture(size_t count, const Addresses& addresses, cudaStream_t stream) {
  auto finish = [&] {
    cudaGraph_t graph = nullptr;
    const cudaError_t error = cudaStreamEndCapture(stream, &graph);
    graph_.reset(graph);
    return error;
  };
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  try {
    for (size_t index = 0; index < count; ++index) {
      launch_step(model_, steps_[index], addresses, stream);
      nodes_.push_back(last_captured_node(stream));
    }
  } catch (...) {
    finish();
    throw;
  }
  check(finish(), "capturing a graph");
}

void Replay::patch(const Addresses& addresses) {
  std::vector<size_t> stale;
  for (size_t port = 0; port < ports_.size(); ++port) {
    if (ports_[port] == addresses.ports[port]) continue;
    stale.insert(stale.end(), users_[port].begin(), users_[port].end());
    ports_[port] = nullptr;  // If patching fails half way, the next launch starts it again.
  }
  std::sort(stale.begin(), stale.end());
  stale.erase(std::unique(stale.begin(), stale.end()), stale.end());
  for (size_t index : stale) {
    const Step& step = steps_[index];
    const KernelInfo& info = description.kernels[step.kernel];
    Parameters parameters(model_, step, addresses);
    void* kernel = const_cast<void*>(model_.kernel(step.kernel));
    const cudaKernelNodeParams node{kernel, dim3(step.blocks), dim3(info.threads), unsigned(info.shared_bytes),
                                    parameters.arguments(), nullptr};
    check(cudaGraphExecKernelNodeSetParams(executable_.get(), nodes_[index], &node), "updating kernel", info.symbol);
  }
  ports_ = addresses.ports;
}

void Replay::launch(const Addresses& addresses, cudaStream_t stream) {
  if (addresses.ports != ports_) patch(addresses);
  check(cudaGraphLaunch(executable_.get(), stream), "launching the model's graph");
}

}  // namespace mlcc
