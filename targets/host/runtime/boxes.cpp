#include "boxes.h"

#include <algorithm>

namespace mlcc {
namespace {

// In bytes, with that of the whole array first.
Extents strides_of(const Extents& shape, size_t element_bytes) {
  Extents strides(shape.size() + 1, element_bytes);
  for (size_t axis = shape.size(); axis-- > 0;) strides[axis] = strides[axis + 1] * shape[axis];
  return strides;
}

// Cuts a box into as few sets of lines as it can, and calls `visit(to, from, bytes, count)` on each.
template <class Visit>
void for_each_plane(const Corner& to, const Corner& from, const Extents& box, size_t element_bytes, Visit visit) {
  if (std::count(box.begin(), box.end(), 0)) return;
  const Extents to_strides = strides_of(to.shape, element_bytes), from_strides = strides_of(from.shape, element_bytes);

  // A line takes in further axes for as long as it lies whole in both arrays.
  int outer = box.size();
  int64_t bytes = element_bytes;
  while (outer > 0 && bytes == to_strides[outer] && bytes == from_strides[outer]) bytes *= box[--outer];

  int64_t planes = 1;
  for (int axis = 0; axis < outer - 1; ++axis) planes *= box[axis];
  for (int64_t plane = 0; plane < planes; ++plane) {
    Lines target{to.array, size_t(to_strides[outer])}, source{from.array, size_t(from_strides[outer])};
    int64_t rest = plane;
    for (int axis = box.size(); axis-- > 0;) {
      const int64_t extent = axis < outer - 1 ? box[axis] : 1, position = rest % extent;
      rest /= extent;
      target.first += (to.index[axis] + position) * to_strides[axis + 1];
      source.first += (from.index[axis] + position) * from_strides[axis + 1];
    }
    visit(target, source, bytes, outer ? box[outer - 1] : 1);
  }
}

}  // namespace

void copy_box(Mover& mover, const Corner& to, const Corner& from, const Extents& box, size_t element_bytes) {
  for_each_plane(to, from, box, element_bytes, [&](auto... lines) { mover.copy(lines...); });
}

void clear_box(Mover& mover, const Corner& corner, const Extents& box, size_t element_bytes) {
  auto clear = [&](Lines lines, Lines, size_t bytes, size_t count) { mover.clear(lines, bytes, count); };
  for_each_plane(corner, corner, box, element_bytes, clear);
}

}  // namespace mlcc
