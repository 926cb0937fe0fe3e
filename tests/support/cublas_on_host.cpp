// As much of cuBLASLt as mlcc calls, for float32 in the host's memory, with the types and constants of the real header.
#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <string>

#include "cublas.h"
#include "failure.h"

namespace {

struct Attributes {
  std::map<int, std::string> values;
  uint64_t rows = 0, columns = 0;
  int64_t pitch = 0;

  // One of the wrong size is as bad as none.
  template <class Value> Value get(int attribute) const {
    if (values.at(attribute).size() != sizeof(Value)) std::abort();
    return *reinterpret_cast<const Value*>(values.at(attribute).data());
  }
  int64_t at(int batch, uint64_t row, uint64_t column, bool transposed) const {
    if (transposed) std::swap(row, column);
    if (row >= rows || column >= columns || int64_t(rows) > pitch) std::abort();
    return batch * get<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) + column * pitch + row;
  }
};

Attributes& of(void* handle) { return *static_cast<Attributes*>(handle); }

template <class Handle> cublasStatus_t create(Handle* handle, Attributes attributes = {}) {
  *handle = reinterpret_cast<Handle>(new Attributes(attributes));
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t destroy(void* handle) { return delete &of(handle), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t set(void* handle, int attribute, const void* value, size_t bytes) {
  of(handle).values[attribute].assign(static_cast<const char*>(value), bytes);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

#define DESCRIPTOR(Name, Attribute)                                                                            \
  cublasStatus_t Name##Destroy(Name##_t handle) { return destroy(handle); }                                    \
  cublasStatus_t Name##SetAttribute(Name##_t handle, Attribute attribute, const void* value, size_t bytes) {   \
    return set(handle, attribute, value, bytes);                                                               \
  }
DESCRIPTOR(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
DESCRIPTOR(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
DESCRIPTOR(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) { return create(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t sums, cudaDataType_t scale) {
  return sums == CUBLAS_COMPUTE_32F_FAST_TF32 && scale == CUDA_R_32F ? create(handle) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t pitch) {
  static_assert(CUDA_R_16F == 2 && CUDA_R_16BF == 14 && CUBLAS_COMPUTE_32F == 68, "as cublas.cpp has them");
  return type == CUDA_R_32F ? create(handle, {{}, rows, columns, pitch}) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  static_assert(sizeof *results == 96, "as cublas.cpp has it");
  *results = {};
  results->algo.data[7] = 1;
  *count = of(preference).get<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES) >= 4 &&
           of(preference).get<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES) >= 4;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void*, size_t,
                              cudaStream_t) {
  if (!algorithm->data[7] || *(const float*)alpha != 1 || *(const float*)beta != 0) return CUBLAS_STATUS_INVALID_VALUE;
  const bool turns_a = of(operation).get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T;
  const bool turns_b = of(operation).get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T;
  const uint32_t epilogue = of(operation).get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
  const Attributes &left = of(a_layout), &right = of(b_layout), &result = of(d_layout);

  for (int batch = 0; batch < result.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT); ++batch)
    for (uint64_t row = 0; row < result.rows; ++row)
      for (uint64_t column = 0; column < result.columns; ++column) {
        float x = 0;
        for (uint64_t k = 0; k < (turns_a ? left.rows : left.columns); ++k)
          x += ((float*)a)[left.at(batch, row, k, turns_a)] * ((float*)b)[right.at(batch, k, column, turns_b)];
        if (epilogue & CUBLASLT_EPILOGUE_BIAS) x += of(operation).get<float*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER)[row];
        if (epilogue & CUBLASLT_EPILOGUE_RELU) x = std::max(x, 0.f);
        if (epilogue & CUBLASLT_EPILOGUE_GELU) x *= (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))) / 2;
        ((float*)d)[result.at(batch, row, column, false)] = x;
      }
  return CUBLAS_STATUS_SUCCESS;
}

extern "C" int multiply(const int64_t* numbers, int count, char* const* buffers, int slots) {
  return mlcc::guarded([&] { mlcc::Cublas().multiply({numbers, numbers + count}, {buffers, buffers + slots}, nullptr); });
}
