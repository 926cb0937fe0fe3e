// The calling convention, and all that a kernel sees of threads.
//
// A kernel is called on one thread. It has the team divide loops whose items are independent, and never a sum, so
// its results do not depend on the number of threads.
#pragma once
#include <stdint.h>

namespace mlcc {

class Team {
 public:
  // Does the items from `first` up to `last`. `scratch` is this thread's own, and aligned to a cache line.
  using Work = void (*)(const void* closure, int64_t first, int64_t last, char* scratch);

  // Returns when all `items` are done. Each takes about `cycles`, which decides whether other threads are worth asking.
  // A thread gets adjacent items as long as it can.
  virtual void divide(int64_t items, float cycles, Work work, const void* closure) = 0;

  template <class Body> void divide(int64_t items, float cycles, const Body& body) {
    auto work = [](const void* closure, int64_t first, int64_t last, char* scratch) {
      (*static_cast<const Body*>(closure))(first, last, scratch);
    };
    divide(items, cycles, work, &body);
  }

  char* shared_scratch = nullptr;  // All threads see it, until the kernel returns.

 protected:
  ~Team() = default;
};

// `buffers` fills the problem's slots, and `sizes` has its run-time sizes.
using KernelFunction = void(Team& team, void* const* buffers, const int64_t* sizes);

}  // namespace mlcc
