// What the generated model.cpp tells the CPU runtime beside its tables.
#pragma once
#include "tables.h"
#include "team.h"

namespace mlcc {

// Takes a run's launches in order. Each is over when it returns.
class Launcher {
 public:
  virtual void launch(KernelFunction& kernel, std::initializer_list<Place> buffers, Numbers sizes) = 0;
  // The next launch has this position among all the model's, and each after it the next.
  virtual void go_to(int position) = 0;
  // The number that the launches so far left at a place in the arena.
  virtual int64_t read(Place place) = 0;
  // What runs beside the launches.
  virtual Transfers& aside() = 0;

 protected:
  ~Launcher() = default;
};

struct Description : ModelTables {
  bool (*is_supported)();  // Whether this processor has the level's instructions.
  int most_buffers;        // of one kernel
  size_t shared_scratch_bytes, thread_scratch_bytes;
};

extern const Description description;

}  // namespace mlcc
