// Checks of memory accesses. Strict kernels are compiled with sanitizers and linked against the hooks
// below instead of the sanitizers' own libraries, so every plain load and store comes through here.
#include "machine.h"

// The linker's marks for this library's own image, where a kernel's constant tables lie.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace emulator {
namespace {

bool within(const void* pointer, size_t bytes, const void* start, size_t size) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(start);
  return offset <= size && bytes <= size - offset;
}

const char* noun(Access access) { return access == Access::Read ? "read" : "write"; }

[[noreturn]] void report_out_of_bounds(Thread& thread, const void* pointer, size_t bytes, Access access) {
  const Block& block = *thread.block;
  const auto address = reinterpret_cast<intptr_t>(pointer);
  if (const Allocation* nearest = thread.worker->launch->memory.nearest(pointer))
    fault(thread, cudaErrorIllegalAddress, "out-of-bounds %s of %zu bytes at offset %td of a %zu-byte allocation",
          noun(access), bytes, address - intptr_t(nearest->start), nearest->bytes);
  if (const intptr_t offset = address - reinterpret_cast<intptr_t>(block.shared); -4096 < offset && offset < 1 << 18)
    fault(thread, cudaErrorIllegalAddress, "out-of-bounds %s of %zu bytes at offset %td of %u bytes of shared memory",
          noun(access), bytes, offset, block.shared_bytes);
  fault(thread, cudaErrorIllegalAddress, "out-of-bounds %s of %zu bytes at %p, which is not device memory",
        noun(access), bytes, pointer);
}

void check_accumulators(Thread& thread, const void* pointer, Access access) {
  for (const Multiply& multiply : thread.multiplies.operations)
    if (within(pointer, 1, multiply.d, multiply.shape.columns / 2 * sizeof(float)))
      fault(thread, cudaErrorLaunchFailure, "%s of an accumulator before its wgmma_wait", noun(access));
}

inline void check_plain_access(const void* pointer, size_t bytes, size_t alignment, Access access) {
  if (!strict_kernel_running) return;
  Thread& thread = self();
  check_alignment(thread, pointer, alignment, access == Access::Read ? "a load" : "a store");
  check_any_space(thread, pointer, bytes, access);
}

}  // namespace

void check_alignment(Thread& thread, const void* pointer, size_t alignment, const char* instruction) {
  if (reinterpret_cast<uintptr_t>(pointer) & (alignment - 1))
    fault(thread, cudaErrorMisalignedAddress, "misaligned address: %s needs %zu-byte alignment, and got %p",
          instruction, alignment, pointer);
}

uint32_t shared_offset(Thread& thread, const void* pointer, size_t bytes, size_t alignment, const char* instruction) {
  const Block& block = *thread.block;
  const ptrdiff_t offset = static_cast<const unsigned char*>(pointer) - block.shared;
  if (!within(pointer, bytes, block.shared, block.shared_bytes))
    fault(thread, cudaErrorIllegalAddress, "%s is out of bounds: %zu bytes at offset %td of %u bytes of shared memory",
          instruction, bytes, offset, block.shared_bytes);
  check_alignment(thread, pointer, alignment, instruction);
  return offset;
}

void check_global(Thread& thread, const void* pointer, size_t bytes, Access access) {
  Allocation* allocation = thread.worker->launch->memory.find(pointer, bytes);
  if (!allocation) report_out_of_bounds(thread, pointer, bytes, access);
  const size_t offset = reinterpret_cast<uintptr_t>(pointer) - allocation->start;
  if (!thread.ordered) {
    const bool written = allocation->earlier.written.overlaps(offset, bytes);
    if (written || (access == Access::Write && allocation->earlier.read.overlaps(offset, bytes)))
      fault(thread, cudaErrorLaunchFailure,
            "%s before pdl_wait, at offset %zu of a %zu-byte allocation, of memory that a launch still running may %s",
            noun(access), offset, allocation->bytes, written ? "write" : "read");
  }
  (access == Access::Read ? allocation->current.read : allocation->current.written).insert(offset, bytes);
  if (access == Access::Write) thread.worker->launch->written_bytes += bytes;
}

void check_any_space(Thread& thread, const void* pointer, size_t bytes, Access access) {
  if (fiber_of(pointer) == thread.fiber) return check_accumulators(thread, pointer, access);
  if (within(pointer, bytes, thread.block->shared, thread.block->shared_bytes)) return;
  const Launch& launch = *thread.worker->launch;
  const bool constant = within(pointer, bytes, launch.parameters, launch.kernel.parameter_bytes) ||
                        within(pointer, bytes, __ehdr_start, _end - __ehdr_start);
  if (!constant || access == Access::Write) check_global(thread, pointer, bytes, access);
}

}  // namespace emulator

// ---- The compiler's hooks -----------------------------------------------------------------------

using emulator::Access;

struct SourceLocation {
  const char* file;
  uint32_t line, column;
};
struct AlignmentSite {
  SourceLocation location;
  const void* type;
  unsigned char alignment_log2;
};

extern "C" {

// The 16-byte hooks also see pairs of 8-byte fields. Vectors are left to the alignment sanitizer.
#define MLCC_ACCESS_HOOKS(BYTES, ALIGNMENT)                                                         \
  void __tsan_read##BYTES(void* p) { emulator::check_plain_access(p, BYTES, ALIGNMENT, Access::Read); } \
  void __tsan_write##BYTES(void* p) { emulator::check_plain_access(p, BYTES, ALIGNMENT, Access::Write); }
MLCC_ACCESS_HOOKS(1, 1)
MLCC_ACCESS_HOOKS(2, 2)
MLCC_ACCESS_HOOKS(4, 4)
MLCC_ACCESS_HOOKS(8, 8)
MLCC_ACCESS_HOOKS(16, 8)
#undef MLCC_ACCESS_HOOKS
void __tsan_read_range(void* p, size_t bytes) { emulator::check_plain_access(p, bytes, 1, Access::Read); }
void __tsan_write_range(void* p, size_t bytes) { emulator::check_plain_access(p, bytes, 1, Access::Write); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(const AlignmentSite* site, void* pointer) {
  emulator::fault(emulator::self(), cudaErrorMisalignedAddress,
                  "misaligned address: %s:%u needs %d-byte alignment, and got %p", site->location.file,
                  site->location.line, 1 << site->alignment_log2, pointer);
}

// A GPU would go on with garbage, but the host would kill the process.
void __ubsan_handle_divrem_overflow_abort(const SourceLocation* location, void*, void*) {
  emulator::fault(emulator::self(), cudaErrorLaunchFailure, "integer division by zero at %s:%u", location->file,
                  location->line);
}
}
