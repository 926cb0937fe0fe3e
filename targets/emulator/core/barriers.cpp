// Block barriers, the cluster barrier and dependent launch. A barrier passes on "ordered after pdl_wait"
// from any thread that arrives at it to all that wait for it. Threads that have exited count as arrived.
#include "machine.h"

namespace emulator {
namespace {

struct BarrierOperands {
  int id, threads;
  bool waits;
  int votes;
};

void release_if_complete(Block& block, BlockBarrier& barrier) {
  const int expected = barrier.expected_warps ? barrier.expected_warps : block.live_warps;
  if (!barrier.arrived_warps || barrier.arrived_warps < expected) return;
  for_each_bit(barrier.waiting_warps, [&](int index) {
    Warp& warp = block.warps[index];
    if (barrier.votes)
      for_each_bit(warp.live, [&](int lane) { warp.operands<BarrierOperands>(lane).votes = barrier.votes; });
    if (barrier.ordered) mark_ordered(warp, warp.live);
    wake(warp, warp.live);
  });
  barrier = {};
  block.threads[0].worker->fruitless_yields = 0;
}

// Hardware counts whole warps, so the lanes meet first.
void arrive_as_warp(Warp& warp, uint32_t lanes) {
  Thread& first = warp.threads[__builtin_ctz(lanes)];
  const BarrierOperands operands = warp.operands<BarrierOperands>(first.lane);
  if (unsigned(operands.id) >= 16 || operands.threads % 32)
    fault(first, cudaErrorIllegalInstruction, "barrier %d of %d threads: ids are 0 to 15, and counts whole warps",
          operands.id, operands.threads);
  BlockBarrier& barrier = first.block->barriers[operands.id];
  auto count = [&](int warps) { return warps ? warps : int(first.block->warps.size()); };
  if (barrier.arrived_warps && count(barrier.expected_warps) != count(operands.threads / 32))
    fault(first, cudaErrorIllegalInstruction, "warps disagree on how many threads meet at barrier %d", operands.id);
  barrier.expected_warps = operands.threads / 32;
  ++barrier.arrived_warps;
  barrier.ordered |= any_ordered(warp, lanes);
  for_each_bit(lanes, [&](int lane) { barrier.votes += warp.operands<BarrierOperands>(lane).votes; });
  if (operands.waits) barrier.waiting_warps |= 1u << warp.index;
  else wake(warp, lanes);
  release_if_complete(*first.block, barrier);
}

void release_if_complete(Cluster& cluster) {
  if (!cluster.arrived_threads || cluster.arrived_threads < cluster.live_threads) return;
  cluster.arrived_threads = 0;
  ++cluster.generation;
  cluster.ordered = cluster.open_ordered;
  for (Thread* waiter : cluster.waiters) wake(*waiter);
  cluster.waiters.clear();
}

}  // namespace

int block_barrier(int id, int threads, bool vote) {
  BarrierOperands operands{id, threads, true, vote};
  join(self(), ALL_LANES, id ? "a named barrier" : "__syncthreads", arrive_as_warp, &operands);
  return operands.votes;
}

void block_barrier_arrive(int id, int threads) {
  BarrierOperands operands{id, threads, false, 0};
  join(self(), ALL_LANES, "a named barrier's arrival", arrive_as_warp, &operands);
}

void cluster_arrive() {
  Thread& thread = self();
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals++ != cluster.generation)
    fault(thread, cudaErrorIllegalInstruction, "it arrived at the cluster barrier twice without waiting");
  ++cluster.arrived_threads;
  cluster.open_ordered |= thread.ordered;
  release_if_complete(cluster);
}

void cluster_wait() {
  Thread& thread = self();
  Cluster& cluster = *thread.block->cluster;
  if (!thread.cluster_arrivals) fault(thread, cudaErrorIllegalInstruction, "cluster_wait came before cluster_arrive");
  if (thread.cluster_arrivals != cluster.generation) {
    cluster.waiters.push_back(&thread);
    suspend(thread, "the cluster barrier");
  }
  thread.ordered |= cluster.ordered;
}

void leave_barriers(Thread& thread) {
  Block& block = *thread.block;
  if (!thread.warp->live) {
    --block.live_warps;
    release_if_complete(block, block.barriers[0]);
  }
  Cluster& cluster = *block.cluster;
  --cluster.live_threads;
  cluster.arrived_threads -= thread.cluster_arrivals > cluster.generation;
  release_if_complete(cluster);
}

// Launches run one after another here, so these two only take notes for strict mode's checks.
void pdl_wait() {
  Thread& thread = self();
  thread.ordered = thread.block->waited = true;
}

void pdl_launch_dependents() {
  Thread& thread = self();
  if (!thread.ordered) thread.block->triggered_unordered = true;
}

}  // namespace emulator
