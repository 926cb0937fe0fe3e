#include "model.h"

#include <algorithm>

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

Model::Model(WeightsSource source) : weights_(allocate(description.info.weights_bytes, "the weights")) {
  if (description.calls_cublas) cublas_ = open_cublas();
  upload_weights(source);
  for (int index = 0; index < description.kernel_count; ++index) load_kernel(index);
}

void Model::upload_weights(WeightsSource source) {
  const Stream stream = create_stream();
  const StoredWeights stored(source);
  char *next = weights(), *end = next + description.info.weights_bytes;
  for (const WeightPiece* piece = description.weight_pieces; next < end; next += piece++->bytes)
    for (size_t done = 0; done < piece->bytes; done += CHUNK_BYTES) {
      const size_t bytes = std::min(CHUNK_BYTES, piece->bytes - done);
      upload(next + done, stored.data() + piece->offset + done, bytes, stream.get());
      stored.release_pages(piece->offset + done, bytes);
    }
}

void Model::load_kernel(int index) {
  const KernelInfo& info = description.kernels[index];
  const void* image = mlcc_images ? mlcc_images[index] : nullptr;
  kernels_.emplace_back(libraries_.emplace_back(load_kernels(image, info.symbol)).get(), info);
}

}  // namespace mlcc
