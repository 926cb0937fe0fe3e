#include "stored_weights.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

#include "description.h"
#include "failure.h"

extern "C" const char mlcc_weights[] __attribute__((visibility("hidden")));  // From weights.S.

namespace mlcc {
namespace {

std::string library_folder() {
  Dl_info library;
  const char* slash = dladdr(&description, &library) ? std::strrchr(library.dli_fname, '/') : nullptr;
  return slash ? std::string(library.dli_fname, slash) : ".";
}

const char* map_file(const std::string& path) {
  const Owner<FILE*, std::fclose> file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(MLCC_FILE_ERROR, "cannot open the weights file %s: %s", path.c_str(), std::strerror(errno));

  const size_t bytes = description.info.weights_bytes;
  std::string digest(std::strlen(description.weights_digest), ' ');
  const bool is_whole = pread(fileno(file.get()), digest.data(), digest.size(), bytes) == ssize_t(digest.size());
  if (!is_whole || digest != description.weights_digest)
    fail(MLCC_FILE_ERROR, "the weights file %s is cut short, or belongs to another build of the model", path.c_str());

  const void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (mapped == MAP_FAILED)
    fail(MLCC_FILE_ERROR, "cannot read the weights file %s: %s", path.c_str(), std::strerror(errno));
  return static_cast<const char*>(mapped);
}

}  // namespace

StoredWeights::StoredWeights(const char* folder) : data_(mlcc_weights) {
  if (const char* name = description.weights_file) data_ = map_file((folder ? folder : library_folder()) + "/" + name);
}

StoredWeights::~StoredWeights() {
  if (description.weights_file) munmap(const_cast<char*>(data_), description.info.weights_bytes);
}

void StoredWeights::release_pages(size_t offset, size_t bytes) const {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(data_ + offset);
  const uintptr_t first = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace mlcc
