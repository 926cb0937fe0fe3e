// CUDA's vector types, with CUDA's alignments.
#pragma once

#define MLCC_VECTOR_TYPES(name, T)                                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                              \
  struct name##3 { T x, y, z; };                                                                  \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };                   \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                                   \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                           \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
MLCC_VECTOR_TYPES(char, signed char)
MLCC_VECTOR_TYPES(uchar, unsigned char)
MLCC_VECTOR_TYPES(short, short)
MLCC_VECTOR_TYPES(ushort, unsigned short)
MLCC_VECTOR_TYPES(int, int)
MLCC_VECTOR_TYPES(uint, unsigned)
MLCC_VECTOR_TYPES(longlong, long long)
MLCC_VECTOR_TYPES(ulonglong, unsigned long long)
MLCC_VECTOR_TYPES(float, float)
MLCC_VECTOR_TYPES(double, double)
#undef MLCC_VECTOR_TYPES

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
