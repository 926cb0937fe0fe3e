// Copies and clears parts of dense arrays, on whatever device they are.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

namespace mlcc {

using Extents = std::vector<int64_t>;

// Runs of memory at a fixed distance from each other.
struct Lines {
  char* first;
  size_t pitch;
};

// What a backend provides. Its work is in order, and is over once `wait` returns.
class Mover {
 public:
  // Either side may be the host's. A line may overlap its own copy.
  virtual void copy(Lines to, Lines from, size_t bytes, size_t count) = 0;
  virtual void clear(Lines lines, size_t bytes, size_t count) = 0;
  virtual void wait() = 0;

 protected:
  ~Mover() = default;
};

// A place in a dense array, at which a box starts.
struct Corner {
  char* array;
  Extents shape, index;
};

void copy_box(Mover& mover, const Corner& to, const Corner& from, const Extents& box, size_t element_bytes);
void clear_box(Mover& mover, const Corner& corner, const Extents& box, size_t element_bytes);

}  // namespace mlcc
