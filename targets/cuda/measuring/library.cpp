// What the tuner needs of the GPU: memory, kernels from images, and graphs of launches to run and time.
//
// It launches through the runtime's own launcher. It knows no kernel in advance, so it is built once for each
// architecture. device.py is its only caller.
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/launch.h"
#include "target.h"

using namespace mlcc;

// All that the runtime's Device asks of a model is which GPUs can run it.
const Description mlcc::description = {{}, CAPABILITY, EXACT_CAPABILITY};

namespace {

struct Session {
  Device device;
  Stream stream = create_stream();
  std::vector<Event> events;
  std::unique_ptr<const Cublas> cublas;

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

// A list comes as its length, and then its items.
Numbers numbers(const int64_t* list) { return Numbers(list + 1, list[0]); }

struct NamedKernel {
  std::string symbol;
  std::unique_ptr<Kernel> kernel;
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) const char*

EXPORT measure_open() {
  return attempt([&] {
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
  return attempt([&] { *library = load_kernels(image, "candidates").release(); });
}

EXPORT measure_unload(cudaLibrary_t library) {
  return attempt([&] { check(cudaLibraryUnload(library), "unloading kernels"); });
}

EXPORT measure_kernel(cudaLibrary_t library, const char* symbol, size_t threads, size_t shared_bytes, size_t cluster,
                      const int64_t* layout, NamedKernel** result) {
  return attempt([&] {
    auto named = std::make_unique<NamedKernel>(NamedKernel{symbol});
    KernelInfo info{named->symbol.c_str(), int(threads), int(shared_bytes), int(cluster)};
    const std::vector<int> offsets(numbers(layout).begin(), numbers(layout).end());
    std::memcpy(&info.parameters, offsets.data(), sizeof info.parameters);
    named->kernel = std::make_unique<Kernel>(library, info);
    *result = named.release();
  });
}

EXPORT measure_drop_kernel(NamedKernel* kernel) { return delete kernel, nullptr; }

EXPORT measure_call(const NamedKernel* named, size_t blocks, size_t overlaps_previous, const int64_t* buffers,
                    const int64_t* sizes, char* prefetch, size_t prefetch_bytes, KernelCall** result) {
  KernelCall& call = *(*result = new KernelCall{named->kernel.get(), unsigned(blocks)});
  for (int64_t address : numbers(buffers)) call.buffers.push_back(reinterpret_cast<char*>(address));
  call.sizes.assign(numbers(sizes).begin(), numbers(sizes).end());
  call.prefetch = prefetch;
  call.prefetch_bytes = prefetch_bytes;
  call.overlaps_previous = overlaps_previous;
  return nullptr;
}

EXPORT measure_add_map(KernelCall* call, size_t buffer, size_t start, const char* format, const int64_t* shape,
                       const int64_t* strides, const int64_t* box, const int64_t* lower, const int64_t* upper,
                       const int64_t* steps) {
  static const std::map<std::string, MapFormat> formats = {
      {"Float16", MapFormat::Float16}, {"BFloat16", MapFormat::BFloat16}, {"TFloat32", MapFormat::TFloat32},
      {"Float32", MapFormat::Float32}, {"Int8", MapFormat::Int8},         {"Float8", MapFormat::Float8}};
  return attempt([&] {
    const MapLayout layout = tensor_map({}, start, formats.at(format), numbers(shape), numbers(strides), numbers(box),
                                        numbers(lower), numbers(upper), numbers(steps));
    session->device.encode(layout, call->buffers[buffer], &call->maps.emplace_back());
  });
}

EXPORT measure_offload(KernelCall* call, const int64_t* product) {
  return attempt([&] {
    if (!session->cublas) session->cublas = open_cublas();
    call->product.assign(numbers(product).begin(), numbers(product).end());
    call->cublas = session->cublas.get();
  });
}

EXPORT measure_drop_call(KernelCall* call) { return delete call, nullptr; }

// ---- Running and timing. ----

EXPORT measure_capture(const int64_t* calls, size_t dependent_launch, cudaGraphExec_t* executable) {
  return attempt([&] {
    const cudaStream_t stream = session->stream.get();
    const Graph graph = capture(stream, [&] {
      bool follows_ours = false;
      for (int64_t handle : numbers(calls)) {
        KernelCall& call = *reinterpret_cast<KernelCall*>(handle);
        call.dependent = std::exchange(follows_ours, call.product.empty()) && call.product.empty() && dependent_launch;
        call.enqueue(stream);
      }
    });
    *executable = instantiate(graph).release();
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
