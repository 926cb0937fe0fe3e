// mbarriers, and the transfers that count on them. In strict mode a transfer's destination holds NaN from
// its issue, and its data lands at the last moment: when someone waits for a phase that lacks nothing else.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

// An mbarrier's 8 bytes hold this and its index in the block, so that overwriting one is noticed.
constexpr uint64_t MBARRIER_TAG = 0x6d626172ull << 32;
constexpr int MOST_COUNTED = (1 << 20) - 1;

Mbarrier* initialized_at(Block& block, uint32_t offset) {
  uint64_t word;
  std::memcpy(&word, block.shared + offset, sizeof word);
  const uint64_t index = word - MBARRIER_TAG;
  return index < block.mbarriers.size() && block.mbarriers[index].offset == offset ? &block.mbarriers[index] : nullptr;
}

Mbarrier& find_mbarrier(Thread& thread, Block& block, const uint64_t* pointer) {
  const uint32_t offset = shared_offset(thread, pointer, 8, 8, "an mbarrier");
  if (Mbarrier* barrier = initialized_at(block, offset)) return *barrier;
  fault(thread, cudaErrorIllegalInstruction,
        "the mbarrier at shared offset %u of rank %d is not initialised, or was overwritten", offset, block.rank);
}

void land(Block& block, Mbarrier& barrier, const Transfer& transfer) {
  if (transfer.box) load_box(*transfer.box, block.shared, transfer.offset);
  else std::memcpy(block.shared + transfer.offset, transfer.source ? transfer.source : transfer.value, transfer.bytes);
  barrier.missing_bytes -= transfer.bytes;
}

// Ends the open phase if it can end, and says whether it did.
bool advance(Block& block, Mbarrier& barrier, bool awaited) {
  if (barrier.missing_arrivals) return false;
  if (barrier.missing_bytes && (awaited || !barrier.waiters.empty())) {
    for (const Transfer& transfer : barrier.transfers) land(block, barrier, transfer);
    barrier.transfers.clear();
  }
  if (barrier.missing_bytes) return false;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.ordered = barrier.open_phase_ordered;
  for (Thread* waiter : barrier.waiters) waiter->ordered |= barrier.ordered, wake(*waiter);
  barrier.waiters.clear();
  block.threads[0].worker->fruitless_yields = 0;
  return true;
}

bool has_passed(Thread& thread, Mbarrier& barrier, uint32_t parity) {
  if (parity > 1) fault(thread, cudaErrorIllegalInstruction, "an mbarrier's parity is 0 or 1, not %u", parity);
  if (barrier.parity == parity && !advance(*thread.block, barrier, true)) return false;
  thread.ordered |= barrier.ordered;
  return true;
}

}  // namespace

Block& block_of_rank(Thread& thread, int rank) {
  if (rank == OWN_BLOCK) return *thread.block;
  std::vector<Block>& blocks = thread.block->cluster->blocks;
  if (size_t(rank) >= blocks.size())
    fault(thread, cudaErrorIllegalAddress, "there is no rank %d in a cluster of %zu", rank, blocks.size());
  if (!options.strict || rank == thread.block->rank) return blocks[rank];
  if (!thread.block->cluster->generation)
    fault(thread, cudaErrorIllegalAddress, "it touched the shared memory of rank %d before any cluster barrier", rank);
  if (!blocks[rank].live_warps)
    fault(thread, cudaErrorIllegalAddress, "it touched the shared memory of rank %d, which has exited", rank);
  return blocks[rank];
}

void mbarrier_init(uint64_t* pointer, int arrivals) {
  Thread& thread = self();
  Block& block = *thread.block;
  const uint32_t offset = shared_offset(thread, pointer, 8, 8, "an mbarrier");
  if (arrivals < 1 || arrivals > MOST_COUNTED)
    fault(thread, cudaErrorIllegalInstruction, "an mbarrier cannot count %d arrivals", arrivals);
  auto slot = std::find_if(block.mbarriers.begin(), block.mbarriers.end(),
                           [&](const Mbarrier& barrier) { return barrier.offset == offset; });
  if (slot == block.mbarriers.end()) slot = block.mbarriers.emplace(slot);
  else if (options.strict && slot->arrivals)
    fault(thread, cudaErrorIllegalInstruction, "the mbarrier at shared offset %u was never invalidated", offset);
  *pointer = MBARRIER_TAG + (slot - block.mbarriers.begin());
  *slot = {offset, arrivals, arrivals, 0, 0, false, false, {}, {}};
}

void mbarrier_invalidate(uint64_t* pointer) {
  Thread& thread = self();
  Mbarrier& barrier = find_mbarrier(thread, *thread.block, pointer);
  if (!barrier.waiters.empty() || !barrier.transfers.empty())
    fault(thread, cudaErrorIllegalInstruction, "the mbarrier at shared offset %u is invalidated in use", barrier.offset);
  barrier.arrivals = 0;
  std::memset(pointer, POISON, sizeof *pointer);
}

void mbarrier_arrive(uint64_t* pointer, int rank, uint32_t expected_bytes) {
  Thread& thread = self();
  Block& block = block_of_rank(thread, rank);
  Mbarrier& barrier = find_mbarrier(thread, block, pointer);
  if (!barrier.missing_arrivals && !advance(block, barrier, true))
    fault(thread, cudaErrorIllegalInstruction, "one arrival too many on the mbarrier at shared offset %u",
          barrier.offset);
  if ((barrier.missing_bytes += expected_bytes) > MOST_COUNTED)
    fault(thread, cudaErrorIllegalInstruction, "an mbarrier cannot count %u more bytes", expected_bytes);
  --barrier.missing_arrivals;
  barrier.open_phase_ordered |= thread.ordered;
  // Those that were let through go first, so that releasing a buffer too early does its harm.
  if (advance(block, barrier, false) && options.strict) yield();
}

bool mbarrier_try_wait(uint64_t* pointer, uint32_t parity) {
  Thread& thread = self();
  if (has_passed(thread, find_mbarrier(thread, *thread.block, pointer), parity)) return true;
  yield();
  return false;
}

void mbarrier_wait(uint64_t* pointer, uint32_t parity) {
  Thread& thread = self();
  Mbarrier& barrier = find_mbarrier(thread, *thread.block, pointer);
  if (has_passed(thread, barrier, parity)) return;
  barrier.waiters.push_back(&thread);
  suspend(thread, "an mbarrier");
}

void start_transfer(Thread& thread, Block& target, const uint64_t* pointer, const Transfer& transfer) {
  Mbarrier& barrier = find_mbarrier(thread, target, pointer);
  barrier.open_phase_ordered |= thread.ordered;
  if (options.strict) {
    std::memset(target.shared + transfer.offset, POISON, transfer.bytes);
    barrier.transfers.push_back(transfer);
  } else {
    land(target, barrier, transfer);
  }
  advance(target, barrier, false);
}

}  // namespace emulator
