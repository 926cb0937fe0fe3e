// The types that the wrappers take. They stand in for cuda.h and cuda_fp16.h, which are slow to parse.
#pragma once

namespace ptx {

// A CUtensorMap, encoded by the host.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

// What the tensor cores multiply. Sums are always float32.
enum class Format { Float16, BFloat16, TFloat32 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

}  // namespace ptx
