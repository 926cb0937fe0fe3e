// A model's weights as they were compiled: inside the library, or mapped from a file.
#pragma once
#include <cstddef>

namespace mlcc {

constexpr size_t DIGEST_BYTES = 64;

// That of the library's code, and of the weights that it was built with.
const char* own_digest();

// Where to find them. With neither, they are the library's own.
struct WeightsSource {
  const char* folder;  // holds the library's own file, if it has one
  const char* file;    // any weights that were packed for this code
};

class StoredWeights {
 public:
  explicit StoredWeights(WeightsSource source);
  StoredWeights(const StoredWeights&) = delete;
  ~StoredWeights();

  const char* data() const { return data_; }
  // These pages need not stay in memory. If they are used again, they are read again.
  void release_pages(size_t offset, size_t bytes) const;

 private:
  const char* data_;
};

}  // namespace mlcc
