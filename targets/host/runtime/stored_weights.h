// A model's weights as they were compiled: inside the library, or mapped from the file beside it.
#pragma once
#include <cstddef>

namespace mlcc {

class StoredWeights {
 public:
  // `folder` holds the weights file, if the model has one. Null means the library's own folder.
  explicit StoredWeights(const char* folder);
  StoredWeights(const StoredWeights&) = delete;
  ~StoredWeights();

  const char* data() const { return data_; }
  // These pages need not stay in memory. If they are used again, they are read again.
  void release_pages(size_t offset, size_t bytes) const;

 private:
  const char* data_;
};

}  // namespace mlcc
