// The functions of the C interface that depend on the device. Here it is the host, so there is nothing to wait for.
#include "interface.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "context.h"
#include "failure.h"

namespace mlcc {

// Contexts share in the model, so the order in which a caller destroys them does not matter.
struct ModelHandle {
  std::shared_ptr<Model> model;
};

constexpr size_t ARRAY_ALIGNMENT = 256;
constexpr size_t FEWEST_SAMPLES = 3, MOST_SAMPLES = 1001;

ModelHandle* create_model(WeightsSource source, const mlcc_transport* transport) {
  return new ModelHandle{std::make_shared<Model>(source, transport)};
}

mlcc_status api::model_set_threads(ModelHandle* model, int threads) noexcept {
  return guarded([&] { required(model, "model").model->set_threads(threads); });
}

void api::model_destroy(ModelHandle* model) noexcept { delete model; }

mlcc_status api::context_create(ModelHandle* model, Context** context) noexcept {
  return guarded([&] {
    required(context, "context") = nullptr;
    *context = new Context(required(model, "model").model);
  });
}

void api::context_destroy(Context* context) noexcept { delete context; }

mlcc_status api::seed(Context* context, uint64_t seed) noexcept {
  return guarded([&] { required(context, "context").seed(seed); });
}

mlcc_status api::run(Context* context, Inputs inputs, Outputs outputs) noexcept {
  return guarded([&] { required(context, "context").run(inputs, outputs); });
}

mlcc_status api::enqueue(Context* context, Inputs inputs, Outputs outputs, mlcc_stream) noexcept {
  return run(context, inputs, outputs);
}

mlcc_status api::benchmark(Context* context, Inputs inputs, Outputs outputs, int rounds, int replays,
                           double* times) noexcept {
  return guarded([&] {
    if (rounds < 1 || replays < 1) fail(MLCC_INVALID_ARGUMENT, "rounds and replays must be at least 1");
    required(times, "microseconds");
    const State::Hold hold(required(context, "context").state());
    context->run(inputs, outputs);
    for (int round = 0; round < rounds; ++round) {
      const int64_t start = nanoseconds();
      for (int replay = 0; replay < replays; ++replay) context->run(inputs, outputs);
      times[round] = (nanoseconds() - start) / 1e3 / replays;
    }
  });
}

// Each launch's median over whole runs, so that it finds the caches as it does in use.
mlcc_status api::profile(Context* context, Inputs inputs, double seconds, double* times) noexcept {
  return guarded([&] {
    check_profile(seconds);
    required(times, "microseconds");
    const State::Hold hold(required(context, "context").state());
    std::vector<std::vector<double>> runs;
    const int64_t start = nanoseconds();
    while (runs.size() < FEWEST_SAMPLES || (runs.size() < MOST_SAMPLES && nanoseconds() - start < seconds * 1e9))
      context->run(inputs, nullptr, runs.emplace_back(description.info.launch_count).data());

    const auto middle = runs.begin() + runs.size() / 2;
    for (int launch = 0; launch < description.info.launch_count; ++launch) {
      std::nth_element(runs.begin(), middle, runs.end(), [&](auto& a, auto& b) { return a[launch] < b[launch]; });
      times[launch] = (*middle)[launch];
    }
  });
}

mlcc_status api::device_allocate(Context*, size_t bytes, void** pointer) noexcept {
  return guarded([&] {
    if (posix_memalign(&required(pointer, "pointer"), ARRAY_ALIGNMENT, std::max<size_t>(bytes, 1)))
      fail(MLCC_OUT_OF_MEMORY, "out of memory: %zu bytes are needed for an array", bytes);
  });
}

void api::device_free(void* pointer) noexcept { std::free(pointer); }

mlcc_status api::device_copy(void* destination, const void* source, size_t bytes, mlcc_stream) noexcept {
  return guarded([&] {
    if (bytes && !(destination && source)) fail(MLCC_INVALID_ARGUMENT, "a pointer to copy from or to is null");
    if (bytes) std::memmove(destination, source, bytes);
  });
}

mlcc_status api::event_record(Context*, mlcc_stream) noexcept { return MLCC_OK; }
mlcc_status api::event_wait(Context*, mlcc_stream) noexcept { return MLCC_OK; }
mlcc_status api::event_synchronize(Context*) noexcept { return MLCC_OK; }

}  // namespace mlcc
