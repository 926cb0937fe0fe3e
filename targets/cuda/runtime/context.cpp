#include "context.h"

#include <algorithm>

#include "seeds.h"

namespace mlcc {
namespace {

constexpr size_t MOST_KNOWN_STRETCHES = 64;
constexpr uintptr_t ALIGNMENT = 16;  // Vector loads and tensor maps need it.

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

Context::Context(std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      arena_(allocate(description.info.arena_bytes, "the intermediate tensors")),
      host_arena_(allocate_pinned(description.host_arena_bytes, "the tensors that are swapped out")),
      stream_(create_stream()),
      capture_stream_(create_stream()),
      event_(create_event(cudaEventDisableTiming)),
      addresses_{std::vector<void*>(port_count()), static_cast<char*>(arena_.get()),
                 static_cast<char*>(host_arena_.get())},
      staging_(port_count()) {
  if (description.state.info.tensor_count) mover_.clear({addresses_.arena, 0}, description.info.arena_bytes, 1), wait();
  seed(model_->peers().next_seed());
  if (description.transfer_count) side_streams_.emplace(*model_, addresses_);
  if (description.megakernel) addresses_.queues = &queues_.emplace(*model_, addresses_.arena, stream());
}

void Context::seed(uint64_t seed) {
  sampler_.seed(seed);
  if (description.random_state < 0) return;
  const RandomState state(seed);
  char* place = addresses_.arena + description.random_state;
  check(cudaMemcpyAsync(place, &state, sizeof state, cudaMemcpyHostToDevice, stream()), "seeding the model");
  check(cudaStreamSynchronize(stream()), "seeding the model");
}

// ---- Tensors ------------------------------------------------------------------------------------

void Context::bind_port(int port, const void* pointer) {
  addresses_.ports[port] = ports_.checked(port, pointer, model_->weights(), ALIGNMENT);
}

void Context::bind(Inputs inputs, Outputs outputs) {
  ports_.settle();
  const int input_count = description.info.input_count;
  for (int i = 0; i < input_count; ++i) bind_port(i, inputs ? inputs[i] : nullptr);
  for (int i = 0; i < description.info.output_count; ++i) bind_port(input_count + i, outputs ? outputs[i] : nullptr);
}

// Grows by half at least, so that a tensor that gets longer with each run is seldom reallocated.
void* Context::staging_for(int port) {
  Staging& staging = staging_[port];
  if (staging.bytes < ports_.most_bytes(port)) {
    const size_t bytes = std::max(ports_.most_bytes(port), staging.bytes * 3 / 2);
    staging = {};
    staging = {allocate(bytes, port_info(port).name), bytes};
  }
  return staging.memory.get();
}

void Context::stage(Inputs host_inputs) {
  ports_.settle();
  auto given = [&](int port) { return host_inputs && host_inputs[port]; };
  for (int port = 0; port < port_count(); ++port)
    bind_port(port, !is_input(port) || given(port) ? staging_for(port) : nullptr);
  for (int port = 0; is_input(port); ++port)
    if (given(port) && ports_.most_bytes(port))
      check(cudaMemcpyAsync(addresses_.ports[port], host_inputs[port], ports_.most_bytes(port),
                            cudaMemcpyHostToDevice, stream()),
            "copying input", port_info(port).name);
}

// ---- Running ------------------------------------------------------------------------------------

void Context::launch_directly(const std::vector<Launch>& launches, cudaStream_t stream) {
  for (const Launch& launch : launches) resolve(*model_, launch, addresses_).enqueue(stream);
}

// Another thread can spoil a capture by synchronising the whole device. Then the next run tries again.
bool Context::try_to_capture(KnownStretch& known) {
  try {
    known.replay.emplace(*model_, known.launches, known.launches.size(), addresses_, capture_stream());
    return true;
  } catch (const Failure& failure) {
    if (failure.cause != cudaErrorStreamCaptureInvalidated) throw;
    return false;
  }
}

void Context::check_waits() {
  if (queues_) queues_->check_waits();
}

void Context::launch_stretch(const std::vector<int64_t>& key, const std::function<std::vector<Launch>()>& list,
                             cudaStream_t stream) {
  const auto known = std::find_if(known_.begin(), known_.end(), [&](const auto& entry) { return entry.key == key; });
  if (known == known_.end()) {  // A graph costs more to make than it saves on launches that come only once.
    known_.push_front({key, list(), std::nullopt});
    if (known_.size() > MOST_KNOWN_STRETCHES) known_.pop_back();
    return launch_directly(known_.front().launches, stream);
  }
  known_.splice(known_.begin(), known_, known);
  if (known->replay || (!known->launches.empty() && try_to_capture(*known))) known->replay->launch(addresses_, stream);
  else launch_directly(known->launches, stream);
}

// A state's length is new on each run, but only a few launches see it. So one graph serves, with those patched.
void Context::launch_changing(std::vector<Launch> launches, cudaStream_t stream) {
  const std::vector<int64_t> key = outline(launches);
  const auto known = std::find_if(known_.begin(), known_.end(), [&](const auto& entry) { return entry.key == key; });
  if (known != known_.end()) {
    std::swap(known->launches, launches);
    if (known->replay) known->replay->mark_changed(launches);
  }
  launch_stretch(key, [&] { return std::move(launches); }, stream);
}

void Context::take_steps(const IssueStretch& issue, cudaStream_t stream) {
  SideStreams* aside = side_streams_ ? &*side_streams_ : nullptr;
  if (aside) aside->follow(stream);
  auto read = [&](Place place) {
    if (aside) aside->await_ranks();
    int64_t value;
    const char* source = addresses_.arena + place.position;
    check(cudaMemcpyAsync(&value, source, sizeof value, cudaMemcpyDeviceToHost, stream), "reading a size");
    check(cudaStreamSynchronize(stream), "running the model");
    return value;
  };
  state_.take_steps([&](int64_t* sizes) { mlcc::take_steps(model_->device(), sizes, issue, read, aside); });
  if (aside) aside->await_ranks();
}

void Context::enqueue(cudaStream_t stream) {
  check_waits();
  const bool captured = is_capturing(stream);
  if (captured && description.waits)
    fail(MLCC_INVALID_ARGUMENT, "this model waits for the GPU or for other ranks, so a run cannot be captured");
  if (captured && description.state.info.size_count)
    fail(MLCC_INVALID_ARGUMENT, "each run changes the length of this model's state, so a run cannot be captured");

  // A graph would save nothing on a megakernel's one launch, and little on the few between two transfers.
  if (queues_ || side_streams_ || captured)
    return take_steps([&](auto launches) { launch_directly(launches, stream); }, stream);

  if (description.state.info.tensor_count)
    return take_steps([&](auto launches) { launch_changing(std::move(launches), stream); }, stream);
  if (description.waits || description.loops || description.all_bounds != description.all_shapes) {
    auto issue = [&](std::vector<Launch> launches) {
      launch_stretch(fingerprint(launches), [&] { return std::move(launches); }, stream);
    };
    return take_steps(issue, stream);
  }
  launch_stretch(ports_.sizes(), [&] { return record_launches(model_->device(), ports_.sizes()); }, stream);
}

void Context::start(Inputs host_inputs) {
  stage(host_inputs);
  enqueue(stream());
}

void Context::run(Inputs host_inputs, Outputs host_outputs) {
  start(host_inputs);
  for (int i = 0; host_outputs && i < description.info.output_count; ++i) {
    const int port = description.info.input_count + i;
    const size_t bytes = ports_.true_bytes(port);
    if (host_outputs[i] && bytes)
      check(cudaMemcpyAsync(host_outputs[i], addresses_.ports[port], bytes, cudaMemcpyDeviceToHost, stream()),
            "running the model and copying output", port_info(port).name);
  }
  wait();
  check_waits();
}

}  // namespace mlcc
