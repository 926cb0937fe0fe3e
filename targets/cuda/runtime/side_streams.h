// Copies and exchanges, each kind on a stream of its own. Events order them with the run's launches.
#pragma once
#include "sequence.h"

namespace mlcc {

class SideStreams final : public Transfers {
 public:
  SideStreams(const Model& model, const Addresses& addresses);

  // The launches that transfers start behind, and that wait for them, are in this stream from now on.
  void follow(cudaStream_t stream) { main_ = stream; }
  // Waits until that stream is idle, but not for ever for another rank.
  void await_ranks();

  void copy(int ticket, Place to, Place from, int64_t bytes) override;
  void exchange(int ticket, Parcels parcels) override;
  void wait(int ticket) override;

 private:
  template <class Enqueue> void fork(int ticket, cudaStream_t side, Enqueue enqueue);

  const Model& model_;
  const Addresses& addresses_;
  cudaStream_t main_ = nullptr;
  Stream copies_ = create_stream(), exchanges_ = create_stream();
  Event reached_ = create_event(cudaEventDisableTiming);
  std::vector<Event> done_;  // by ticket, or null for one that the host waits for
};

}  // namespace mlcc
