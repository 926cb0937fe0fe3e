// Copies of a tensor map's box between global and shared memory.
#include <emulator/formats.h>

#include <algorithm>
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

constexpr int MOST_ROW_BYTES = 256 * 8;

// The bytes [begin, end) of a box's row lie inside the tensor, from `global` on. The rest do not exist.
struct Row {
  unsigned char* global;
  int begin, end;
};

void step_tiled(const Box& box, int64_t* position) {
  for (int axis = 1; axis < box.layout.rank; ++axis) {
    if ((position[axis] += box.layout.steps[axis]) < int64_t(box.origin[axis]) + box.layout.box[axis]) return;
    position[axis] = box.origin[axis];
  }
}

void step_im2col(const TensorLayout& layout, int64_t* position) {
  for (int axis = 1; axis < layout.rank - 1; ++axis) {
    if ((position[axis] += layout.steps[axis]) <= int64_t(layout.last[axis]) + layout.upper[axis - 1]) return;
    position[axis] = layout.lower[axis - 1];
  }
  position[layout.rank - 1] += layout.steps[layout.rank - 1];
}

// Calls `visit(offset in the unswizzled box, row)` for each row. A store clips only to whole 16-byte units.
template <class Visit> void for_each_row(const Box& box, Access access, Visit visit) {
  const TensorLayout& layout = box.layout;
  const int64_t row_bytes = layout.row_bytes(), first = int64_t(box.origin[0]) * layout.element_bytes;
  int64_t limit = (layout.last[0] + int64_t(1)) * layout.element_bytes;
  if (access == Access::Write) limit = (limit + 15) / 16 * 16;
  const int begin = std::clamp<int64_t>(-first, 0, row_bytes), end = std::clamp<int64_t>(limit - first, 0, row_bytes);

  int64_t position[5];
  std::copy_n(box.origin, 5, position);
  for (int64_t offset = 0, size = layout.box_bytes(); offset < size; offset += row_bytes) {
    bool inside = begin < end;
    int64_t address = first + begin;
    for (int axis = 1; axis < layout.rank; ++axis) {
      const uint64_t coordinate = position[axis] + box.offsets[axis];
      inside &= coordinate <= layout.last[axis];
      address += coordinate * layout.strides[axis - 1];
    }
    visit(offset, inside ? Row{layout.address + address, begin, end} : Row{nullptr, 0, 0});
    layout.im2col ? step_im2col(layout, position) : step_tiled(box, position);
  }
}

void check_im2col(Thread& thread, const Box& box) {
  const TensorLayout& layout = box.layout;
  const int spatial = layout.rank - 2;
  for (int axis = 1; axis <= spatial; ++axis) {
    if (box.offsets[axis] >> 16 / spatial)
      fault(thread, cudaErrorIllegalInstruction, "im2col offset %d exceeds %d bits", box.offsets[axis], 16 / spatial);
    if (box.origin[axis] < layout.lower[axis - 1] ||
        box.origin[axis] > int64_t(layout.last[axis]) + layout.upper[axis - 1])
      fault(thread, cudaErrorIllegalInstruction, "im2col starts at %d on axis %d, outside its bounding box",
            box.origin[axis], axis);
  }
}

Box checked_box(Thread& thread, const TensorBox& request) {
  Box box{};
  check_alignment(thread, request.map, 64, "a tensor map");
  if (options.strict) check_any_space(thread, request.map, sizeof(ptx::TensorMap), Access::Read);
  std::memcpy(&box.layout, request.map, sizeof box.layout);
  const TensorLayout& layout = box.layout;
  if (layout.encoded != TensorLayout::ENCODED)
    fault(thread, cudaErrorIllegalInstruction, "TMA was given a tensor map that was never encoded");
  if (layout.rank != request.rank || layout.im2col != bool(request.im2col_offsets))
    fault(thread, cudaErrorIllegalInstruction, "a %d-D %s TMA copy was given a %d-D %s tensor map", request.rank,
          request.im2col_offsets ? "im2col" : "tiled", layout.rank, layout.im2col ? "im2col" : "tiled");
  if (layout.swizzle_bytes && layout.row_bytes() != layout.swizzle_bytes)
    fault(thread, cudaErrorNotSupported, "rows of %d bytes under a %d-byte swizzle have no documented layout",
          layout.row_bytes(), layout.swizzle_bytes);
  std::copy_n(request.coordinates, request.rank, box.origin);
  if (int64_t(box.origin[0]) * layout.element_bytes % 16)
    fault(thread, cudaErrorMisalignedAddress, "a TMA box starts at element %d of a row, not on a 16-byte boundary",
          box.origin[0]);
  if (layout.im2col) {
    std::copy_n(request.im2col_offsets, request.rank - 2, box.offsets + 1);
    check_im2col(thread, box);
  }
  return box;
}

void check_rows(Thread& thread, const Box& box, Access access) {
  for_each_row(box, access, [&](int64_t, Row row) {
    if (row.global) check_global(thread, row.global, row.end - row.begin, access);
  });
}

void round_row(unsigned char* bytes, int count) {
  for (int i = 0; i < count; i += 4) {
    uint32_t word;
    std::memcpy(&word, bytes + i, 4);
    word = rounded_tf32(word);
    std::memcpy(bytes + i, &word, 4);
  }
}

}  // namespace

void load_box(const Box& box, unsigned char* shared, uint32_t start) {
  const TensorLayout& layout = box.layout;
  const int row_bytes = layout.row_bytes(), swizzle_bytes = layout.swizzle_bytes;
  for_each_row(box, Access::Read, [&](int64_t offset, Row row) {
    unsigned char staged[MOST_ROW_BYTES];
    const unsigned char* source = row.global;
    if (row.end - row.begin < row_bytes || layout.rounds_to_tf32) {
      std::memset(staged, 0, row_bytes);
      if (row.global) std::memcpy(staged + row.begin, row.global, row.end - row.begin);
      if (layout.rounds_to_tf32) round_row(staged, row_bytes);
      source = staged;
    }
    for (int i = 0; i < row_bytes; i += 16)
      std::memcpy(shared + swizzle(start + offset + i, swizzle_bytes), source + i, 16);
  });
}

void tma_prefetch(const TensorBox& request) { checked_box(self(), request); }

void tma_load(void* destination, const TensorBox& request, uint64_t* barrier, uint16_t ranks) {
  Thread& thread = self();
  const Box box = checked_box(thread, request);
  const uint32_t bytes = box.layout.box_bytes(), offset = shared_offset(thread, destination, bytes, 128, "a TMA load");
  if (options.strict) check_rows(thread, box, Access::Read);
  auto send_to = [&](int rank) { start_transfer(thread, block_of_rank(thread, rank), barrier, {offset, bytes, box}); };
  ranks ? for_each_bit(ranks, send_to) : send_to(OWN_BLOCK);
}

void tma_store(const TensorBox& request, const void* source) {
  Thread& thread = self();
  const Box box = checked_box(thread, request);
  if (*std::min_element(box.origin, box.origin + 5) < 0)
    fault(thread, cudaErrorIllegalInstruction, "a TMA store cannot start at a negative coordinate");
  const uint32_t offset = shared_offset(thread, source, box.layout.box_bytes(), 128, "a TMA store");
  if (options.strict) check_rows(thread, box, Access::Write);
  TensorStore& store = thread.stores.issue();
  store.box = box, store.offset = offset;
  if (options.strict) thread.has_issued = true;
  else complete_stores(thread, 1, true);
}

void tma_store_commit() { ++self().stores.groups; }

void tma_store_wait(int pending, bool until_written) {
  Thread& thread = self();
  complete_stores(thread, thread.stores.due(pending), until_written);
}

void complete_stores(Thread& thread, size_t count, bool write) {
  for (size_t index = 0; index < count; ++index) {
    TensorStore& store = thread.stores.operations[index];
    const TensorLayout& layout = store.box.layout;
    if (store.rows.empty()) {
      store.rows.resize(layout.box_bytes());
      for (size_t i = 0; i < store.rows.size(); i += 16)
        std::memcpy(&store.rows[i], thread.block->shared + swizzle(store.offset + i, layout.swizzle_bytes), 16);
    }
    if (!write) continue;
    for_each_row(store.box, Access::Write, [&](int64_t offset, Row row) {
      if (row.global) std::memcpy(row.global, &store.rows[offset + row.begin], row.end - row.begin);
    });
  }
  if (write) thread.stores.retire(count);
}

}  // namespace emulator
