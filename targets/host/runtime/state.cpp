#include "state.h"

#include <algorithm>
#include <cinttypes>

#include "failure.h"

namespace mlcc {
namespace {

int tensor_count() { return State::tables().info.tensor_count; }
const StateTensor& layout_of(int tensor) { return State::tables().tensors[tensor]; }
const mlcc_tensor_info& info_of(int tensor) { return State::tables().info.tensors[tensor]; }

const mlcc_dimension_info& range_of(int size) {
  const int own = size - description.info.dimension_count;
  return own < 0 ? description.info.dimensions[size] : State::tables().info.sizes[own];
}

// The axis of a tensor that has this size, or -1.
int axis_of(int tensor, int size) {
  for (int axis = 0; size >= 0 && axis < info_of(tensor).rank; ++axis)
    if (layout_of(tensor).axes[axis].size == size) return axis;
  return -1;
}

bool is_appended(int tensor) { return layout_of(tensor).writing == Writing::Appended; }

// The batch, as the first tensor that has one sees it.
StateAxis row_axis() {
  for (int tensor = 0; tensor < tensor_count(); ++tensor)
    if (const int axis = layout_of(tensor).row_axis; axis >= 0) return layout_of(tensor).axes[axis];
  return {1, -1};
}

void check_tensor(int tensor) {
  if (tensor < 0 || tensor >= tensor_count())
    fail(MLCC_INVALID_ARGUMENT, "there is no tensor %d among the %d of the state", tensor, tensor_count());
}

}  // namespace

State::State(Ports& ports, char* arena, Mover& mover)
    : ports_(ports), arena_(arena), mover_(mover), following_(tables().info.size_count),
      row_lengths_(row_axis().capacity) {}

// ---- Shapes -------------------------------------------------------------------------------------

int64_t State::rows() const { return row_axis().size < 0 ? row_axis().capacity : size(row_axis().size); }

int64_t State::row_length(int64_t row) const {
  if (row < 0 || row >= rows()) fail(MLCC_INVALID_ARGUMENT, "there is no row %" PRId64 " among %" PRId64, row, rows());
  return row_lengths_[row];
}

Extents State::shape(int tensor) const {
  check_tensor(tensor);
  Extents extents;
  for (int axis = 0; axis < info_of(tensor).rank; ++axis) {
    const StateAxis& own = layout_of(tensor).axes[axis];
    extents.push_back(own.size < 0 ? own.capacity : size(own.size));
  }
  return extents;
}

Corner State::corner(int tensor) const {
  Corner start{arena_ + layout_of(tensor).offset, {}, Extents(info_of(tensor).rank)};
  for (int axis = 0; axis < info_of(tensor).rank; ++axis) start.shape.push_back(layout_of(tensor).axes[axis].capacity);
  return start;
}

// The box of a row's own entries. It moves `start` there.
Extents State::row_box(int tensor, Corner& start, int64_t row) const {
  Extents box = shape(tensor);
  box[layout_of(tensor).row_axis] = 1, start.index[layout_of(tensor).row_axis] = row;
  if (const int axis = axis_of(tensor, tables().length); axis >= 0) {
    box[axis] = row_lengths_[row];
    start.index[axis] = is_appended(tensor) ? length() - box[axis] : 0;
  }
  return box;
}

// ---- Runs ---------------------------------------------------------------------------------------

void State::check_room() const {
  for (int index = 0; index < description.info.dimension_count + tables().info.size_count; ++index) {
    const mlcc_dimension_info& range = range_of(index);
    const int64_t value = ports_.sizes()[index];
    if (is_own(index) && value > range.high)
      fail(MLCC_INVALID_ARGUMENT,
           "the context is full: '%s' is %" PRId64 ", and the model was compiled for at most %" PRId64
           ". Reset the context or cut it back, or compile with a longer --dim", range.name, value, range.high);

    for (int tensor = 0; tensor < tensor_count() && value != size(index); ++tensor)
      if (axis_of(tensor, index) >= 0)
        fail(MLCC_INVALID_ARGUMENT, "'%s' is %" PRId64 ", but the state has %" PRId64 ": reset the context first",
             range.name, value, size(index));
  }
}

void State::advance() {
  if (!tensor_count()) return;
  fill();
  const int64_t before = length();
  for (size_t own = 0; own < following_.size(); ++own)
    ports_.keep_size(description.info.dimension_count + own, following_[own]);
  for (int64_t row = 0; row < rows(); ++row)
    row_lengths_[row] = std::max<int64_t>(row_lengths_[row] + length() - before, 0);
}

// From here on, the dimensions that the state shares with the inputs are its own.
void State::fill() {
  if (is_empty_) held_ = ports_.sizes();
  is_empty_ = false;
}

// ---- Changes between runs -----------------------------------------------------------------------

// What a smaller size cuts off is cleared.
void State::resize(int index, int64_t value) {
  for (int tensor = 0; tensor < tensor_count() && value < size(index); ++tensor) {
    if (const int axis = axis_of(tensor, index); axis >= 0) {
      Corner start = corner(tensor);
      Extents box = shape(tensor);
      start.index[axis] = value, box[axis] -= value;
      clear_box(mover_, start, box, info_of(tensor).element_bytes);
    }
  }
  ports_.keep_size(index, held_[index] = value);
}

void State::reset() {
  for (int tensor = 0; tensor < tensor_count(); ++tensor)
    clear_box(mover_, corner(tensor), shape(tensor), info_of(tensor).element_bytes);
  for (int own = 0; own < tables().info.size_count; ++own) ports_.keep_size(description.info.dimension_count + own, 0);
  std::fill(row_lengths_.begin(), row_lengths_.end(), 0);
  is_empty_ = true;
}

void State::truncate(int64_t kept) {
  for (int tensor = 0; tensor < tensor_count(); ++tensor)
    if (layout_of(tensor).writing != Writing::Kept && (layout_of(tensor).writing == Writing::Replaced ||
                                                       axis_of(tensor, tables().length) < 0))
      fail(MLCC_INVALID_ARGUMENT, "'%s' does not grow with each run, so it cannot be cut back: keep a copy of the "
           "context instead", info_of(tensor).name);
  if (kept < 0 || kept > length())
    fail(MLCC_INVALID_ARGUMENT, "a state of length %" PRId64 " cannot be cut back to %" PRId64, length(), kept);
  if (kept == length()) return;

  for (int64_t& own : row_lengths_)
    own = tables().info.pads_in_front ? std::max<int64_t>(own - length() + kept, 0) : std::min(own, kept);
  resize(tables().length, kept);
}

void State::copy_from(const State& source) {
  if (&source == this) return;
  reset();
  if (source.is_empty_) return;

  fill();
  for (int tensor = 0; tensor < tensor_count(); ++tensor) {
    for (int axis = 0; axis < info_of(tensor).rank; ++axis)
      if (const int index = layout_of(tensor).axes[axis].size; index >= 0) resize(index, source.size(index));
    copy_box(mover_, corner(tensor), source.corner(tensor), shape(tensor), info_of(tensor).element_bytes);
  }
  row_lengths_ = source.row_lengths_;
}

void State::read(int tensor, void* host) const {
  const Extents box = shape(tensor);
  const Corner dense{static_cast<char*>(host), box, Extents(box.size())};
  copy_box(mover_, dense, corner(tensor), box, info_of(tensor).element_bytes);
}

void State::write(int tensor, const int64_t* extents, const void* host) {
  check_tensor(tensor);
  const mlcc_tensor_info& info = info_of(tensor);
  for (int axis = 0; axis < info.rank; ++axis) {
    const StateAxis& own = layout_of(tensor).axes[axis];
    const int64_t least = own.size < 0 ? own.capacity : range_of(own.size).low;
    if (extents[axis] < least || extents[axis] > own.capacity)
      fail(MLCC_INVALID_ARGUMENT, "axis %d of '%s' is %" PRId64 ", but must be %" PRId64 " to %" PRId64, axis,
           info.name, extents[axis], least, own.capacity);
  }

  fill();
  for (int axis = 0; axis < info.rank; ++axis)
    if (const int index = layout_of(tensor).axes[axis].size; index >= 0) resize(index, extents[axis]);
  const Extents box = shape(tensor);
  const Corner dense{static_cast<char*>(const_cast<void*>(host)), box, Extents(box.size())};
  copy_box(mover_, corner(tensor), dense, box, info.element_bytes);
  for (int64_t row = 0; row < int64_t(row_lengths_.size()); ++row) row_lengths_[row] = row < rows() ? length() : 0;
}

// ---- Rows ---------------------------------------------------------------------------------------

void State::check_rows(int64_t row, int64_t rows) const {
  for (int tensor = 0; tensor < tensor_count(); ++tensor)
    if (layout_of(tensor).row_axis < 0)
      fail(MLCC_INVALID_ARGUMENT, "no axis of '%s' is known to be the batch: let that vary, with --dim",
           info_of(tensor).name);
  if (row < 0 || row >= rows) fail(MLCC_INVALID_ARGUMENT, "there is no row %" PRId64 " among %" PRId64, row, rows);
}

void State::clear_row(int64_t row) {
  for (int tensor = 0; tensor < tensor_count(); ++tensor) {
    Corner start = corner(tensor);
    const Extents box = row_box(tensor, start, row);
    clear_box(mover_, start, box, info_of(tensor).element_bytes);
  }
  row_lengths_[row] = 0;
}

// Makes the length that of the longest row, by taking padding away in front or adding some.
void State::fit_length() {
  const int64_t longest = *std::max_element(row_lengths_.begin(), row_lengths_.end()), before = length();
  if (longest == before) return;

  for (int tensor = 0; tensor < tensor_count(); ++tensor) {
    const int axis = axis_of(tensor, tables().length);
    if (axis < 0 || !is_appended(tensor)) continue;
    Corner to = corner(tensor), from = to;
    Extents box = shape(tensor);
    box[axis] = std::min(before, longest);
    to.index[axis] = longest - box[axis], from.index[axis] = before - box[axis];
    copy_box(mover_, to, from, box, info_of(tensor).element_bytes);

    box[axis] = to.index[axis];
    clear_box(mover_, corner(tensor), box, info_of(tensor).element_bytes);
  }
  resize(tables().length, longest);
}

void State::reset_row(int64_t row) {
  check_rows(row, rows());
  clear_row(row);
  fit_length();
}

void State::copy_row(int64_t row, const State& source, int64_t source_row) {
  check_rows(row, row_lengths_.size());
  check_rows(source_row, source.rows());
  if (&source == this && row == source_row) return;

  const int first_own = description.info.dimension_count, batch = row_axis().size;
  for (int index = first_own; index < first_own + tables().info.size_count; ++index)
    if (index != tables().length && !is_empty_ && size(index) != source.size(index))
      fail(MLCC_INVALID_ARGUMENT, "the two contexts differ in '%s'", range_of(index).name);

  const int64_t held_rows = batch < 0 ? 0 : is_empty_ ? range_of(batch).low : rows();
  fill();
  for (int index = first_own; index < first_own + tables().info.size_count; ++index)
    if (index != tables().length) resize(index, source.size(index));
  if (batch >= 0) resize(batch, std::max(held_rows, row + 1));

  clear_row(row);
  row_lengths_[row] = source.row_lengths_[source_row];
  fit_length();
  for (int tensor = 0; tensor < tensor_count(); ++tensor) {
    Corner to = corner(tensor), from = source.corner(tensor);
    source.row_box(tensor, from, source_row);
    const Extents box = row_box(tensor, to, row);
    copy_box(mover_, to, from, box, info_of(tensor).element_bytes);
  }
}

}  // namespace mlcc
