// What a plugin's kernel may use beyond C++ itself.
#pragma once
#include <mlcc/nest.h>

namespace mlcc {

template <class T> INLINE float to_float(T stored) {
  if constexpr (ONLY_STORES<T>) return widen(splat(Bits<T>(stored)), T())[0];
  else return stored;
}

template <class T> INLINE T from_float(float value) {
  if constexpr (ONLY_STORES<T>) return T(narrow(splat(value), T())[0]);
  else return value;
}

}  // namespace mlcc
