// The host's side of sampling: it tells the model's sampler what to do, and fetches the tokens.
#pragma once
#include <random>

#include "boxes.h"
#include "ports.h"

namespace mlcc {

class Sampler {
 public:
  Sampler(Ports& ports, char* arena, Mover& mover) : ports_(ports), arena_(arena), mover_(mover) {}

  void seed(uint64_t seed) { random_.seed(seed); }

  // `start()` begins a run that has no outputs.
  template <class Start> void next_tokens(const mlcc_sampling& sampling, int64_t* tokens, Start start) {
    const Request request(ports_, prepare(sampling));
    start();
    fetch(tokens);
  }

 private:
  enum class Mode { Outputs, Greedy, Draw, FilteredDraw };  // As in the compiler's sampling.py.

  struct Request {
    Request(Ports& ports, Mode mode) : ports(ports) { ports.keep_size(description.state.sampler->mode, int(mode)); }
    ~Request() { ports.keep_size(description.state.sampler->mode, int(Mode::Outputs)); }
    Ports& ports;
  };

  Mode prepare(const mlcc_sampling& sampling);
  void fetch(int64_t* tokens);

  Ports& ports_;
  char* arena_;
  Mover& mover_;
  std::mt19937_64 random_;
  std::vector<float> settings_;
  int64_t rows_ = 0;
};

}  // namespace mlcc
