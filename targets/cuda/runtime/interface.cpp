// The functions of the C interface that reach the GPU.
#include "interface.h"

#include "arrays.h"
#include "context.h"
#include "timing.h"

namespace mlcc {

// Contexts share in the model, so the order in which a caller destroys them does not matter.
struct ModelHandle {
  std::shared_ptr<const Model> model;
};

namespace {

// As `guarded`, with this thread in the model's CUDA context.
template <class Action> mlcc_status entered(Context* context, Action action) noexcept {
  return guarded([&] {
    const ContextScope scope = required(context, "context").enter();
    action();
  });
}

}  // namespace

ModelHandle* create_model(WeightsSource source, const mlcc_transport* transport) {
  if (transport && transport->device >= 0) check(cudaSetDevice(transport->device), "choosing this rank's GPU");
  return new ModelHandle{std::make_shared<const Model>(source, transport)};
}

mlcc_status api::model_set_threads(ModelHandle*, int) noexcept { return MLCC_OK; }

// Destroying works from any CUDA context.
void api::model_destroy(ModelHandle* model) noexcept {
  if (!model) return;
  const ContextScope scope(model->model->device());
  delete model;
}

mlcc_status api::context_create(ModelHandle* model, Context** context) noexcept {
  return guarded([&] {
    required(context, "context") = nullptr;
    const ContextScope scope = required(model, "model").model->device().enter();
    *context = new Context(model->model);
  });
}

void api::context_destroy(Context* context) noexcept {
  if (!context) return;
  const ContextScope scope(context->model().device());
  delete context;
}

mlcc_status api::seed(Context* context, uint64_t seed) noexcept {
  return entered(context, [&] { context->seed(seed); });
}

mlcc_status api::enqueue(Context* context, Inputs inputs, Outputs outputs, mlcc_stream stream) noexcept {
  return entered(context, [&] {
    context->bind(inputs, outputs);
    context->enqueue(stream);
  });
}

mlcc_status api::run(Context* context, Inputs inputs, Outputs outputs) noexcept {
  return entered(context, [&] { context->run(inputs, outputs); });
}

mlcc_status api::benchmark(Context* context, Inputs inputs, Outputs outputs, int rounds, int replays,
                           double* times) noexcept {
  return entered(context, [&] {
    if (rounds < 1 || replays < 1) fail(MLCC_INVALID_ARGUMENT, "rounds and replays must be at least 1");
    const State::Hold hold(context->state());
    time_runs(*context, inputs, outputs, rounds, replays, &required(times, "microseconds"));
  });
}

mlcc_status api::profile(Context* context, Inputs inputs, double seconds, double* times) noexcept {
  return entered(context, [&] {
    check_profile(seconds);
    const State::Hold hold(context->state());
    time_launches(*context, inputs, seconds, &required(times, "microseconds"));
  });
}

mlcc_status api::device_allocate(Context* context, size_t bytes, void** pointer) noexcept {
  return guarded([&] {
    void*& result = required(pointer, "pointer");
    result = allocate_array(required(context, "context").model().device(), bytes);
  });
}

void api::device_free(void* pointer) noexcept { free_array(pointer); }

mlcc_status api::device_copy(void* destination, const void* source, size_t bytes, mlcc_stream stream) noexcept {
  return guarded([&] { copy_array(destination, source, bytes, stream); });
}

mlcc_status api::event_record(Context* context, mlcc_stream stream) noexcept {
  return entered(context, [&] { check(cudaEventRecord(context->event(), stream), "recording an event"); });
}

mlcc_status api::event_wait(Context* context, mlcc_stream stream) noexcept {
  return entered(context, [&] { check(cudaStreamWaitEvent(stream, context->event(), 0), "ordering two streams"); });
}

mlcc_status api::event_synchronize(Context* context) noexcept {
  return entered(context, [&] {
    check(cudaEventSynchronize(context->event()), "running the model");
    context->check_waits();
  });
}

}  // namespace mlcc
