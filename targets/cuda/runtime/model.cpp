#include "model.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

extern "C" {
// From weights.S.
extern const char mlcc_weights[] __attribute__((visibility("hidden")));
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

// The library's pages that hold weights need not stay in memory. If they are used again, they are read again.
void release_pages(const char* start, size_t bytes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

std::string library_folder() {
  Dl_info library;
  const char* slash = dladdr(&description, &library) ? std::strrchr(library.dli_fname, '/') : nullptr;
  return slash ? std::string(library.dli_fname, slash) : ".";
}

void upload_file(char* destination, const std::string& path, cudaStream_t stream) {
  const Owner<FILE*, std::fclose> file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(MLCC_FILE_ERROR, "cannot open the weights file %s: %s", path.c_str(), std::strerror(errno));
  std::vector<char> chunk(CHUNK_BYTES);
  auto read = [&](size_t offset, size_t bytes) {
    return fseeko(file.get(), offset, SEEK_SET) == 0 && std::fread(chunk.data(), 1, bytes, file.get()) == bytes;
  };
  const size_t total = description.info.weights_bytes, digest_bytes = std::strlen(description.weights_digest);
  if (!read(total, digest_bytes) || std::memcmp(chunk.data(), description.weights_digest, digest_bytes))
    fail(MLCC_FILE_ERROR, "the weights file %s is cut short, or belongs to another build of the model", path.c_str());
  for (size_t done = 0; done < total; done += CHUNK_BYTES) {
    const size_t bytes = std::min(CHUNK_BYTES, total - done);
    if (!read(done, bytes)) fail(MLCC_FILE_ERROR, "cannot read the weights file %s", path.c_str());
    upload(destination + done, chunk.data(), bytes, stream);
  }
}

}  // namespace

Model::Model(const char* folder) : weights_(allocate(description.info.weights_bytes, "the weights")) {
  upload_weights(folder);
  for (int index = 0; index < description.kernel_count; ++index) load_kernel(index);
}

void Model::upload_weights(const char* folder) {
  const Stream stream = create_stream();
  if (const char* name = description.weights_file)
    return upload_file(weights(), (folder ? folder : library_folder()) + "/" + name, stream.get());
  upload(weights(), mlcc_weights, description.info.weights_bytes, stream.get());
  release_pages(mlcc_weights, description.info.weights_bytes);
}

void Model::load_kernel(int index) {
  const KernelInfo& info = description.kernels[index];
  const void* image = mlcc_images ? mlcc_images[index] : nullptr;
  kernels_.emplace_back(libraries_.emplace_back(load_kernels(image, info.symbol)).get(), info);
}

}  // namespace mlcc
