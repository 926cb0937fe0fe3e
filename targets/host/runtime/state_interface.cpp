// The functions of the C interface that concern a context's state. They are the same on every device.
#include <algorithm>

#include "context.h"
#include "failure.h"
#include "interface.h"

namespace mlcc {
namespace {

// What the action copies or clears is done on return.
template <class Action> mlcc_status with_state(Context* context, Action action) noexcept {
  return guarded([&] {
    [[maybe_unused]] const auto scope = required(context, "context").enter();
    action(context->state());
    context->wait();
  });
}

}  // namespace

const mlcc_state_info* api::state_info() noexcept { return &description.state.info; }

mlcc_status api::reset(Context* context) noexcept {
  return with_state(context, [](State& state) { state.reset(); });
}

mlcc_status api::state_length(Context* context, int64_t* length, int64_t* rows) noexcept {
  return guarded([&] {
    const State& state = required(context, "context").state();
    if (length) *length = state.length();
    if (rows) *rows = state.rows();
  });
}

mlcc_status api::state_truncate(Context* context, int64_t length) noexcept {
  return with_state(context, [&](State& state) { state.truncate(length); });
}

mlcc_status api::state_copy(Context* context, Context* source) noexcept {
  return with_state(context, [&](State& state) { state.copy_from(required(source, "source").state()); });
}

mlcc_status api::state_shape(Context* context, int index, int64_t* shape) noexcept {
  return guarded([&] {
    const Extents extents = required(context, "context").state().shape(index);
    if (!extents.empty()) std::copy(extents.begin(), extents.end(), &required(shape, "shape"));
  });
}

mlcc_status api::state_read(Context* context, int index, void* values) noexcept {
  return with_state(context, [&](State& state) { state.read(index, &required(static_cast<char*>(values), "values")); });
}

mlcc_status api::state_write(Context* context, int index, const int64_t* shape, const void* values) noexcept {
  return with_state(context, [&](State& state) {
    state.write(index, &required(shape, "shape"), &required(static_cast<const char*>(values), "values"));
  });
}

mlcc_status api::row_length(Context* context, int64_t row, int64_t* length) noexcept {
  return guarded([&] { required(length, "length") = required(context, "context").state().row_length(row); });
}

mlcc_status api::row_reset(Context* context, int64_t row) noexcept {
  return with_state(context, [&](State& state) { state.reset_row(row); });
}

mlcc_status api::row_copy(Context* context, int64_t row, Context* source, int64_t source_row) noexcept {
  return with_state(context, [&](State& state) { state.copy_row(row, required(source, "source").state(), source_row); });
}

mlcc_status api::next_tokens(Context* context, Inputs inputs, const mlcc_sampling* sampling, int64_t* tokens) noexcept {
  return guarded([&] {
    [[maybe_unused]] const auto scope = required(context, "context").enter();
    const mlcc_sampling greedy = {0, 0, 1};
    auto start = [&] { context->start(inputs); };
    context->sampler().next_tokens(sampling ? *sampling : greedy, &required(tokens, "tokens"), start);
  });
}

}  // namespace mlcc
