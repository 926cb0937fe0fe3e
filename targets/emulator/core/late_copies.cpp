#include "late_copies.h"

#include <emulator/instructions.h>

#include <algorithm>
#include <cstring>

namespace emulator {

bool LateCopies::takes(const CopyOperation& copy) {
  if (!options.strict) return false;
  const Allocation *to = memory_.find(copy.destination, copy.bytes), *from = memory_.find(copy.source, copy.bytes);
  return to && from && to->is_pinned != from->is_pinned;
}

bool LateCopies::begin(const CopyOperation& copy, cudaStream_t stream) {
  const Allocation* to = memory_.find(copy.destination, copy.bytes);
  const Allocation* on_device = to->is_pinned ? memory_.find(copy.source, copy.bytes) : to;
  if (on_device->last_launch > std::max(awaited_launches_[stream], finished_launches_)) return false;
  if (!to->is_pinned) std::memset(copy.destination, POISON, copy.bytes);
  ++copies_;
  pending_.push_back({copy, progress(stream)});
  return true;
}

void LateCopies::wait(cudaStream_t stream, const Progress& event) {
  awaited_launches_[stream] = std::max(awaited_launches_[stream], event.launches);
  pending_.remove_if([&](const Pending& own) {
    const bool is_due = own.start.stream == event.stream && own.start.copies <= event.copies;
    if (is_due) std::memmove(own.copy.destination, own.copy.source, own.copy.bytes);
    return is_due;
  });
}

void LateCopies::finish_all() {
  while (!pending_.empty()) wait(nullptr, progress(pending_.front().start.stream));
  finished_launches_ = memory_.launches();
}

}  // namespace emulator
