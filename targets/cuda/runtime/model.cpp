#include "model.h"

#include <algorithm>

#include "stored_weights.h"

extern "C" {
// From images.S: each kernel's fatbin. An emulated library has none.
extern const void* const mlcc_images[] __attribute__((weak, visibility("hidden")));
}

namespace mlcc {
namespace {

constexpr size_t CHUNK_BYTES = 32 << 20;

void upload(char* destination, const char* source, size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice, stream), "copying the weights to the GPU");
  check(cudaStreamSynchronize(stream), "copying the weights to the GPU");
}

}  // namespace

Model::Model(const char* folder) : weights_(allocate(description.info.weights_bytes, "the weights")) {
  upload_weights(folder);
  for (int index = 0; index < description.kernel_count; ++index) load_kernel(index);
}

void Model::upload_weights(const char* folder) {
  const Stream stream = create_stream();
  const StoredWeights stored(folder);
  for (size_t done = 0, total = description.info.weights_bytes; done < total; done += CHUNK_BYTES) {
    const size_t bytes = std::min(CHUNK_BYTES, total - done);
    upload(weights() + done, stored.data() + done, bytes, stream.get());
    stored.release_pages(done, bytes);
  }
}

void Model::load_kernel(int index) {
  const KernelInfo& info = description.kernels[index];
  const void* image = mlcc_images ? mlcc_images[index] : nullptr;
  kernels_.emplace_back(libraries_.emplace_back(load_kernels(image, info.symbol)).get(), info);
}

}  // namespace mlcc
