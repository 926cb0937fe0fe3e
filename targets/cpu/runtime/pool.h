// A model's threads, which help whichever of its runs gets to them.
//
// A loop is cut into tasks, and each thread starts on a range of its own before it takes from the others'. The caller
// works too, and waits only for tasks that have been started. So a helper that is asleep, descheduled or lost in a fork
// costs nothing but its help. Helpers spin between the kernels of a run and briefly after it, and then sleep.
#pragma once
#include <pthread.h>

#include <atomic>
#include <memory>
#include <vector>

#include "system.h"
#include "team.h"

namespace mlcc {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Counts a run for as long as it lasts. Each further one takes the place of a helper.
  class Run {
   public:
    explicit Run(Pool& pool);
    ~Run();

   private:
    Pool& pool_;
    FlushingMode mode_;
  };

  // As Team::divide. Thread i gets the scratch at `scratch + i * scratch_bytes`.
  struct Loop {
    int64_t items;
    float cycles;
    Team::Work work;
    const void* closure;
    char* scratch;
    size_t scratch_bytes;
  };
  void divide(const Loop& loop);

 private:
  class Crew;
  Crew& crew();

  const int threads_;
  std::atomic<int> runs_ = 0;
  std::atomic<Crew*> crew_ = nullptr;  // Started by the first loop that needs it, and again after a fork.
};

// A team whose threads are the pool's, with scratch memory of its own.
class PooledTeam final : public Team {
 public:
  PooledTeam(Pool& pool, size_t shared_bytes, size_t thread_bytes);
  void divide(int64_t items, float cycles, Work work, const void* closure) override;

 private:
  Pool& pool_;
  size_t thread_bytes_;
  Pages scratch_;
};

}  // namespace mlcc
