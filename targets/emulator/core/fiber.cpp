#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>

// Only the callee-saved registers need keeping. A fresh context is SAVED_WORDS zeros, but for the
// address at which to resume.
#if defined(__x86_64__)
constexpr int SAVED_WORDS = 8, RESUME_WORD = 6;  // The last word is the entry function's return address.
asm(R"(
  .pushsection .text
  .globl mlcc_switch_context
  .hidden mlcc_switch_context
  .type mlcc_switch_context, @function
mlcc_switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int SAVED_WORDS = 20, RESUME_WORD = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl mlcc_switch_context
  .hidden mlcc_switch_context
  .type mlcc_switch_context, %function
mlcc_switch_context:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32];  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32];  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

namespace emulator {

constexpr size_t STACKS_PER_SLAB = 64;
constexpr size_t SLAB_BYTES = (STACKS_PER_SLAB + 1) * STACK_BYTES;  // one to spare, for alignment

Stacks::~Stacks() {
  for (char* slab : slabs_) munmap(slab, SLAB_BYTES);
}

Fiber* Stacks::create(void (*entry)()) {
  if (used_ == slabs_.size() * STACKS_PER_SLAB) {
    void* slab = mmap(nullptr, SLAB_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (slab == MAP_FAILED) return nullptr;
    madvise(slab, SLAB_BYTES, MADV_NOHUGEPAGE);  // A fiber touches only a page or two.
    slabs_.push_back(static_cast<char*>(slab));
  }
  Fiber* fiber = fiber_of(slabs_[used_ / STACKS_PER_SLAB] + (used_ % STACKS_PER_SLAB + 1) * STACK_BYTES);
  ++used_;
  void** context = reinterpret_cast<void**>(fiber) - SAVED_WORDS;
  std::fill_n(context, SAVED_WORDS, nullptr);
  context[RESUME_WORD] = reinterpret_cast<void*>(entry);
  fiber->context = context;
  return fiber;
}

}  // namespace emulator
