#include "sampling.h"

#include <cmath>

#include "failure.h"

namespace mlcc {

Sampler::Mode Sampler::prepare(const mlcc_sampling& sampling) {
  const SamplerTables* tables = description.state.sampler;
  if (!tables) fail(MLCC_INVALID_ARGUMENT, "the model cannot sample: it needs state, tokens and an output 'logits'");
  const auto [temperature, top_k, top_p] = sampling;
  if (!(temperature >= 0 && std::isfinite(temperature) && top_k >= 0 && top_p > 0 && top_p <= 1))
    fail(MLCC_INVALID_ARGUMENT, "the temperature is %g, top-k %d and top-p %g, but none may be negative, and top-p "
         "must be above 0 and at most 1", temperature, top_k, top_p);

  int64_t shape[3];
  ports_.get_shape(tables->logits, true, shape, nullptr);
  rows_ = shape[0];
  if (!std::isnormal(temperature) || top_k == 1) return Mode::Greedy;

  // The draws are the host's, so a seed gives the same on every target.
  const int64_t vocabulary = shape[port_info(tables->logits).rank - 1];
  settings_ = {temperature, float(top_k && top_k < vocabulary ? top_k : vocabulary), top_p};
  for (int64_t row = 0; row < rows_; ++row) settings_.push_back((random_() >> 40) * 0x1p-24f);
  const size_t bytes = settings_.size() * sizeof(float);
  mover_.copy({arena_ + tables->settings, bytes}, {reinterpret_cast<char*>(settings_.data()), bytes}, bytes, 1);
  return top_k || top_p < 1 ? Mode::FilteredDraw : Mode::Draw;
}

void Sampler::fetch(int64_t* tokens) {
  const size_t bytes = rows_ * sizeof *tokens;
  mover_.copy({reinterpret_cast<char*>(tokens), bytes}, {arena_ + description.state.sampler->tokens, bytes}, bytes, 1);
  mover_.wait();
}

}  // namespace mlcc
