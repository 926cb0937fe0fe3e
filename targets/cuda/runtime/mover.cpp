#include "mover.h"

namespace mlcc {

void StreamMover::copy(Lines to, Lines from, size_t bytes, size_t count) {
  const bool overlaps = to.first < from.first + bytes && from.first < to.first + bytes;
  if (!overlaps) return copy_apart(to, from, bytes, count);

  if (spare_bytes_ < bytes * count) {
    wait();
    spare_bytes_ = 0;
    spare_ = allocate(2 * bytes * count, "moving the state");
    spare_bytes_ = 2 * bytes * count;
  }
  const Lines spare{static_cast<char*>(spare_.get()), bytes};
  copy_apart(spare, from, bytes, count);
  copy_apart(to, spare, bytes, count);
}

// A pitch has a limit, which a single line need not meet.
void StreamMover::copy_apart(Lines to, Lines from, size_t bytes, size_t count) {
  check(count == 1 ? cudaMemcpyAsync(to.first, from.first, bytes, cudaMemcpyDefault, stream_)
                   : cudaMemcpy2DAsync(to.first, to.pitch, from.first, from.pitch, bytes, count, cudaMemcpyDefault, stream_),
        "copying the context's memory");
}

void StreamMover::clear(Lines lines, size_t bytes, size_t count) {
  check(count == 1 ? cudaMemsetAsync(lines.first, 0, bytes, stream_)
                   : cudaMemset2DAsync(lines.first, lines.pitch, 0, bytes, count, stream_),
        "clearing the state");
}

void StreamMover::wait() { check(cudaStreamSynchronize(stream_), "running the model"); }

}  // namespace mlcc
