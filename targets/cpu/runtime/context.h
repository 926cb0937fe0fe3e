// What one run at a time needs: the arena, scratch memory and the current sizes. It makes the run's launches.
#pragma once
#include "interface.h"
#include "model.h"
#include "sampling.h"
#include "state.h"

namespace mlcc {

class Context final : private Launcher, private Mover, private Transfers {
 public:
  explicit Context(std::shared_ptr<Model> model);

  Ports& ports() { return ports_; }
  State& state() { return state_; }
  Sampler& sampler() { return sampler_; }
  void seed(uint64_t seed);

  // Kernels use the caller's own memory. With `times`, each launch adds its microseconds to its own.
  void run(Inputs inputs, Outputs outputs, double* times = nullptr);

  // What other devices need these for is already so.
  bool enter() const { return true; }
  void start(Inputs inputs) { run(inputs, nullptr); }
  void wait() override {}

 private:
  void bind(Inputs inputs, Outputs outputs);
  void* address_of(Place place) const;

  void launch(KernelFunction& kernel, std::initializer_list<Place> buffers, Numbers sizes) override;
  void go_to(int position) override { position_ = position; }
  int64_t read(Place place) override { return *static_cast<int64_t*>(address_of(place)); }
  Transfers& aside() override { return *this; }

  void copy(int ticket, Place to, Place from, int64_t bytes) override;
  void exchange(int ticket, Parcels parcels) override;
  void wait(int ticket) override { model_->peers().wait(ticket); }

  void copy(Lines to, Lines from, size_t bytes, size_t count) override;
  void clear(Lines lines, size_t bytes, size_t count) override;

  std::shared_ptr<Model> model_;
  Pool& pool_;
  Pages arena_;
  PooledTeam team_;
  Ports ports_;
  State state_{ports_, arena_.get(), *this};
  Sampler sampler_{ports_, arena_.get(), *this};
  std::vector<void*> addresses_, arguments_;  // of each port, and of the present launch's buffers
  std::vector<std::vector<char>> unwanted_;   // for each output that the caller has no memory for
  int position_ = 0;
  double* times_ = nullptr;
};

}  // namespace mlcc
