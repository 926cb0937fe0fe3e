#include "model.h"

#include <algorithm>

extern "C" {
// From images.S: each kernel's fatbin. An emulated library has none.
extern const void* const mlcc_images[] __attribute__((weak, visibility("hidden")));
}

namespace mlcc {
namespace {

constexpr size_t CHUNK_BYTES = 32 << 20;

void load_weights(char* next, size_t total, const WeightPiece* piece, const StoredWeights& stored) {
  const Stream stream = create_stream();
  for (char* end = next + total; next < end; next += piece++->bytes)
    for (size_t done = 0; done < piece->bytes; done += CHUNK_BYTES) {
      const size_t bytes = std::min(CHUNK_BYTES, piece->bytes - done);
      const char* source = stored.data() + piece->offset + done;
      check(cudaMemcpyAsync(next + done, source, bytes, cudaMemcpyDefault, stream.get()), "copying the weights");
      check(cudaStreamSynchronize(stream.get()), "copying the weights");
      stored.release_pages(piece->offset + done, bytes);
    }
}

}  // namespace

Model::Model(WeightsSource source, const mlcc_transport* transport)
    : peers_(transport),
      weights_(allocate(description.info.weights_bytes, "the weights")),
      host_weights_(allocate_pinned(description.host_weights_bytes, "the weights")) {
#ifndef MLCC_EMULATED_CUDA  // The emulator's memory is the host's, which the caller's transport reaches.
  if (description.rank.ranks > 1) nccl_ = std::make_unique<Nccl>(peers_);
#endif
  if (description.calls_cublas) cublas_ = open_cublas();
  const StoredWeights stored(source);
  load_weights(weights(), description.info.weights_bytes, description.weight_pieces, stored);
  load_weights(host_weights(), description.host_weights_bytes, description.host_weight_pieces, stored);
  for (int index = 0; index < description.kernel_count; ++index) load_kernel(index);
}

void Model::load_kernel(int index) {
  const KernelInfo& info = description.kernels[index];
  const void* image = mlcc_images ? mlcc_images[index] : nullptr;
  kernels_.emplace_back(libraries_.emplace_back(load_kernels(image, info.symbol)).get(), info);
}

}  // namespace mlcc
