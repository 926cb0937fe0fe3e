// The launches of one run at particular sizes, and two ways to issue them: one by one, or as a CUDA graph.
#pragma once
#include <functional>
#include <vector>

#include "queues.h"

namespace mlcc {

// The memory that a run works on.
struct Addresses {
  std::vector<void*> ports;
  char* arena;
  char* host_arena = nullptr;
  const Queues* queues = nullptr;  // of a megakernel
};

struct Prefetch {
  Place weights = {Home::Weights, 0};
  int bytes = 0;
};

// A launch whose places are not yet addresses.
struct Launch {
  int position;  // among all launches, the skipped ones included
  int kernel;
  unsigned blocks;
  bool dependent;  // It may start before the previous kernel has finished.
  bool overlaps_previous;
  std::vector<MapLayout> maps;
  std::vector<Place> buffers;
  std::vector<int> sizes;
  Prefetch prefetch;
  std::vector<int64_t> product;  // as in KernelCall
};

// What the generated launch_all asks for on this GPU at these sizes, less the launches that have no blocks.
// It is for a model that never waits.
std::vector<Launch> record_launches(const Device& device, std::vector<int64_t> sizes);

// The same for any model, a stretch at a time. One ends at each read or transfer, and where a loop has made it long.
using IssueStretch = std::function<void(std::vector<Launch>)>;
using ReadSize = std::function<int64_t(Place)>;
void take_steps(const Device& device, int64_t* sizes, const IssueStretch& issue, const ReadSize& read,
                Transfers* transfers);

// Equal for two stretches just if one graph can serve both.
std::vector<int64_t> fingerprint(const std::vector<Launch>& launches);
// Equal for two stretches if one graph can serve both, once the launches that differ are patched.
std::vector<int64_t> outline(const std::vector<Launch>& launches);

char* address_of(const Model& model, Place place, const Addresses& addresses);
KernelCall resolve(const Model& model, const Launch& launch, const Addresses& addresses);

// The first `count` launches as a CUDA graph. The model, the launches and the idle stream must outlive it.
class Replay {
 public:
  // `idle_stream` is used only for capturing.
  Replay(const Model& model, const std::vector<Launch>& launches, size_t count, const Addresses& addresses,
         cudaStream_t idle_stream);

  // Ports whose address has changed are patched first. Runs that are already enqueued keep their addresses.
  void launch(const Addresses& addresses, cudaStream_t stream);
  // The launches were `earlier`, and now have the same outline. Those that differ are patched next.
  void mark_changed(const std::vector<Launch>& earlier);

 private:
  void record(size_t count, const Addresses& addresses);
  void patch(const Addresses& addresses);

  const Model& model_;
  const std::vector<Launch>& launches_;
  cudaStream_t idle_stream_;
  std::vector<void*> ports_;                // the addresses that the graph holds now
  std::vector<std::vector<size_t>> users_;  // the launches that use each port
  std::vector<size_t> stale_;               // the launches whose nodes are out of date
  std::vector<cudaGraphNode_t> nodes_;      // of each launch, or null for a library's
  Graph graph_;                             // kept because it owns the nodes
  ExecutableGraph executable_;
};

}  // namespace mlcc
