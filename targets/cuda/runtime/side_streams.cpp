#include "side_streams.h"

namespace mlcc {

SideStreams::SideStreams(const Model& model, const Addresses& addresses)
    : model_(model), addresses_(addresses), done_(description.transfer_count) {}

// The transfer's memory is free only once the earlier launches are over.
template <class Enqueue> void SideStreams::fork(int ticket, cudaStream_t side, Enqueue enqueue) {
  if (!done_[ticket]) done_[ticket] = create_event(cudaEventDisableTiming);
  check(cudaEventRecord(reached_.get(), main_), "recording an event");
  check(cudaStreamWaitEvent(side, reached_.get(), 0), "ordering two streams");
  enqueue();
  check(cudaEventRecord(done_[ticket].get(), side), "recording an event");
}

void SideStreams::copy(int ticket, Place to, Place from, int64_t bytes) {
  char *destination = address_of(model_, to, addresses_), *source = address_of(model_, from, addresses_);
  fork(ticket, copies_.get(), [&] {
    check(cudaMemcpyAsync(destination, source, greater<int64_t>(bytes, 0), cudaMemcpyDefault, copies_.get()), "swapping");
  });
}

void SideStreams::exchange(int ticket, Parcels parcels) {
  const auto messages = messages_of(parcels, [&](Place place) { return address_of(model_, place, addresses_); });
  if (Nccl* nccl = model_.nccl()) return fork(ticket, exchanges_.get(), [&] { nccl->start(messages, exchanges_.get()); });
  model_.peers().start(ticket, messages);  // The emulator's launches are over by now.
}

void SideStreams::wait(int ticket) {
  if (!done_[ticket]) return model_.peers().wait(ticket);
  check(cudaStreamWaitEvent(main_, done_[ticket].get(), 0), "ordering two streams");
}

void SideStreams::await_ranks() {
  Nccl* nccl = model_.nccl();
  if (!nccl) return;
  check(cudaEventRecord(reached_.get(), main_), "recording an event");
  try {
    model_.peers().poll([&] {
      nccl->check();
      const cudaError_t state = cudaEventQuery(reached_.get());
      if (state != cudaErrorNotReady) check(state, "running the model");
      return state == cudaSuccess;
    });
  } catch (const Failure&) {
    nccl->abort();
    throw;
  }
}

}  // namespace mlcc
