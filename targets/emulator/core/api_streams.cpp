// Streams, events and graphs. A graph replays its nodes in the order in which they were captured.
#include <algorithm>
#include <deque>

#include "device.h"

using namespace emulator;

struct CUgraphNode_st {
  Operation operation;
  cudaStream_t stream;
  uint64_t id;
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  uint64_t id;
};
struct CUgraphExec_st {
  std::deque<CUgraphNode_st> nodes;
};
struct CUstream_st {};
struct CUevent_st {
  uint64_t capture_id = 0;  // of the graph in which it was last recorded
  Progress progress;
};

namespace {

struct Capture {
  cudaGraph_t graph;
  cudaGraphNode_t last_node;
};

// Keyed by handle, so that any value a caller passes serves as a stream.
std::map<cudaStream_t, Capture> captures;
std::set<cudaGraphNode_t> live_nodes;
uint64_t last_id = 0;

Capture* capture_of(cudaStream_t stream) {
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : &found->second;
}

cudaError_t check_node(cudaGraphNode_t node) {
  if (live_nodes.count(node)) return cudaSuccess;
  return device().refuse(cudaErrorInvalidValue, "the node's graph has been destroyed");
}

}  // namespace

bool emulator::capture(Operation& operation, cudaStream_t stream) {
  Capture* capture = capture_of(stream);
  if (!capture) return false;
  capture->graph->nodes.push_back({std::move(operation), stream, ++last_id});
  live_nodes.insert(capture->last_node = &capture->graph->nodes.back());
  return true;
}

// ---- Streams and events -------------------------------------------------------------------------

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = new CUstream_st, cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call;
  captures.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Call call;
  if (!capture_of(stream)) return cudaDeviceSynchronize();
  return device().refuse(cudaErrorStreamCaptureUnsupported, "a stream cannot be synchronised while it is capturing");
}

// Waiting for an event that was recorded in a capture draws the stream into that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Call call;
  for (const auto& [other, capture] : captures)
    if (capture.graph->id == event->capture_id) return captures.emplace(stream, capture), cudaSuccess;
  device().late_copies.wait(stream, event->progress);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Call call;
  const Capture* capture = capture_of(stream);
  event->capture_id = capture ? capture->graph->id : 0;
  event->progress = device().late_copies.progress(stream);
  return device().fault;
}

cudaError_t cudaEventQuery(cudaEvent_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t) {
  const Call call;
  return device().refuse(cudaErrorNotSupported, "the emulator is not a source of timings");
}

// ---- Capture ------------------------------------------------------------------------------------

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const Call call;
  if (!stream || stream == cudaStreamLegacy)
    return device().refuse(cudaErrorStreamCaptureUnsupported, "the default stream cannot capture");
  if (capture_of(stream)) return device().refuse(cudaErrorIllegalState, "the stream is capturing already");
  captures[stream] = {new CUgraph_st{{}, ++last_id}, nullptr};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Call call;
  *graph = nullptr;
  if (!capture_of(stream)) return device().refuse(cudaErrorIllegalState, "the stream is not capturing");
  *graph = capture_of(stream)->graph;
  for (auto entry = captures.begin(); entry != captures.end();)
    entry = entry->second.graph == *graph ? captures.erase(entry) : std::next(entry);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  const Call call;
  const Capture* capture = capture_of(stream);
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (!capture) return cudaSuccess;
  if (id) *id = capture->graph->id;
  if (graph) *graph = capture->graph;
  if (dependencies) *dependencies = &capture->last_node;
  if (edges) *edges = nullptr;
  if (dependency_count) *dependency_count = capture->last_node != nullptr;
  return cudaSuccess;
}

// ---- Graphs -------------------------------------------------------------------------------------

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  const Call call;
  const size_t size = graph->nodes.size();
  for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = i < size ? &graph->nodes[i] : nullptr;
  *count = nodes ? std::min(*count, size) : size;
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  const Call call;
  if (cudaError_t error = check_node(node)) return error;
  return *type = cudaGraphNodeType(node->operation.index()), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const Call call;
  if (!graph) return device().refuse(cudaErrorInvalidValue, "the graph is null");
  for (CUgraphNode_st& node : graph->nodes) live_nodes.erase(&node);
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  const Call call;
  if (!graph) return device().refuse(cudaErrorInvalidValue, "the graph is null");
  return *executable = new CUgraphExec_st{graph->nodes}, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* parameters) {
  const Call call;
  if (cudaError_t error = check_node(node)) return error;
  auto& nodes = executable->nodes;
  const auto own = std::find_if(nodes.begin(), nodes.end(), [&](const auto& other) { return other.id == node->id; });
  auto* operation = own == nodes.end() ? nullptr : std::get_if<KernelOperation>(&own->operation);
  if (!operation) return device().refuse(cudaErrorInvalidValue, "the node is not one of this graph's kernels");
  KernelOperation updated = *operation;
  updated.shape.grid = parameters->gridDim, updated.shape.block = parameters->blockDim;
  updated.shape.shared_bytes = parameters->sharedMemBytes;
  if (cudaError_t error = bind_kernel(updated, parameters->func, parameters->kernelParams)) return error;
  return *operation = std::move(updated), cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Call call;
  if (capture_of(stream))
    return device().refuse(cudaErrorStreamCaptureUnsupported, "a graph cannot be launched into a capturing stream");
  device().memory.forget_launches();  // Dependent launch reaches neither into a graph nor out of one.
  for (const CUgraphNode_st& node : executable->nodes) device().run(node.operation, node.stream);
  return cudaDeviceSynchronize();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
