#include "pool.h"

#include <sched.h>
#include <signal.h>

#include <algorithm>

namespace mlcc {
namespace {

constexpr float LEAST_THREAD_CYCLES = 4000;  // Less work than this is done sooner than it is handed over.
constexpr float LEAST_TASK_CYCLES = 3000;
constexpr int TASKS_PER_THREAD = 48;
constexpr int64_t SPIN_AFTER_RUN_NS = 100'000, SPIN_IN_RUN_NS = 2'000'000;
constexpr size_t STACK_BYTES = 4 << 20;
constexpr size_t PAGE_BYTES = 4096;

std::atomic<int> forks = 0;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Spins until `is_over`, for as long as `patience` says. Returns false if that ran out.
template <class Condition, class Patience> bool spin_until(Condition is_over, Patience patience) {
  for (int64_t start = 0;; start = start ? start : nanoseconds()) {
    for (int turn = 0; turn < 64; ++turn) {
      if (is_over()) return true;
      pause_spinning();
    }
    if (start && nanoseconds() - start > patience()) return false;
    if (start) sched_yield();  // The thread that is waited for may need this very core.
  }
}

// The tasks that are left of one thread's range. One word holds both ends, so a claim that succeeds is for the present
// loop, however long the thread was away.
class alignas(128) Range {
 public:
  void assign(uint32_t first, uint32_t end) { ends_ = uint64_t(end) << 32 | first; }
  bool is_empty() const { return is_empty(ends_); }

  // The owner takes from the front and the others from the back, so that each one's tasks are adjacent. -1 if none is
  // left.
  int claim(bool is_owner) {
    for (uint64_t ends = ends_; !is_empty(ends);) {
      if (ends_.compare_exchange_weak(ends, is_owner ? ends + 1 : ends - (uint64_t(1) << 32)))
        return is_owner ? uint32_t(ends) : (ends >> 32) - 1;
    }
    return -1;
  }

 private:
  static bool is_empty(uint64_t ends) { return uint32_t(ends) >= ends >> 32; }
  std::atomic<uint64_t> ends_ = 0;
};

}  // namespace

class Pool::Crew {
 public:
  const int generation = forks;

  explicit Crew(Pool& pool) : pool_(pool), ranges_(pool.threads_), helpers_(pool.threads_) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;  // Signals are for the program's own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; started_ < pool.threads_; ++started_) {
      Helper& helper = helpers_[started_];
      helper.crew = this, helper.index = started_;
      if (pthread_create(&helper.thread, &attributes, help, &helper)) break;  // Fewer threads give the same results.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
  }

  ~Crew() {
    is_ending_ = true;
    for (int index = 1; index < started_; ++index) {
      helpers_[index].wake();
      pthread_join(helpers_[index].thread, nullptr);
    }
  }

  // Does the loop's items from `first` on up to `threads` threads, unless another run has the crew.
  bool try_to_share(const Loop& loop, int64_t first, int threads) {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return false;
    threads = std::min(threads, started_);
    const int64_t items = loop.items - first;
    const int64_t per_thread =
        std::clamp<float>(items * loop.cycles / LEAST_TASK_CYCLES / threads, 1, TASKS_PER_THREAD);
    const int tasks = std::min(items, per_thread * threads);
    job_ = {loop, first, tasks, threads};
    unfinished_ = tasks;
    for (int index = 0; index < threads; ++index)
      ranges_[index].assign(index * tasks / threads, (index + 1) * tasks / threads);
    for (int index = 1; index < threads; ++index) helpers_[index].wake();

    work(0);
    auto is_done = [&] { return unfinished_ == 0; };
    spin_until(is_done, [] { return INT64_MAX; });
    is_taken_.store(false, std::memory_order_release);
    return true;
  }

 private:
  struct alignas(128) Helper {
    Crew* crew;
    int index;
    pthread_t thread;
    std::atomic<uint32_t> is_asleep = 0;

    void wake() {
      if (is_asleep && is_asleep.exchange(0)) wake_all(is_asleep);
    }
  };
  struct Job {
    Loop loop;
    int64_t first;
    int tasks, threads;
  };

  // The job may be read only while a task of it is claimed and not yet reported.
  void work(int index) {
    int done = drain(index, index);
    if (index > 0 && done == 0) return;
    for (int distance = 1; distance < job_.threads; ++distance) done += drain((index + distance) % job_.threads, index);
    unfinished_ -= done;
  }

  // Has thread `index` do what it can get of a range, and returns how many tasks that was.
  int drain(int range, int index) {
    int done = 0;
    for (int task; (task = ranges_[range].claim(range == index)) >= 0; ++done) {
      const Loop& loop = job_.loop;
      auto start_of = [&](int64_t number) { return job_.first + (loop.items - job_.first) * number / job_.tasks; };
      loop.work(loop.closure, start_of(task), start_of(task + 1), loop.scratch + index * loop.scratch_bytes);
    }
    return done;
  }

  static void* help(void* argument) {
    Helper& self = *static_cast<Helper*>(argument);
    Crew& crew = *self.crew;
    const FlushingMode mode;
    auto is_wanted = [&] { return !crew.ranges_[self.index].is_empty() || crew.is_ending_; };
    auto patience = [&] {
      const int runs = crew.pool_.runs_;
      return runs == 0 ? SPIN_AFTER_RUN_NS : self.index + runs <= crew.pool_.threads_ ? SPIN_IN_RUN_NS : 0;
    };

    while (!crew.is_ending_) {
      if (!spin_until(is_wanted, patience)) {
        self.is_asleep = 1;
        if (!is_wanted()) sleep_while(self.is_asleep, 1);
        self.is_asleep = 0;
      }
      crew.work(self.index);
    }
    return nullptr;
  }

  Pool& pool_;
  std::vector<Range> ranges_;
  std::vector<Helper> helpers_;  // The first stands for the caller.
  int started_ = 1;
  std::atomic<bool> is_ending_ = false;
  alignas(128) Job job_ = {};
  alignas(128) std::atomic<int> unfinished_ = 0;
  alignas(128) std::atomic<bool> is_taken_ = false;
};

Pool::Pool(int threads) : threads_(threads) {}

// A crew from before a fork has no threads to join, so it is abandoned.
Pool::~Pool() {
  if (Crew* crew = crew_; crew && crew->generation == forks) delete crew;
}

Pool::Run::Run(Pool& pool) : pool_(pool) { ++pool.runs_; }
Pool::Run::~Run() { --pool_.runs_; }

Pool::Crew& Pool::crew() {
  Crew* present = crew_;
  if (present && present->generation == forks) return *present;
  auto fresh = std::make_unique<Crew>(*this);
  return crew_.compare_exchange_strong(present, fresh.get()) ? *fresh.release() : *present;
}

void Pool::divide(const Loop& loop) {
  // While other runs have the threads, this one goes on alone, a slice at a time, and then asks again.
  for (int64_t first = 0; first < loop.items;) {
    const int64_t items = loop.items - first;
    const int worthwhile = std::min({items * loop.cycles / LEAST_THREAD_CYCLES, float(items), float(threads_)});
    const int threads = std::min(worthwhile, threads_ + 1 - runs_);
    if (threads > 1 && crew().try_to_share(loop, first, threads)) return;

    const int64_t last = worthwhile > 1 ? first + std::min(items, loop.items / 8 + 1) : loop.items;
    loop.work(loop.closure, first, last, loop.scratch);
    first = last;
  }
}

PooledTeam::PooledTeam(Pool& pool, size_t shared_bytes, size_t thread_bytes)
    : pool_(pool),
      thread_bytes_((thread_bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES),
      scratch_(pool.threads() * thread_bytes_ + shared_bytes, "scratch memory") {
  shared_scratch = scratch_.get() + pool.threads() * thread_bytes_;
}

void PooledTeam::divide(int64_t items, float cycles, Work work, const void* closure) {
  pool_.divide({items, cycles, work, closure, scratch_.get(), thread_bytes_});
}

}  // namespace mlcc
