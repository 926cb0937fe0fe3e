// What one run at a time needs: the arena, the current sizes, and graphs for the launches seen lately.
#pragma once
#include <list>
#include <optional>

#include "interface.h"
#include "mover.h"
#include "sampling.h"
#include "side_streams.h"
#include "state.h"

namespace mlcc {

class Context {
 public:
  explicit Context(std::shared_ptr<const Model> model);

  void seed(uint64_t seed);

  // These two choose the tensors for `enqueue`: the caller's own on the device, or copies of the host's.
  void bind(Inputs inputs, Outputs outputs);
  void stage(Inputs host_inputs);
  void enqueue(cudaStream_t stream);
  void run(Inputs host_inputs, Outputs host_outputs);
  // A run on the context's own stream, whose outputs stay on the device.
  void start(Inputs host_inputs);
  void wait() { mover_.wait(); }
  [[nodiscard]] ContextScope enter() const { return model_->device().enter(); }
  // Reports a megakernel's wait that gave up, in any run that has ended.
  void check_waits();
  // Goes through a run on the context's own stream, handing each stretch of its launches to `issue`.
  void take_steps(const IssueStretch& issue) { take_steps(issue, stream()); }
  void launch_directly(const std::vector<Launch>& launches, cudaStream_t stream);

  Ports& ports() { return ports_; }
  State& state() { return state_; }
  Sampler& sampler() { return sampler_; }
  const Model& model() const { return *model_; }
  const Addresses& addresses() const { return addresses_; }
  cudaStream_t stream() const { return stream_.get(); }
  cudaStream_t capture_stream() const { return capture_stream_.get(); }
  cudaEvent_t event() const { return event_.get(); }

 private:
  struct KnownStretch {
    std::vector<int64_t> key;  // the sizes, if they alone decide the whole run; otherwise its fingerprint or outline
    std::vector<Launch> launches;
    std::optional<Replay> replay;  // made when it comes a second time
  };
  struct Staging {
    DeviceMemory memory;
    size_t bytes = 0;
  };

  void bind_port(int port, const void* pointer);
  void* staging_for(int port);
  void take_steps(const IssueStretch& issue, cudaStream_t stream);
  void launch_stretch(const std::vector<int64_t>& key, const std::function<std::vector<Launch>()>& list,
                      cudaStream_t stream);
  void launch_changing(std::vector<Launch> launches, cudaStream_t stream);
  bool try_to_capture(KnownStretch& known);

  std::shared_ptr<const Model> model_;
  DeviceMemory arena_;
  PinnedMemory host_arena_;
  Stream stream_, capture_stream_;
  Event event_;
  std::optional<Queues> queues_;
  Ports ports_;
  Addresses addresses_;
  std::optional<SideStreams> side_streams_;
  StreamMover mover_{stream()};
  State state_{ports_, addresses_.arena, mover_};
  Sampler sampler_{ports_, addresses_.arena, mover_};
  std::vector<Staging> staging_;
  std::list<KnownStretch> known_;  // the most recently used first
};

}  // namespace mlcc
