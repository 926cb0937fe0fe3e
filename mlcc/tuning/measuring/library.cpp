// The tuner's hands on the GPU: memory, kernels from images, and graphs of launches to run and time.
//
// It knows no kernel in advance, so it is built once for each architecture. device.py is its only caller.
#include <cmath>
#include <cstring>
#include <vector>

#include "runtime/device.h"
#include "target.h"

using namespace mlcc;

// All that the runtime's Device asks of a model is which GPUs can run it.
const Description mlcc::description = {{}, CAPABILITY, EXACT_CAPABILITY};

namespace {

constexpr int PORTABLE_CLUSTER = 8;

struct Session {
  Device device;
  Stream stream = create_stream();
  std::vector<Event> events;

  cudaEvent_t record(size_t index) {
    if (index == events.size()) events.push_back(create_event(cudaEventDefault));
    check(cudaEventRecord(events[index].get(), stream.get()), "recording an event");
    return events[index].get();
  }
  void finish() { check(cudaStreamSynchronize(stream.get()), "running kernels"); }
};

Session* session;  // Never destroyed: at exit, the CUDA runtime may be gone first.
Failure last_failure;

// Null, or else what went wrong.
template <class Action> const char* attempt(Action action) {
  try {
    return action(), nullptr;
  } catch (const Failure& failure) {
    return (last_failure = failure).message;
  }
}

}  // namespace

struct Launch {
  const void* kernel;
  const char* parameters;
  int parameter_bytes, blocks, threads, shared_bytes, cluster, dependent;

  void enqueue(cudaStream_t stream) const {
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes), stream, attributes, 0};
    auto add = [&](cudaLaunchAttributeID id) -> auto& {
      attributes[config.numAttrs].id = id;
      return attributes[config.numAttrs++].val;
    };
    if (dependent) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(cluster), 1, 1};
    std::vector<CUtensorMap> aligned(parameter_bytes / sizeof(CUtensorMap) + 1);  // It covers the padding too.
    void* argument = std::memcpy(aligned.data(), parameters, parameter_bytes);
    check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
  }
};

#define EXPORT extern "C" __attribute__((visibility("default"))) const char*

EXPORT measure_open(size_t layout_bytes) {
  return attempt([&] {
    if (layout_bytes != sizeof(MapLayout)) fail(MLCC_INVALID_ARGUMENT, "device.py has an outdated copy of MapLayout");
    if (!session) session = new Session;
  });
}

// ---- Memory. Copies and fills are ordered with the kernels, and those that touch the host are waited for. ----

EXPORT measure_allocate(size_t bytes, void** pointer) {
  return attempt([&] { *pointer = allocate(bytes, "measuring").release(); });
}

EXPORT measure_free(void* pointer) {
  return attempt([&] { check(cudaFree(pointer), "freeing memory"); });
}

// Page-locked memory, which the GPU copies to several times faster. It replaces the earlier `*pointer`.
EXPORT measure_pin(size_t bytes, void** pointer) {
  return attempt([&] {
    if (*pointer) check(cudaFreeHost(*pointer), "freeing host memory");
    *pointer = nullptr;
    check(cudaMallocHost(pointer, bytes), "allocating host memory");
  });
}

EXPORT measure_copy(void* destination, const void* source, size_t bytes, size_t kind) {
  return attempt([&] {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyKind(kind), session->stream.get()), "copying");
    if (kind != cudaMemcpyDeviceToDevice) session->finish();
  });
}

EXPORT measure_fill(void* destination, size_t byte, size_t bytes) {
  return attempt([&] { check(cudaMemsetAsync(destination, byte, bytes, session->stream.get()), "filling memory"); });
}

// ---- Kernels. ----

EXPORT measure_load(const void* image, cudaLibrary_t* library) {
  return attempt([&] { check(cudaLibraryLoadData(library, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "loading"); });
}

EXPORT measure_unload(cudaLibrary_t library) {
  return attempt([&] { check(cudaLibraryUnload(library), "unloading kernels"); });
}

EXPORT measure_kernel(cudaLibrary_t library, const char* symbol, size_t shared_bytes, size_t cluster, cudaKernel_t* kernel) {
  return attempt([&] {
    check(cudaLibraryGetKernel(kernel, library, symbol), "finding kernel", symbol);
    const void* function = *kernel;
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "reserving memory");
    check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, 100), "dividing the cache");
    if (cluster > PORTABLE_CLUSTER)
      check(cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing the cluster");
  });
}

EXPORT measure_encode(const MapLayout* layout, char* base, void* encoded) {
  return attempt([&] {
    CUtensorMap map;
    session->device.encode(*layout, base, &map);
    std::memcpy(encoded, &map, sizeof map);
  });
}

// ---- Running and timing. ----

EXPORT measure_capture(const Launch* launches, size_t count, cudaGraphExec_t* executable) {
  return attempt([&] {
    const cudaStream_t stream = session->stream.get();
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
    const char* failed = attempt([&] {
      for (size_t i = 0; i < count; ++i) launches[i].enqueue(stream);
    });
    cudaGraph_t captured = nullptr;
    const cudaError_t error = cudaStreamEndCapture(stream, &captured);
    const Graph graph(captured);
    if (failed) throw last_failure;
    check(error, "capturing a graph");
    check(cudaGraphInstantiate(executable, graph.get(), 0), "instantiating a graph");
  });
}

EXPORT measure_destroy(cudaGraphExec_t executable) {
  return attempt([&] { check(cudaGraphExecDestroy(executable), "destroying a graph"); });
}

// Launches the graphs in order, and gives the microseconds of each: NaN on the emulator, which has no clock. All are
// enqueued before any is read, so that the GPU does not wait for the host. `flush` is overwritten before each.
EXPORT measure_time(const cudaGraphExec_t* graphs, size_t count, void* flush, size_t flush_bytes, double* times) {
  return attempt([&] {
    const cudaStream_t stream = session->stream.get();
    for (size_t i = 0; i < count; ++i) {
      if (flush_bytes) check(cudaMemsetAsync(flush, 0, flush_bytes, stream), "flushing the cache");
      session->record(2 * i);
      check(cudaGraphLaunch(graphs[i], stream), "launching a graph");
      session->record(2 * i + 1);
    }
    session->finish();
    for (size_t i = 0; i < count; ++i) {
      float milliseconds = NAN;
      if (!EMULATED)
        check(cudaEventElapsedTime(&milliseconds, session->events[2 * i].get(), session->events[2 * i + 1].get()), "timing");
      times[i] = milliseconds * 1000.0;
    }
  });
}
