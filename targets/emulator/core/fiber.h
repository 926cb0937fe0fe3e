// Fibers: stacks, and switching between them with no system call.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

struct Thread;

// Lives near the top of its own stack.
struct Fiber {
  void* context;
  Thread* thread;
};

// Stacks are aligned to their size, so code finds its fiber from its own stack pointer. That is quicker
// than thread-local storage, which a process that loads hundreds of libraries would also run short of.
constexpr uintptr_t STACK_BYTES = 256 * 1024;

inline Fiber* fiber_of(const void* stack_address) {
  const auto address = reinterpret_cast<uintptr_t>(stack_address);
  const uintptr_t stagger = address / STACK_BYTES % 32 * 128;  // or all would fall in the same cache sets
  return reinterpret_cast<Fiber*>((address | (STACK_BYTES - 1)) + 1 - sizeof(Fiber) - stagger);
}

// Saves the caller's context in `*saved` and resumes `target`.
extern "C" __attribute__((visibility("hidden"))) void mlcc_switch_context(void** saved, void* target);

class Stacks {
 public:
  Stacks() = default;
  Stacks(const Stacks&) = delete;
  ~Stacks();
  // A fiber that starts in `entry`, which must never return. Null if there is no memory left.
  Fiber* create(void (*entry)());
  // Abandons every fiber, and keeps their memory for the next ones.
  void recycle() { used_ = 0; }

 private:
  std::vector<char*> slabs_;
  size_t used_ = 0;
};

}  // namespace emulator
