// Products by cuBLASLt, which is opened only by a model that has some. So building needs none of its files.
#pragma once
#include <cstdint>
#include <memory>
#include <vector>

#include "types.h"

namespace mlcc {

// result[batch, row, column] = activation(left[batch, row, :] . right[batch, column, :] + bias[column])
// It is made of the numbers that templates/gemm/cublas.py lists, in their order. Lengths are in elements.
struct LibraryProduct {
  enum : int64_t { Float32, TFloat32, Float16, BFloat16 };  // formats
  enum : int64_t { Identity, Relu, Gelu };                  // activations

  struct Matrix {
    int64_t slot, format, start, batch_stride, pitch;
    int64_t is_transposed;  // adjacent along its rows or columns, and not along the depth
  };

  int64_t batches, rows, columns, depth;
  Matrix left, right, result;
  int64_t bias_slot, activation;  // The slot is -1 if there is none.
};

class Cublas {
 public:
  Cublas();
  ~Cublas();

  // `numbers` are a LibraryProduct, whose slots index `buffers`. The stream may be capturing.
  void multiply(const std::vector<int64_t>& numbers, const std::vector<char*>& buffers, mlcc_stream stream) const;

 private:
  struct Functions;
  std::unique_ptr<Functions> functions_;
  void* handle_ = nullptr;
};

}  // namespace mlcc
