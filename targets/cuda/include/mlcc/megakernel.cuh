// A whole model as one persistent kernel. Each block works through its own queue of tasks, and a task is a few tiles
// of one of the model's kernels, its *parts*.
//
// A block is the workers, which run the parts, and one more warp, the controller. Workers start a task at once, load
// its weights, and stop in `wait_inputs`. Meanwhile the controller polls the counters of the tasks that it depends on,
// lets the workers go on, and lays out the next task for them in shared memory.
//
// Data passes from one task to another along this chain, in which each link orders memory for the next:
//
//   stores -> block barrier -> release of a counter -> its acquire, which empties L1 -> proxy fence, for TMA
//          -> the `inputs_ready` mbarrier -> loads
#pragma once
#include <mlcc/ptx.cuh>

#define MLCC_MEGAKERNEL
// Otherwise nvcc hoists what every part derives from its thread's index out of the loop over tasks, and spills it.
#ifdef __CUDACC__
#define threadIdx (uint3{ptx::fresh_thread_index(), 0, 0})
#endif
#include <mlcc/kernel.cuh>

namespace mlcc::megakernel {

constexpr int MOST_WAITS = 11;
constexpr int COUNTER_WORDS = 32;                 // A cache line for each.
constexpr int PART_BARRIER = 13, TILE_BARRIER = 14, TASK_BARRIER = 15;  // Parts may use the numbers below these.

// A row of the table that megakernel/table.py writes. One of all zeros ends a queue.
struct alignas(16) TileTask {
  struct alignas(8) Work {
    int part;  // Counted from 1.
    int first_tile, end_tile;
    int signal;  // The counter to add 1 to, or 0.
    int first_place, places;
    int first_map, maps;  // In global memory or, if negative, from `~first_map` on in the kernel's arguments.
    uint32_t first_prefetched, prefetched;  // Its share of a later part's weights, in units of 16 bytes.
  } work;
  struct alignas(8) Wait {
    uint32_t counter, tasks;  // How many tasks signal it in each run. 0 if there is nothing to wait for.
  } waits[MOST_WAITS];
};
static_assert(sizeof(TileTask) == 128);

// A task as the workers see it.
template <int BUFFERS> struct Assignment {
  int part, first_tile, end_tile, first_map;
  char* buffers[BUFFERS];

  template <class T> DEVICE T* buffer(int slot) const { return pinned(reinterpret_cast<T*>(buffers[slot])); }
};

struct Maps {
  const ptx::TensorMap *in_arguments, *in_memory;

  template <int COUNT> DEVICE auto& from(int first) const {
    return *reinterpret_cast<const ptx::TensorMap(*)[COUNT]>(first < 0 ? in_arguments + ~first : in_memory + first);
  }
};

// What lies in shared memory behind the parts' own. Tasks take turns with the assignments and the barrier's parity.
template <class Config> struct Mailbox {
  uint64_t inputs_ready;
  Assignment<Config::BUFFERS> assignments[2];

  static DEVICE Mailbox& get() {
    static_assert(Config::MAILBOX_OFFSET + sizeof(Mailbox) <= Config::SHARED_BYTES);
    return *reinterpret_cast<Mailbox*>(ptx::shared_base() + Config::MAILBOX_OFFSET);
  }
};

// A barrier needs its warps whole.
template <int THREADS> DEVICE void meet(int barrier) { __syncwarp(), ptx::named_barrier(barrier, THREADS); }

template <class Config> struct TaskHooks {
  int turn;

  DEVICE void wait_inputs() const { ptx::mbar_await(&Mailbox<Config>::get().inputs_ready, turn); }
  DEVICE void signal_done() const {}  // The controller does, after the barrier that ends the task.
  // Only parts that fit in an even share of the registers are chosen.
  template <int REGISTERS> DEVICE void shrink_registers() const {}
  template <int REGISTERS> DEVICE void grow_registers() const {}
};

// `Part` is generated, and has `Body`, THREADS, and `parameters(assignment, maps)`.
template <class Part> struct PartRunner {
  template <class Config> static DEVICE void run(int turn, int tile, int warp, Maps maps) {
    if (warp >= Part::THREADS / 32) return;
    TaskHooks<Config> hooks{turn};
#if __CUDA_ARCH__ >= 900
    ptx::fence_proxy_async();  // TMA may now write shared memory that the last tile's threads wrote.
#endif
    Part::Body::run(Part::parameters(Mailbox<Config>::get().assignments[turn], maps), tile, ptx::shared_base(), hooks);
    retire<typename Part::Body>(warp, 0);
    finish_copies();
  }

  template <class Kernel, auto = &Kernel::retire_barriers> static DEVICE void retire(int warp, int) {
    meet<Part::THREADS>(PART_BARRIER);
    if (warp == 0) Kernel::retire_barriers(ptx::shared_base(), threadIdx.x);
  }
  template <class Kernel> static DEVICE void retire(int, long) {}

  // None may outlive its tile.
  static DEVICE void finish_copies() {
    ptx::cp_async_commit(), ptx::cp_async_wait<0>();
#if __CUDA_ARCH__ >= 900
    ptx::tma_store_wait<0>();
#endif
  }
};

template <class Config, class... Parts> DEVICE void work(int warp, Maps maps) {
  UNROLL(1) for (int turn = 0;; turn ^= 1) {
    meet<Config::WORKERS + 32>(TASK_BARRIER);
    const auto& assignment = Mailbox<Config>::get().assignments[turn];
    // The shuffles prove to ptxas that a warp stays whole, or it would serialise wgmma.
    if (__shfl_sync(~0u, assignment.part, 0) == 0) return;
    UNROLL(1) for (int tile = __shfl_sync(~0u, assignment.first_tile, 0); tile >= 0;) {
      const int part = __shfl_sync(~0u, assignment.part, 0);
      int number = 0;
      ((part == ++number && (PartRunner<Parts>::template run<Config>(turn, tile, warp, maps), true)) || ...);
      __syncwarp();
      if (++tile >= __shfl_sync(~0u, assignment.end_tile, 0)) break;
      meet<Config::WORKERS>(TILE_BARRIER);
    }
  }
}

template <class Config> class Controller {
 public:
  DEVICE explicit Controller(const typename Config::Run& run)
      : run_(run), lane_(threadIdx.x % 32), patience_(run.patience) {}

  // The table is read two tasks ahead and the places one ahead, so that no trip to memory delays a signal or a poll.
  DEVICE void control() {
    const TileTask* row = run_.tasks + blockIdx.x;
    Fetched current = fetch(row), next = fetch(row += gridDim.x);
    runs_ = *counter(blockIdx.x) + 1;
    if (lane_ == 0) ptx::mbar_init(&Mailbox<Config>::get().inputs_ready, 1);
    assign(0, current.work, own_place(current.work));
    UNROLL(1) for (int turn = 0, signal = 0;; turn ^= 1) {
      meet<Config::WORKERS + 32>(TASK_BARRIER);
      if (signal && lane_ == 0) ptx::add_release(counter(signal), 1);
      if (current.work.part == 0) break;
      const uint64_t place = own_place(next.work);
      const Fetched after = fetch(row += gridDim.x);
      wait_for(current.wait);
      assign(turn ^ 1, next.work, place);
      prefetch(current.work);
      signal = current.work.signal, current = next, next = after;
    }
    if (lane_ == 0) *counter(blockIdx.x) = runs_;
  }

 private:
  struct Fetched {
    TileTask::Work work;
    TileTask::Wait wait;  // This lane's.
  };

  DEVICE Fetched fetch(const TileTask* task) const { return {task->work, task->waits[min(lane_, MOST_WAITS - 1)]}; }
  DEVICE uint32_t* counter(int number) const { return run_.counters + number * COUNTER_WORDS; }
  DEVICE uint64_t own_place(const TileTask::Work& work) const {
    return lane_ < work.places ? run_.places[work.first_place + lane_] : 0;
  }

  DEVICE void assign(int turn, const TileTask::Work& work, uint64_t place) const {
    auto& assignment = Mailbox<Config>::get().assignments[turn];
    for (int slot = lane_; slot < work.places; slot += 32) {
      if (slot >= 32) place = run_.places[work.first_place + slot];
      assignment.buffers[slot] = run_.bases[place >> 48] + (place << 16 >> 16);
    }
    if (lane_ > 0) return;
    assignment.part = work.part, assignment.first_tile = work.first_tile, assignment.end_tile = work.end_tile;
    assignment.first_map = work.first_map;
#if __CUDA_ARCH__ >= 900
    // The host wrote them, perhaps where an earlier context kept other maps that TMA still has in its cache.
    if (work.first_map >= 0)
      for (int map = 0; map < work.maps; ++map) ptx::acquire_tensor_map(run_.fixed_maps + work.first_map + map);
#endif
  }

  DEVICE void prefetch(const TileTask::Work& work) const {
    constexpr uint32_t PIECE = 1024;
    const uint4* weights = reinterpret_cast<const uint4*>(run_.bases[1]) + work.first_prefetched;
    if (lane_ > 0) return;
    UNROLL(1) for (uint32_t done = 0; done < work.prefetched; done += PIECE)
      ptx::bulk_prefetch_l2(weights + done, 16 * min(int(PIECE), int(work.prefetched - done)));
  }

  // Counters only grow, so a run's target is a multiple of the number of runs, and may wrap around. A block that has
  // given up waits no more, but it still runs and signals every task. So the run ends, and the counters stay in step.
  DEVICE void wait_for(TileTask::Wait wait) {
    bool gave_up = false;
    if (lane_ < MOST_WAITS && wait.tasks) {
      const uint32_t target = runs_ * wait.tasks;
      for (int polls = 0; !gave_up && int(ptx::load_acquire(counter(wait.counter)) - target) < 0;)
        gave_up = ++polls > patience_;
    }
    if (gave_up) ptx::store_relaxed(run_.failure, 1);
    __syncwarp();
#if __CUDA_ARCH__ >= 900
    ptx::fence_proxy_async_global();
#endif
    if (lane_ == 0) ptx::mbar_arrive(&Mailbox<Config>::get().inputs_ready);
    if (__any_sync(~0u, gave_up)) patience_ = 0;
  }

  const typename Config::Run& run_;
  int lane_, patience_;
  uint32_t runs_;  // Including this one.
};

// `Config` has WORKERS, BUFFERS (the most of any part), MAILBOX_OFFSET, SHARED_BYTES, and the parameter struct `Run`.
template <class Config, class... Parts>
DEVICE void run_queue(const typename Config::Run& run, const ptx::TensorMap* argument_maps) {
  const int warp = warp_index();
  if (warp == Config::WORKERS / 32) Controller<Config>(run).control();
  else work<Config, Parts...>(warp, {argument_maps, run.fixed_maps});
}

}  // namespace mlcc::megakernel
