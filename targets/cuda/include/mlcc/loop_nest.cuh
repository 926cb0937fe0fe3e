// A loop nest with one thread for each task: a vector of adjacent elements, or a small tile of such vectors.
//
// The generated Body has:
//   THREADS                       in a block
//   tasks(p)                      how many there are
//   run(p, task, hooks)           loads weights, waits for the inputs, loads them, computes and stores
#pragma once
#include <mlcc/kernel.cuh>

namespace mlcc {

template <class Body> struct LoopNest {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char*, Hooks& hooks) {
    const unsigned task = unsigned(tile) * Body::THREADS + threadIdx.x;
    if (task < unsigned(Body::tasks(p))) Body::run(p, int(task), hooks);
    else hooks.wait_inputs();
    hooks.signal_done();
  }
};

}  // namespace mlcc
