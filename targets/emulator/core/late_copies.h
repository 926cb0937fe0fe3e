// In strict mode, a copy between pinned memory and the device ends as late as it may, and spoils its destination at once.
#pragma once
#include <cuda_runtime_api.h>

#include <list>
#include <map>

#include "memory.h"

namespace emulator {

struct CopyOperation {
  void* destination;
  const void* source;
  size_t bytes;
  bool within_device;
};

// How far a stream had got, in counts of all the late copies and all the launches.
struct Progress {
  cudaStream_t stream = nullptr;
  uint64_t copies = 0, launches = 0;
};

class LateCopies {
 public:
  explicit LateCopies(Memory& memory) : memory_(memory) {}

  bool takes(const CopyOperation& copy);
  // False if the stream has not waited for the last launch that used the device's side.
  bool begin(const CopyOperation& copy, cudaStream_t stream);

  Progress progress(cudaStream_t stream) const { return {stream, copies_, memory_.launches()}; }
  void wait(cudaStream_t stream, const Progress& event);
  void finish_all();

 private:
  struct Pending {
    CopyOperation copy;
    Progress start;
  };

  Memory& memory_;
  std::list<Pending> pending_;
  uint64_t copies_ = 0, finished_launches_ = 0;
  std::map<cudaStream_t, uint64_t> awaited_launches_;
};

}  // namespace emulator
