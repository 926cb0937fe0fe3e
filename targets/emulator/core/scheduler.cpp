// Which thread runs next. A warp runs until none of its lanes can go on, and then gives way to another:
// the oldest in fast mode, a random one in strict mode. That drives warps as far apart as their barriers
// allow. A thread holds a fiber only while it is under way, so those that never wait all share one.
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

// Yields in a row, with no barrier completed, atomic written or thread finished, that count as a deadlock.
constexpr uint32_t MOST_FRUITLESS_YIELDS = 1 << 22;

Warp* dequeue(Worker& worker) {
  if (worker.queue.empty()) return nullptr;
  if (options.strict) {
    Random& random = worker.launch->random;
    std::swap(worker.queue.front(), worker.queue[random.below(worker.queue.size())]);
    worker.first_lane = random.below(32);
  }
  Warp* warp = worker.queue.front();
  worker.queue.pop_front();
  return warp;
}

void change_warp(Worker& worker) {
  Warp* previous = worker.running;
  worker.running = dequeue(worker);
  if (!previous) return;
  previous->scheduled = false;
  if (const uint32_t yielded = std::exchange(previous->yielded, 0)) wake(*previous, yielded);
  if (!worker.running) worker.running = dequeue(worker);
}

inline Thread* pick_thread(Worker& worker) {
  if (!worker.running || !worker.running->ready) change_warp(worker);
  Warp* warp = worker.running;
  if (!warp) return nullptr;
  const uint32_t onwards = warp->ready & ALL_LANES << worker.first_lane;
  const int lane = __builtin_ctz(onwards ? onwards : warp->ready);
  warp->ready &= ~(1u << lane);
  return warp->threads + lane;
}

[[noreturn]] void report_deadlock(Worker& worker) {
  constexpr int MOST_LISTED = 4;
  Thread* listed[MOST_LISTED];
  int count = 0;
  char text[320] = "";
  for (Cluster& cluster : worker.clusters)
    for (Block& block : cluster.blocks)
      for (Thread& thread : block.threads) {
        bool wanted = thread.fiber && count < MOST_LISTED;
        for (int i = 0; i < count; ++i) wanted = wanted && std::strcmp(listed[i]->waiting_for, thread.waiting_for);
        if (!wanted) continue;
        const size_t length = std::strlen(text);
        std::snprintf(text + length, sizeof text - length, "%swarp %d waits at %s", count ? ", " : "",
                      thread.warp->index, thread.waiting_for);
        listed[count++] = &thread;
      }
  fault(*listed[0], cudaErrorLaunchFailure, "deadlock: %s", text);
}

void finish_operations(Thread& thread) {
  if (options.strict && !thread.multiplies.operations.empty())
    fault(thread, cudaErrorLaunchFailure, "the thread exited with a wgmma that it never waited for");
  thread.multiplies.operations.clear();
  complete_copies(thread, thread.copies.operations.size());
  for (const TensorStore& store : thread.stores.operations)
    if (store.rows.empty())
      fault(thread, cudaErrorLaunchFailure, "the thread exited before its TMA store had read shared memory");
  complete_stores(thread, thread.stores.operations.size(), true);
  thread.has_issued = false;
}

void finish_block(Thread& last_thread) {
  Block& block = *last_thread.block;
  Launch& launch = *last_thread.worker->launch;
  --last_thread.worker->live_blocks;
  if (!options.strict) return;
  for (const Mbarrier& barrier : block.mbarriers)
    if (!barrier.transfers.empty())
      fault(last_thread, cudaErrorLaunchFailure, "the block exited with a copy to shared memory never waited for");
  if (block.waited) launch.waited = true;
  if (block.waited && !block.triggered_unordered) launch.holds_back_dependents = true;
}

inline void finish_thread(Thread& thread) {
  if (thread.has_issued) finish_operations(thread);
  Warp& warp = *thread.warp;
  warp.live &= ~(1u << thread.lane);
  if (warp.arrived) leave_collectives(warp);
  leave_barriers(thread);
  if (!warp.live && !thread.block->live_warps) finish_block(thread);
  thread.worker->fruitless_yields = 0;
  thread.fiber = nullptr;
}

[[noreturn]] void fiber_main() {
  Fiber& fiber = *fiber_of(__builtin_frame_address(0));
  Worker& worker = *fiber.thread->worker;
  const Launch& launch = *worker.launch;
  for (;;) {
    Thread& thread = *fiber.thread;
    thread.ordered = !launch.shape.programmatic;
    thread.cluster_arrivals = 0;
    launch.kernel.run(launch.parameters);
    finish_thread(thread);

    Thread* next = pick_thread(worker);
    if (next && !next->fiber) {
      next->fiber = &fiber, fiber.thread = next;
      continue;
    }
    if (!next && worker.live_blocks) report_deadlock(worker);
    worker.idle_fibers.push_back(&fiber);
    mlcc_switch_context(&fiber.context, next ? next->fiber->context : worker.host_context);
  }
}

bool give_fiber(Thread& thread) {
  Worker& worker = *thread.worker;
  if (worker.idle_fibers.empty()) {
    if (!(thread.fiber = worker.stacks.create(fiber_main))) return false;
  } else {
    thread.fiber = worker.idle_fibers.back();
    worker.idle_fibers.pop_back();
  }
  thread.fiber->thread = &thread;
  return true;
}

}  // namespace

void run_clusters(Worker& worker) {
  worker.running = nullptr;
  worker.queue.clear();
  worker.first_lane = worker.live_blocks = worker.fruitless_yields = 0;
  for (Cluster& cluster : worker.clusters)
    for (Block& block : cluster.blocks) {
      ++worker.live_blocks;
      for (Warp& warp : block.warps) wake(warp, warp.live);
    }
  Thread& first = *pick_thread(worker);
  if (!give_fiber(first)) throw std::bad_alloc();
  mlcc_switch_context(&worker.host_context, first.fiber->context);
}

void wake(Warp& warp, uint32_t lanes) {
  warp.ready |= lanes;
  if (warp.scheduled || !lanes) return;
  warp.scheduled = true;
  warp.threads->worker->queue.push_back(&warp);
}

void suspend(Thread& thread, const char* waiting_for) {
  thread.waiting_for = waiting_for;
  Thread* next = pick_thread(*thread.worker);
  if (next == &thread) return;
  if (!next) report_deadlock(*thread.worker);
  if (!next->fiber && !give_fiber(*next)) fault(thread, cudaErrorMemoryAllocation, "no memory for its threads' stacks");
  mlcc_switch_context(&thread.fiber->context, next->fiber->context);
}

void yield() {
  Thread& thread = self();
  if (++thread.worker->fruitless_yields > MOST_FRUITLESS_YIELDS)
    fault(thread, cudaErrorLaunchFailure, "deadlock: it spins on something that no running thread will change");
  thread.warp->yielded |= 1u << thread.lane;
  suspend(thread, "a spin-wait");
}

void fault(Thread& thread, cudaError_t error, const char* format, ...) {
  Launch& launch = *thread.worker->launch;
  if (cudaError_t none = cudaSuccess; launch.error.compare_exchange_strong(none, error)) {
    char cause[340];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const unsigned *block = thread.block->index, *index = thread.index;
    std::snprintf(launch.fault, sizeof launch.fault, "%s (block %u,%u,%u, thread %u,%u,%u)", cause, block[0], block[1],
                  block[2], index[0], index[1], index[2]);
  }
  void* abandoned;
  mlcc_switch_context(&abandoned, thread.worker->host_context);
  __builtin_unreachable();
}

void trap(const char* cause) { fault(self(), cudaErrorLaunchFailure, "%s", cause); }

}  // namespace emulator
