// The types that the wrappers take. They stand in for cuda.h and cuda_fp16.h, which are slow to parse.
#pragma once

namespace ptx {

// A CUtensorMap, encoded by the host.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

// What the tensor cores multiply. Int8 is unsigned on the left and signed on the right, and Float8 is e4m3.
enum class Format { Float16, BFloat16, TFloat32, Int8, Float8 };
template <Format F> constexpr int ELEMENT_BYTES = F == Format::TFloat32 ? 4 : F >= Format::Int8 ? 1 : 2;

template <Format F> struct SumOf { using Type = float; };
template <> struct SumOf<Format::Int8> { using Type = int; };
template <Format F> using Sum = typename SumOf<F>::Type;

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
// As structs of one byte, these make nvcc 13.0 fail on `pinned` pointers.
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

}  // namespace ptx
