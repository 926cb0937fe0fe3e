#include "launch.h"

#include <algorithm>
#include <cstring>

namespace mlcc {

// A tensor map cannot be empty, so an empty tensor's has extents of 1. No kernel uses what it would load.
MapLayout tensor_map(Place place, int64_t start, MapFormat format, Numbers shape, Numbers strides, Numbers box,
                     Numbers lower, Numbers upper, Numbers steps) {
  MapLayout layout{};
  layout.place = place, layout.format = format, layout.rank = shape.size(), layout.is_im2col = lower.size() > 0;
  std::transform(shape.begin(), shape.end(), layout.shape, [](int64_t extent) { return std::max<int64_t>(extent, 1); });
  std::copy(strides.begin(), strides.end(), layout.strides);
  std::copy(box.begin(), box.end(), layout.box);
  std::fill_n(layout.steps, MapLayout::MOST_AXES, 1);
  std::copy(steps.begin(), steps.end(), layout.steps + 1);  // Axis 0 is the channels.
  if (*std::min_element(shape.begin(), shape.end()) > 0) {
    layout.start = start;
    std::copy(lower.begin(), lower.end(), layout.lower);
    std::copy(upper.begin(), upper.end(), layout.upper);
  }
  return layout;
}

namespace {

constexpr int PORTABLE_CLUSTER = 8;

// A kernel's one argument, laid out as its KernelInfo says.
class Parameters {
 public:
  explicit Parameters(const KernelCall& call) {
    const ParameterLayout& at = call.kernel->info.parameters;
    storage_.resize(at.bytes / sizeof(CUtensorMap) + 1);
    argument_ = storage_.data();

    const int overlaps_previous = call.dependent && call.overlaps_previous;
    write(at.maps, call.maps.data(), call.maps.size());
    write(at.buffers, call.buffers.data(), call.buffers.size());
    write(at.prefetch, &call.prefetch);
    write(at.sizes, call.sizes.data(), call.sizes.size());
    write(at.prefetch_bytes, &call.prefetch_bytes);
    write(at.overlaps_previous, &overlaps_previous);
  }

  void** arguments() { return &argument_; }

 private:
  template <class T> void write(int offset, const T* values, size_t count = 1) {
    if (count) std::memcpy(static_cast<char*>(argument_) + offset, values, count * sizeof(T));
  }

  std::vector<CUtensorMap> storage_;  // Whole maps give the alignment.
  void* argument_;
};

}  // namespace

KernelLibrary load_kernels(const void* image, const char* subject) {
  cudaLibrary_t library;
  check(cudaLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0), "loading kernel", subject);
  return KernelLibrary(library);
}

Kernel::Kernel(cudaLibrary_t library, const KernelInfo& info) : info(info) {
  check(cudaLibraryGetKernel(&function, library, info.symbol), "finding kernel", info.symbol);
  auto set = [&](cudaFuncAttribute attribute, int value, const char* doing) {
    check(cudaFuncSetAttribute(static_cast<const void*>(function), attribute, value), doing, info.symbol);
  };
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, info.shared_bytes, "reserving shared memory for kernel");
  // A multiprocessor changes its split between shared memory and L1 only when it is idle, so kernels that ask for
  // different splits cannot overlap.
  set(cudaFuncAttributePreferredSharedMemoryCarveout, 100, "dividing the cache for kernel");
  if (info.cluster > PORTABLE_CLUSTER)
    set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1, "allowing large clusters for kernel");
}

std::unique_ptr<const Cublas> open_cublas() {
#ifdef MLCC_EMULATED_CUDA
  return nullptr;
#else
  return std::make_unique<const Cublas>();
#endif
}

void KernelCall::enqueue(cudaStream_t stream) const {
  if (cublas && !product.empty()) return cublas->multiply(product, buffers, stream);
  const KernelInfo& info = kernel->info;
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config{dim3(blocks), dim3(info.threads), size_t(info.shared_bytes), stream, attributes, 0};
  auto add = [&](cudaLaunchAttributeID id) -> auto& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (dependent) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (info.cluster > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(info.cluster), 1, 1};
  if (cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;

  Parameters parameters(*this);
  check(cudaLaunchKernelExC(&config, kernel->function, parameters.arguments()), "launching kernel", info.symbol);
}

void KernelCall::update(cudaGraphExec_t executable, cudaGraphNode_t node) const {
  const KernelInfo& info = kernel->info;
  Parameters parameters(*this);
  const cudaKernelNodeParams settings{kernel->function,           dim3(blocks),           dim3(info.threads),
                                      unsigned(info.shared_bytes), parameters.arguments(), nullptr};
  check(cudaGraphExecKernelNodeSetParams(executable, node, &settings), "updating kernel", info.symbol);
}

ExecutableGraph instantiate(const Graph& graph) {
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph.get(), 0), "instantiating a graph");
  return ExecutableGraph(executable);
}

}  // namespace mlcc
