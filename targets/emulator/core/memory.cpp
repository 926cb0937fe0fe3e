#include "memory.h"

#include <emulator/instructions.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace emulator {
namespace {

// Space on both sides of an allocation, so that an overrun does not land in a valid neighbour.
constexpr size_t MARGIN_BYTES = 4096;

// Calls `visit(index, mask)` for each 64-bit word that holds some of the range's bits.
template <class Visit> void for_each_word(size_t offset, size_t count, Visit visit) {
  while (count) {
    const size_t here = std::min(count, 64 - offset % 64);
    visit(offset / 64, ~0ull >> (64 - here) << offset % 64);
    offset += here, count -= here;
  }
}

}  // namespace

void ByteSet::insert(size_t offset, size_t bytes) {
  if (const size_t needed = (offset + bytes + 63) / 64; needed > words_.size()) words_.resize(needed);
  for_each_word(offset, bytes, [&](size_t index, uint64_t mask) { words_[index] |= mask; });
}

void ByteSet::insert(const ByteSet& other) {
  words_.resize(std::max(words_.size(), other.words_.size()));
  for (size_t i = 0; i < other.words_.size(); ++i) words_[i] |= other.words_[i];
}

bool ByteSet::overlaps(size_t offset, size_t bytes) const {
  bool found = false;
  for_each_word(offset, bytes,
                [&](size_t index, uint64_t mask) { found |= index < words_.size() && (words_[index] & mask); });
  return found;
}

void* Memory::allocate(size_t bytes) {
  void* block;
  if (bytes >> 48 || posix_memalign(&block, 256, bytes + 2 * MARGIN_BYTES)) return nullptr;
  char* pointer = static_cast<char*>(block) + MARGIN_BYTES;
  if (options.strict) std::memset(pointer, POISON, bytes);
  const auto start = reinterpret_cast<uintptr_t>(pointer);
  allocations_[start] = {start, bytes, {}, {}};
  return pointer;
}

bool Memory::release(void* pointer) {
  if (!allocations_.erase(reinterpret_cast<uintptr_t>(pointer))) return false;
  last_found_ = nullptr;
  std::free(static_cast<char*>(pointer) - MARGIN_BYTES);
  return true;
}

Allocation* Memory::find(const void* pointer, size_t bytes) {
  if (last_found_ && last_found_->contains(pointer, bytes)) return last_found_;
  auto after = allocations_.upper_bound(reinterpret_cast<uintptr_t>(pointer));
  if (after == allocations_.begin() || !(--after)->second.contains(pointer, bytes)) return nullptr;
  return last_found_ = &after->second;
}

const Allocation* Memory::nearest(const void* pointer) const {
  for (const auto& [start, allocation] : allocations_)
    if (reinterpret_cast<uintptr_t>(pointer) - (start - MARGIN_BYTES) < allocation.bytes + 2 * MARGIN_BYTES)
      return &allocation;
  return nullptr;
}

void Memory::retire_launch(bool keep_earlier) {
  remembers_launches_ = true;
  ++launches_;
  for (auto& [start, allocation] : allocations_) {
    if (!allocation.current.read.empty() || !allocation.current.written.empty()) allocation.last_launch = launches_;
    if (keep_earlier) {
      allocation.earlier.read.insert(allocation.current.read);
      allocation.earlier.written.insert(allocation.current.written);
    } else {
      std::swap(allocation.earlier, allocation.current);
    }
    allocation.current.read.clear(), allocation.current.written.clear();
  }
}

void Memory::forget_launches() {
  if (!remembers_launches_) return;
  remembers_launches_ = false;
  for (auto& [start, allocation] : allocations_) allocation.earlier.read.clear(), allocation.earlier.written.clear();
}

}  // namespace emulator
