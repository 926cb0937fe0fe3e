// Host code that lets a test drive the runtime API. Each call returns an error's text, or null.
#include <cuda.h>
#include <cuda_runtime.h>

#define TRY(call) \
  if (const int error = (call)) return cudaGetErrorString(cudaError_t(error))

namespace {

cudaStream_t stream() {
  static cudaStream_t created = [] {
    cudaStream_t stream;
    return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), stream;
  }();
  return created;
}

cudaGraph_t graph;
cudaGraphExec_t executable;

}  // namespace

extern "C" {

const char* launch(const char* name, const unsigned* grid, unsigned threads, unsigned shared_bytes, unsigned cluster,
                   int programmatic, int cooperative, void* parameters) {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  TRY(cudaLibraryLoadData(&library, nullptr, nullptr, nullptr, 0, nullptr, nullptr, 0));
  TRY(cudaLibraryGetKernel(&kernel, library, name));
  TRY(cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes, 0));
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeCooperative},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = programmatic;
  attributes[1].val.cooperative = cooperative;
  attributes[2].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{{grid[0], grid[1], grid[2]}, threads, shared_bytes, stream(), attributes, 3};
  TRY(cudaLaunchKernelExC(&config, kernel, &parameters));
  return nullptr;
}

const char* synchronize() {
  TRY(cudaStreamSynchronize(stream()));
  return nullptr;
}

const char* fill(void* destination, int value, unsigned bytes) {
  TRY(cudaMemsetAsync(destination, value, bytes, stream()));
  return nullptr;
}

const char* begin_graph() {
  TRY(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
  return nullptr;
}

const char* end_graph() {
  TRY(cudaStreamEndCapture(stream(), &graph));
  TRY(cudaGraphInstantiate(&executable, graph));
  return nullptr;
}

const char* patch_graph(unsigned index, const char* name, unsigned threads, void* parameters) {
  cudaGraphNode_t nodes[8];
  size_t count = 8;
  cudaKernel_t kernel;
  TRY(cudaGraphGetNodes(graph, nodes, &count));
  TRY(cudaLibraryGetKernel(&kernel, nullptr, name));
  const cudaKernelNodeParams node{kernel, 1, threads, 0, &parameters, nullptr};
  TRY(cudaGraphExecKernelNodeSetParams(executable, nodes[index], &node));
  return nullptr;
}

const char* launch_graph() {
  TRY(cudaGraphLaunch(executable, stream()));
  return nullptr;
}

// With corners, an im2col map, whose box is {channels, pixels}.
const char* encode(CUtensorMap* map, CUtensorMapDataType type, unsigned rank, void* address, const cuuint64_t* sizes,
                   const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                   CUtensorMapSwizzle swizzle, const int* lower, const int* upper) {
  constexpr auto PLAIN = CU_TENSOR_MAP_INTERLEAVE_NONE;
  constexpr auto PROMOTION = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  constexpr auto ZEROS = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  TRY(lower ? cuTensorMapEncodeIm2col(map, type, rank, address, sizes, strides, lower, upper, box[0], box[1], steps,
                                      PLAIN, swizzle, PROMOTION, ZEROS)
            : cuTensorMapEncodeTiled(map, type, rank, address, sizes, strides, box, steps, PLAIN, swizzle, PROMOTION,
                                     ZEROS));
  return nullptr;
}
}
