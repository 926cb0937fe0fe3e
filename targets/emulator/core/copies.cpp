// Atomics, cp.async, and the contiguous copies that count on an mbarrier.
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

void perform(const AsyncCopy& copy) {
  if (copy.source_bytes == 16) return void(std::memcpy(copy.destination, copy.source, 16));
  std::memset(copy.destination, 0, copy.size);
  if (copy.source_bytes) std::memcpy(copy.destination, copy.source, copy.source_bytes);
}

void check_atomic(Thread& thread, const void* address, int bytes, Access access) {
  check_alignment(thread, address, bytes, "an atomic");
  if (options.strict) check_any_space(thread, address, bytes, access);
}

void check_bulk(Thread& thread, const void* source, uint32_t bytes) {
  check_alignment(thread, source, 16, "a bulk copy");
  if (bytes % 16) fault(thread, cudaErrorIllegalInstruction, "a bulk copy of %u bytes, not a multiple of 16", bytes);
}

template <class T> uint64_t load_word(const void* address) {
  return __atomic_load_n(static_cast<const T*>(address), __ATOMIC_SEQ_CST);
}
template <class T> uint64_t swap_word(void* address, uint64_t expected, uint64_t desired) {
  return __sync_val_compare_and_swap(static_cast<T*>(address), T(expected), T(desired));
}

}  // namespace

uint64_t atomic_load(const void* address, int bytes) {
  check_atomic(self(), address, bytes, Access::Read);
  return (bytes == 2 ? load_word<uint16_t> : bytes == 4 ? load_word<uint32_t> : load_word<uint64_t>)(address);
}

uint64_t atomic_compare_and_swap(void* address, int bytes, uint64_t expected, uint64_t desired) {
  Thread& thread = self();
  check_atomic(thread, address, bytes, Access::Write);
  const auto swap = bytes == 2 ? swap_word<uint16_t> : bytes == 4 ? swap_word<uint32_t> : swap_word<uint64_t>;
  const uint64_t seen = swap(address, expected, desired);
  if (seen == expected && seen != desired) thread.worker->fruitless_yields = 0;
  return seen;
}

void cp_async(void* destination, const void* source, int size, int source_bytes) {
  Thread& thread = self();
  shared_offset(thread, destination, size, size, "cp.async");
  if (source_bytes < 0 || source_bytes > size)
    fault(thread, cudaErrorIllegalInstruction, "a cp.async of %d bytes cannot read %d", size, source_bytes);
  if (source_bytes) check_alignment(thread, source, size, "cp.async");
  const AsyncCopy copy{thread.copies.groups, destination, source, size, source_bytes};
  if (!options.strict) return perform(copy);
  if (source_bytes) check_global(thread, source, source_bytes, Access::Read);
  std::memset(destination, POISON, size);
  thread.copies.issue() = copy;
  thread.has_issued = true;
}

void cp_async_commit() { ++self().copies.groups; }

void cp_async_wait(int pending) {
  Thread& thread = self();
  complete_copies(thread, thread.copies.due(pending));
}

void complete_copies(Thread& thread, size_t count) {
  for (size_t i = 0; i < count; ++i) perform(thread.copies.operations[i]);
  thread.copies.retire(count);
}

void bulk_prefetch(const void* source, uint32_t bytes) {
  if (options.compute_capability >= 90) check_bulk(self(), source, bytes);
}

void bulk_load(void* destination, const void* source, uint32_t bytes, uint64_t* barrier) {
  Thread& thread = self();
  check_bulk(thread, source, bytes);
  const uint32_t offset = shared_offset(thread, destination, bytes, 16, "a bulk copy");
  if (options.strict) check_global(thread, source, bytes, Access::Read);
  start_transfer(thread, *thread.block, barrier, {offset, bytes, std::nullopt, source});
}

void store_to_peer(void* destination, const void* value, int bytes, uint64_t* barrier, int rank) {
  Thread& thread = self();
  Transfer transfer{shared_offset(thread, destination, bytes, bytes, "st.async"), uint32_t(bytes), std::nullopt};
  std::memcpy(transfer.value, value, bytes);
  start_transfer(thread, block_of_rank(thread, rank), barrier, transfer);
}

}  // namespace emulator
