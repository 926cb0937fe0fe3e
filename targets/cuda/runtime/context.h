// What one run at a time needs: the arena, the current sizes, and graphs for the sizes seen lately.
#pragma once
#include <list>
#include <optional>

#include "interface.h"
#include "sequence.h"

namespace mlcc {

class Context {
 public:
  explicit Context(std::shared_ptr<const Model> model);

  void set_dimension(const char* name, int64_t value);
  void get_shape(int port, int64_t* shape, size_t* bytes) const;

  // These two choose the tensors for `enqueue`: the caller's own on the device, or copies of the host's.
  void bind(Inputs inputs, Outputs outputs);
  void stage(Inputs host_inputs);
  void enqueue(cudaStream_t stream);
  void run(Inputs host_inputs, Outputs host_outputs);
  // Reports a megakernel's wait that gave up, in any run that has ended.
  void check_waits();

  const Model& model() const { return *model_; }
  const int64_t* sizes() const { return sizes_.data(); }
  const Addresses& addresses() const { return addresses_; }
  cudaStream_t stream() const { return stream_.get(); }
  cudaStream_t capture_stream() const { return capture_stream_.get(); }
  cudaEvent_t event() const { return event_.get(); }

 private:
  struct KnownSizes {
    std::vector<int64_t> sizes;
    std::vector<Launch> launches;
    std::optional<Replay> replay;  // made when the sizes come a second time
  };
  struct Staging {
    DeviceMemory memory;
    size_t bytes = 0;
  };

  void compute_shapes();
  void bind_port(int port, const void* pointer);
  void* staging_for(int port);
  void launch_directly(const std::vector<Launch>& launches, cudaStream_t stream);
  bool try_to_capture(KnownSizes& known);

  std::shared_ptr<const Model> model_;
  DeviceMemory arena_;
  Stream stream_, capture_stream_;
  Event event_;
  std::optional<Queues> queues_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> extents_;      // of all ports, one after another
  std::vector<size_t> first_extent_;  // of each port, and then their count
  std::vector<size_t> bytes_;         // of each port
  Addresses addresses_;
  std::vector<Staging> staging_;
  std::list<KnownSizes> known_;  // the most recently used first
};

}  // namespace mlcc
