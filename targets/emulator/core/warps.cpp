// A thread's place in the grid, and the instructions that a warp's lanes execute together.
#include "machine.h"

namespace emulator {
namespace {

unsigned along(dim3 size, int axis) { return axis == 0 ? size.x : axis == 1 ? size.y : size.z; }

// Runs the collective at which `thread` waits, if the last of its lanes has arrived.
inline void try_collective(Thread& thread) {
  Warp& warp = *thread.warp;
  const uint32_t lanes = thread.collective_mask & warp.live;
  if (lanes & ~warp.arrived) return;
  bool same_mask = true, same_instruction = true;
  for_each_bit(lanes, [&](int lane) {
    same_mask &= (warp.threads[lane].collective_mask & warp.live) == lanes;
    same_instruction &= warp.threads[lane].collective == thread.collective;
  });
  if (!same_mask) return;  // Some are held up at an earlier instruction.
  if (!same_instruction)
    fault(thread, cudaErrorIllegalInstruction, "only some lanes of the warp reached %s", thread.waiting_for);
  warp.arrived &= ~lanes;
  thread.collective(warp, lanes);
}

struct Exchange {
  uint64_t given, received;
  int source_lane;
};

void release_synchronized(Warp& warp, uint32_t lanes) {
  if (any_ordered(warp, lanes)) mark_ordered(warp, lanes);
  wake(warp, lanes);
}

void run_shuffle(Warp& warp, uint32_t lanes) {
  for_each_bit(lanes, [&](int lane) {
    Exchange& own = warp.operands<Exchange>(lane);
    own.received = lanes >> own.source_lane & 1 ? warp.operands<Exchange>(own.source_lane).given : ~0ull;
  });
  release_synchronized(warp, lanes);
}

void run_ballot(Warp& warp, uint32_t lanes) {
  uint32_t votes = 0;
  for_each_bit(lanes, [&](int lane) { votes |= warp.operands<uint32_t>(lane) << lane; });
  for_each_bit(lanes, [&](int lane) { warp.operands<uint32_t>(lane) = votes; });
  release_synchronized(warp, lanes);
}

}  // namespace

unsigned thread_index(int axis) { return self().index[axis]; }
unsigned block_index(int axis) { return self().block->index[axis]; }
unsigned block_size(int axis) { return along(self().worker->launch->shape.block, axis); }
unsigned grid_size(int axis) { return along(self().worker->launch->shape.grid, axis); }
int lane_index() { return self().lane; }
int cluster_rank() { return self().block->rank; }
unsigned char* shared_base() { return self().block->shared; }
uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - self().block->shared + SHARED_WINDOW_START;
}

void join(Thread& thread, uint32_t mask, const char* instruction, Collective collective, void* operands) {
  if (!(mask >> thread.lane & 1))
    fault(thread, cudaErrorIllegalInstruction, "the mask of %s leaves out the lane that calls it", instruction);
  thread.collective = collective, thread.collective_mask = mask, thread.operands = operands;
  thread.waiting_for = instruction;
  thread.warp->arrived |= 1u << thread.lane;
  try_collective(thread);
  suspend(thread, instruction);
}

void leave_collectives(Warp& warp) {
  for_each_bit(warp.arrived, [&](int lane) {
    if (warp.arrived >> lane & 1) try_collective(warp.threads[lane]);
  });
}

void require_whole_warp(Warp& warp, uint32_t lanes) {
  Thread& first = warp.threads[__builtin_ctz(lanes)];
  if (lanes != ALL_LANES) fault(first, cudaErrorIllegalInstruction, "%s needs all 32 lanes", first.waiting_for);
}

bool any_ordered(const Warp& warp, uint32_t lanes) {
  bool ordered = false;
  if (options.strict) for_each_bit(lanes, [&](int lane) { ordered |= warp.threads[lane].ordered; });
  return ordered;
}

void mark_ordered(Warp& warp, uint32_t lanes) {
  for_each_bit(lanes, [&](int lane) { warp.threads[lane].ordered = true; });
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  Exchange exchange{value, 0, source_lane & 31};
  join(self(), mask, "a shuffle", run_shuffle, &exchange);
  return exchange.received;
}

uint32_t ballot(uint32_t mask, bool vote) {
  uint32_t votes = vote;
  join(self(), mask, "a vote or __syncwarp", run_ballot, &votes);
  return votes;
}

}  // namespace emulator
