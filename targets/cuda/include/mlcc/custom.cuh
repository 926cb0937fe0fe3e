// The frame around a plugin's kernel, and what that may use beyond CUDA itself.
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc {

using ptx::to_float;
DEVICE float to_float(float value) { return value; }

template <class T> DEVICE T from_float(float value) {
  T stored;
  narrow(stored, value);
  return stored;
}

// The block's `shared_bytes`.
template <class T> DEVICE T* shared_memory() { return reinterpret_cast<T*>(ptx::shared_base()); }

template <class Blocks> struct Custom {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int block, unsigned char*, Hooks& hooks) {
    hooks.wait_inputs();
    Blocks::run(p, block);
    hooks.signal_done();
  }
};

}  // namespace mlcc
