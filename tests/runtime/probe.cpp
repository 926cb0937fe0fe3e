// See probe.h. The clock that it gives to events ticks one microsecond for each launch.
#define PROBE_ITSELF
#include "probe.h"

#include <cuda.h>

#include <map>
#include <string>

extern "C" void mlcc_emulator_counters(uint64_t out[3]);

static std::string words, taken;
static std::map<cudaEvent_t, uint64_t> stamps;
static std::map<cudaEvent_t, cudaStream_t> recorded_in;
static std::string orders, grids;
static int capability = 0, spoiled_captures = 0;

// This one context belongs to a second GPU.
static bool is_on_second_gpu() {
  CUcontext current;
  cuCtxGetCurrent(&current);
  return current == reinterpret_cast<CUcontext>(2);
}

void probe_log(const char* word) { words += std::string(word) + (is_on_second_gpu() ? "@second " : " "); }

cudaError_t probe_current_device(int* ordinal) { return *ordinal = is_on_second_gpu(), cudaSuccess; }
cudaError_t probe_free(void* pointer) { return probe_log("free"), cudaFree(pointer); }

cudaError_t probe_wait(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  probe_log("wait");
  orders += std::to_string(uintptr_t(recorded_in[event])) + "<" + std::to_string(uintptr_t(stream)) + " ";
  return cudaStreamWaitEvent(stream, event, flags);
}

cudaError_t probe_launch(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const bool dependent = config->numAttrs && config->attrs[0].id == cudaLaunchAttributeProgrammaticStreamSerialization;
  probe_log(dependent ? "dependent" : "launch");
  grids += std::to_string(config->gridDim.x) + " ";
  return cudaLaunchKernelExC(config, kernel, arguments);
}

cudaError_t probe_record(cudaEvent_t event, cudaStream_t stream) {
  uint64_t counters[3];
  mlcc_emulator_counters(counters);
  stamps[event] = counters[0];
  recorded_in[event] = stream;
  return cudaEventRecord(event, stream);
}

cudaError_t probe_elapsed(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = (stamps[end] - stamps[start]) / 1000.f, cudaSuccess;
}

cudaError_t probe_attribute(int* value, cudaDeviceAttr attribute, int) {
  if (capability && attribute == cudaDevAttrComputeCapabilityMajor) return *value = capability / 10, cudaSuccess;
  if (capability && attribute == cudaDevAttrComputeCapabilityMinor) return *value = capability % 10, cudaSuccess;
  return cudaDeviceGetAttribute(value, attribute, 0);
}

cudaError_t probe_end_capture(cudaStream_t stream, cudaGraph_t* graph) {
  const cudaError_t error = cudaStreamEndCapture(stream, graph);
  return spoiled_captures > 0 && spoiled_captures-- ? cudaErrorStreamCaptureInvalidated : error;
}

extern "C" {

const char* probe_take_log() { return taken = words, words.clear(), taken.c_str(); }
const char* probe_take_grids() { return taken = grids, grids.clear(), taken.c_str(); }
// Each wait between streams, as "earlier<later".
const char* probe_take_orders() { return taken = orders, orders.clear(), taken.c_str(); }
void probe_set_capability(int value) { capability = value; }
void probe_spoil_captures(int count) { spoiled_captures = count; }
void probe_begin_capture(cudaStream_t stream) { cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal); }

void probe_end_capture_and_launch(cudaStream_t stream) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);
  cudaGraphLaunch(executable, stream);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
}

CUcontext probe_swap_context(CUcontext context) {
  CUcontext previous;
  cuCtxGetCurrent(&previous);
  cuCtxSetCurrent(context);
  return previous;
}
}
