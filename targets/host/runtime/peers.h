// The other ranks of a model that several devices share, as the caller's transport reaches them.
#pragma once
#include <sched.h>

#include <chrono>
#include <deque>
#include <vector>

#include "description.h"
#include "failure.h"

namespace mlcc {

class Peers {
 public:
  // Meets all the others, and sees that they have the same build. A model on one device needs no transport.
  explicit Peers(const mlcc_transport* transport);

  void start(int ticket, const std::vector<mlcc_message>& messages);
  // For that batch, and all before it.
  void wait(int ticket);
  // Fills in `parts`, which has `bytes` for each rank, from this rank's own among them.
  void gather(void* parts, size_t bytes);
  // For a new context. All ranks get the same, so they draw the same numbers.
  uint64_t next_seed();

  // Returns once `is_done()`. If that takes too long or fails, the ranks are out of step for good.
  template <class Test> void poll(Test is_done) {
    check_in_step();
    is_in_step_ = false;
    const Clock::time_point start = Clock::now();
    while (!is_done()) {
      if (Clock::now() - start > patience_) give_up();
      sched_yield();  // There may be more ranks than cores.
    }
    is_in_step_ = true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void check(int status, const char* doing);
  void check_in_step() const;
  [[noreturn]] void give_up() const;

  mlcc_transport transport_{};
  std::chrono::duration<double> patience_{};
  std::deque<int> under_way_;  // their tickets
  uint64_t seed_ = 0;
  bool is_in_step_ = true;
};

// Parcels with no elements are left out, on both sides.
template <class AddressOf> std::vector<mlcc_message> messages_of(Parcels parcels, AddressOf address_of) {
  std::vector<mlcc_message> messages;
  for (const Parcel& parcel : parcels)
    if (const size_t count = parcel.count; parcel.count > 0)
      messages.push_back({parcel.verb, parcel.peer, mlcc_type(parcel.type), address_of(parcel.place), count,
                          count * parcel.element_bytes});
  return messages;
}

}  // namespace mlcc
