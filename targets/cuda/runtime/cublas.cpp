#include "cublas.h"

#include <cstring>

#include "vendor_library.h"

namespace mlcc {
namespace {

// ---- The little of cublasLt.h that is used. Its handles are pointers, and its enumerations ints. ----

constexpr VendorLibrary LIBRARY = {"libcublasLt.so.13", "cuBLAS 13", MLCC_CUDA_ERROR};
enum { R_32F = 0, R_16F = 2, R_16BF = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77 };
enum { OP_N = 0, OP_T = 1 };
enum { DESC_TRANSA = 3, DESC_TRANSB = 4, DESC_EPILOGUE = 7, DESC_BIAS_POINTER = 8 };
enum { LAYOUT_BATCH_COUNT = 5, LAYOUT_STRIDED_BATCH_OFFSET = 6 };
enum { PREF_MIN_ALIGNMENT_A = 5, PREF_MIN_ALIGNMENT_B = 6, PREF_MIN_ALIGNMENT_C = 7, PREF_MIN_ALIGNMENT_D = 8 };
enum { EPILOGUE_DEFAULT = 1, EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4, EPILOGUE_GELU = 32 };

struct HeuristicResult {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

using Destroy = int (*)(void*);
using SetAttribute = int (*)(void*, int, const void*, size_t);
using Descriptor = std::unique_ptr<void, Destroy>;

template <class Function> using Imported = VendorFunction<LIBRARY, Function>;

// One kind of descriptor.
template <class Create> struct Kind {
  template <class... Arguments> Descriptor make(Arguments... arguments) const {
    void* descriptor;
    create(&descriptor, arguments...);
    return Descriptor(descriptor, destroy.function);
  }
  template <class Value> void set(const Descriptor& descriptor, int attribute, Value value) const {
    set_attribute(descriptor.get(), attribute, &value, sizeof value);
  }

  Imported<Create> create;
  Imported<SetAttribute> set_attribute;
  Imported<Destroy> destroy;
};

using Matrix = LibraryProduct::Matrix;

int type_of(const Matrix& matrix) {
  return matrix.format == LibraryProduct::Float16 ? R_16F : matrix.format == LibraryProduct::BFloat16 ? R_16BF : R_32F;
}
int bytes_of(const Matrix& matrix) { return type_of(matrix) == R_32F ? 4 : 2; }

// Of every line of every batch.
uint32_t alignment_of(const Matrix& matrix, const char* address) {
  const uint64_t bits = uintptr_t(address) | (matrix.pitch | matrix.batch_stride) * bytes_of(matrix) | 256;
  return bits & -bits;
}

uint32_t epilogue_of(const LibraryProduct& product) {
  const uint32_t activations[] = {0, EPILOGUE_RELU, EPILOGUE_GELU};
  const uint32_t steps = activations[product.activation] | (product.bias_slot < 0 ? 0 : EPILOGUE_BIAS);
  return steps ? steps : uint32_t(EPILOGUE_DEFAULT);
}

}  // namespace

struct Cublas::Functions {
  Imported<int (*)(void**)> create{"cublasLtCreate"};
  Imported<Destroy> destroy{"cublasLtDestroy"};
  Kind<int (*)(void**, int, int)> operations{
      "cublasLtMatmulDescCreate", "cublasLtMatmulDescSetAttribute", "cublasLtMatmulDescDestroy"};
  Kind<int (*)(void**, int, uint64_t, uint64_t, int64_t)> layouts{
      "cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutSetAttribute", "cublasLtMatrixLayoutDestroy"};
  Kind<int (*)(void**)> preferences{
      "cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceSetAttribute", "cublasLtMatmulPreferenceDestroy"};
  Imported<int (*)(void*, void*, void*, void*, void*, void*, void*, int, HeuristicResult*, int*)> choose{
      "cublasLtMatmulAlgoGetHeuristic"};
  Imported<int (*)(void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*, void*,
                   void*, void*, const void*, void*, size_t, mlcc_stream)>
      matmul{"cublasLtMatmul"};
};

Cublas::Cublas() : functions_(new Functions) { functions_->create(&handle_); }
Cublas::~Cublas() { functions_->destroy.function(handle_); }

// cuBLAS is column-major, so it computes the transposed result: its A is the right operand, and its B the left.
// It gets no workspace, which the contexts of a model would have to share.
void Cublas::multiply(const std::vector<int64_t>& numbers, const std::vector<char*>& buffers,
                      mlcc_stream stream) const {
  LibraryProduct product;
  std::memcpy(&product, numbers.data(), sizeof product);
  const auto& [create, destroy, operations, layouts, preferences, choose, matmul] = *functions_;

  const int arithmetic = product.left.format == LibraryProduct::TFloat32 ? COMPUTE_32F_FAST_TF32 : COMPUTE_32F;
  const Descriptor operation = operations.make(arithmetic, int(R_32F));
  operations.set(operation, DESC_TRANSA, int32_t(product.right.is_transposed ? OP_N : OP_T));
  operations.set(operation, DESC_TRANSB, int32_t(product.left.is_transposed ? OP_T : OP_N));
  operations.set(operation, DESC_EPILOGUE, epilogue_of(product));
  if (product.bias_slot >= 0) operations.set(operation, DESC_BIAS_POINTER, buffers[product.bias_slot]);

  auto address = [&](const Matrix& matrix) { return buffers[matrix.slot] + matrix.start * bytes_of(matrix); };
  auto layout = [&, &layouts = layouts](const Matrix& matrix, uint64_t outer, uint64_t inner) {
    if (matrix.is_transposed) std::swap(outer, inner);
    Descriptor descriptor = layouts.make(type_of(matrix), inner, outer, matrix.pitch);
    layouts.set(descriptor, LAYOUT_BATCH_COUNT, int32_t(product.batches));
    layouts.set(descriptor, LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    return descriptor;
  };
  const Descriptor a = layout(product.right, product.columns, product.depth);
  const Descriptor b = layout(product.left, product.rows, product.depth);
  const Descriptor d = layout(product.result, product.rows, product.columns);
  char *right = address(product.right), *left = address(product.left), *result = address(product.result);

  const Descriptor preference = preferences.make();
  preferences.set(preference, PREF_MIN_ALIGNMENT_A, alignment_of(product.right, right));
  preferences.set(preference, PREF_MIN_ALIGNMENT_B, alignment_of(product.left, left));
  preferences.set(preference, PREF_MIN_ALIGNMENT_C, alignment_of(product.result, result));
  preferences.set(preference, PREF_MIN_ALIGNMENT_D, alignment_of(product.result, result));
  HeuristicResult best;
  int found = 0;
  choose(handle_, operation.get(), a.get(), b.get(), d.get(), d.get(), preference.get(), 1, &best, &found);
  if (!found) fail(MLCC_CUDA_ERROR, "cuBLASLt has no algorithm for one of the model's products at these sizes");

  const float one = 1, zero = 0;
  matmul(handle_, operation.get(), &one, right, a.get(), left, b.get(), &zero, result, d.get(), result, d.get(),
         best.algorithm, nullptr, size_t(0), stream);
}

}  // namespace mlcc
