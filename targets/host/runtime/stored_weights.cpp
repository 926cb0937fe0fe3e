#include "stored_weights.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

#include "failure.h"

// From weights.S.
#pragma GCC visibility push(hidden)
extern "C" const char mlcc_weights[];  // They end in their digest. If they are in a file, only that is here.
extern "C" const size_t mlcc_weights_bytes;
extern "C" const char mlcc_weights_file[];  // Its name, or empty.
#pragma GCC visibility pop

namespace mlcc {
namespace {

constexpr size_t CODE_DIGEST_BYTES = 32;

std::string library_folder() {
  Dl_info library;
  const char* slash = dladdr(mlcc_weights, &library) ? std::strrchr(library.dli_fname, '/') : nullptr;
  return slash ? std::string(library.dli_fname, slash) : ".";
}

// `matching` bytes of the file's digest must be the library's.
const char* map_file(const std::string& path, size_t matching) {
  const Owner<FILE*, std::fclose> file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(MLCC_FILE_ERROR, "cannot open the weights file %s: %s", path.c_str(), std::strerror(errno));

  char digest[DIGEST_BYTES];
  const bool is_whole = pread(fileno(file.get()), digest, DIGEST_BYTES, mlcc_weights_bytes) == ssize_t(DIGEST_BYTES);
  if (!is_whole || std::memcmp(digest, own_digest(), matching))
    fail(MLCC_FILE_ERROR, "the weights file %s is cut short, or belongs to another build of the model", path.c_str());

  const void* mapped = mmap(nullptr, mlcc_weights_bytes, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (mapped == MAP_FAILED)
    fail(MLCC_FILE_ERROR, "cannot read the weights file %s: %s", path.c_str(), std::strerror(errno));
  return static_cast<const char*>(mapped);
}

}  // namespace

const char* own_digest() { return mlcc_weights + (*mlcc_weights_file ? 0 : mlcc_weights_bytes); }

StoredWeights::StoredWeights(WeightsSource source) : data_(mlcc_weights) {
  if (source.file)
    data_ = map_file(source.file, CODE_DIGEST_BYTES);
  else if (*mlcc_weights_file)
    data_ = map_file((source.folder ? source.folder : library_folder()) + "/" + mlcc_weights_file, DIGEST_BYTES);
}

StoredWeights::~StoredWeights() {
  if (data_ != mlcc_weights) munmap(const_cast<char*>(data_), mlcc_weights_bytes);
}

void StoredWeights::release_pages(size_t offset, size_t bytes) const {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(data_ + offset);
  const uintptr_t first = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace mlcc
