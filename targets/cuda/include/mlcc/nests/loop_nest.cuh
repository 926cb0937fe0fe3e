// A loop nest with one thread for each task: a vector of adjacent elements, or a small tile of such vectors.
//
// The generated Body has:
//   THREADS                       in a block
//   tasks(p)                      how many there are, as an int or an int64_t
//   run(p, task, hooks)           loads weights, waits for the inputs, loads them, computes and stores
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc {

template <class T> struct UnsignedOf { using Type = unsigned; };
template <> struct UnsignedOf<int64_t> { using Type = uint64_t; };

template <class Body> struct LoopNest {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char*, Hooks& hooks) {
    using Task = decltype(Body::tasks(p));
    using Unsigned = typename UnsignedOf<Task>::Type;
    const Unsigned task = Unsigned(tile) * Body::THREADS + threadIdx.x;
    if (task < Unsigned(Body::tasks(p))) Body::run(p, Task(task), hooks);
    else hooks.wait_inputs();
    hooks.signal_done();
  }
};

}  // namespace mlcc
