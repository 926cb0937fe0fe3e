#include "context.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <random>

#include "assumptions.h"

namespace mlcc {
namespace {

constexpr size_t MOST_KNOWN_STRETCHES = 64;
constexpr uintptr_t ALIGNMENT = 16;  // Vector loads and tensor maps need it.

const char* role(int port) { return is_input(port) ? "input" : "output"; }

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

Context::Context(std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      arena_(allocate(description.info.arena_bytes, "the intermediate tensors")),
      stream_(create_stream()),
      capture_stream_(create_stream()),
      event_(create_event(cudaEventDisableTiming)),
      first_extent_{0},
      addresses_{std::vector<void*>(port_count()), static_cast<char*>(arena_.get())},
      staging_(port_count()) {
  for (int i = 0; i < description.info.dimension_count; ++i) sizes_.push_back(description.info.dimensions[i].usual);
  for (int port = 0; port < port_count(); ++port) first_extent_.push_back(first_extent_.back() + port_info(port).rank);
  sizes_.resize(description.size_count);
  if (description.random_state >= 0) seed(uint64_t(std::random_device()()) << 32 | std::random_device()());
  if (description.megakernel) addresses_.queues = &queues_.emplace(*model_, addresses_.arena, stream());
}

// ---- Sizes --------------------------------------------------------------------------------------

void Context::set_dimension(const char* name, int64_t value) {
  for (int i = 0; i < description.info.dimension_count; ++i) {
    const mlcc_dimension_info& dimension = description.info.dimensions[i];
    if (std::strcmp(dimension.name, name)) continue;
    if (value < dimension.low || value > dimension.high)
      fail(MLCC_INVALID_ARGUMENT,
           "dimension '%s' is %" PRId64 ", but the model was compiled for %" PRId64 " to %" PRId64, name, value,
           dimension.low, dimension.high);
    is_settled_ &= sizes_[i] == value;
    has_run_ = false;
    sizes_[i] = value;
    return;
  }
  fail(MLCC_INVALID_ARGUMENT, "the model has no variable dimension named '%s'", name);
}

// Dimensions are set one at a time, so they can be judged together only once they are used.
void Context::settle_sizes() {
  if (is_settled_) return;
  check_assumptions(sizes_);
  compute_shapes(description.all_bounds, sizes_, bounds_);
  is_settled_ = true;
}

void Context::compute_shapes(decltype(Description::all_shapes) write_extents, const std::vector<int64_t>& sizes,
                             Shapes& shapes) const {
  shapes.extents.resize(first_extent_.back());
  write_extents(sizes.data(), shapes.extents.data());
  for (int64_t& extent : shapes.extents) extent = std::max<int64_t>(extent, 0);

  shapes.bytes.clear();
  for (int port = 0; port < port_count(); ++port) {
    size_t& bytes = shapes.bytes.emplace_back(port_info(port).element_bytes);
    for (size_t i = first_extent_[port]; i < first_extent_[port + 1]; ++i) bytes *= shapes.extents[i];
  }
}

void Context::get_shape(int port, bool bound, int64_t* shape, size_t* bytes) {
  settle_sizes();
  const Shapes& shapes = has_run_ && !bound ? last_run_ : bounds_;
  if (shape) std::copy_n(shapes.extents.begin() + first_extent_[port], port_info(port).rank, shape);
  if (bytes) *bytes = shapes.bytes[port];
}

// Near seeds get keys that are far apart, so their sequences do not overlap.
void Context::seed(uint64_t seed) {
  if (description.random_state < 0) return;
  const uint64_t state[] = {seed * 0xd1342543de82ef95, 0};
  char* place = addresses_.arena + description.random_state;
  check(cudaMemcpyAsync(place, state, sizeof state, cudaMemcpyHostToDevice, stream()), "seeding the model");
  check(cudaStreamSynchronize(stream()), "seeding the model");
}

// ---- Tensors ------------------------------------------------------------------------------------

void Context::bind_port(int port, const void* pointer) {
  const mlcc_tensor_info& info = port_info(port);
  if (bounds_.bytes[port] == 0) {
    pointer = model_->weights();  // Even an empty tensor's map needs an address.
  } else if (!pointer && info.optional) {
    const DefaultValue& value = description.defaults[port];
    if (size_t(value.bytes) != bounds_.bytes[port])
      fail(MLCC_INVALID_ARGUMENT, "input '%s' is needed: its default value does not fit these dimensions", info.name);
    pointer = model_->weights() + value.offset;
  } else if (!pointer) {
    fail(MLCC_INVALID_ARGUMENT, "the pointer for %s '%s' is null", role(port), info.name);
  } else if (reinterpret_cast<uintptr_t>(pointer) % ALIGNMENT) {
    fail(MLCC_INVALID_ARGUMENT, "%s '%s' is at %p, which is not aligned to %d bytes: copy it to a fresh allocation",
         role(port), info.name, pointer, int(ALIGNMENT));
  }
  addresses_.ports[port] = const_cast<void*>(pointer);
}

void Context::bind(Inputs inputs, Outputs outputs) {
  settle_sizes();
  const int input_count = description.info.input_count;
  for (int i = 0; i < input_count; ++i) bind_port(i, inputs ? inputs[i] : nullptr);
  for (int i = 0; i < description.info.output_count; ++i) bind_port(input_count + i, outputs ? outputs[i] : nullptr);
}

// Grows by half at least, so that a tensor that gets longer with each run is seldom reallocated.
void* Context::staging_for(int port) {
  Staging& staging = staging_[port];
  if (staging.bytes < bounds_.bytes[port]) {
    const size_t bytes = std::max(bounds_.bytes[port], staging.bytes * 3 / 2);
    staging = {};
    staging = {allocate(bytes, port_info(port).name), bytes};
  }
  return staging.memory.get();
}

void Context::stage(Inputs host_inputs) {
  settle_sizes();
  auto given = [&](int port) { return host_inputs && host_inputs[port]; };
  for (int port = 0; port < port_count(); ++port)
    bind_port(port, !is_input(port) || given(port) ? staging_for(port) : nullptr);
  for (int port = 0; is_input(port); ++port)
    if (given(port) && bounds_.bytes[port])
      check(cudaMemcpyAsync(addresses_.ports[port], host_inputs[port], bounds_.bytes[port], cudaMemcpyHostToDevice,
                            stream()),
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

void Context::take_steps(const IssueStretch& issue, cudaStream_t stream) {
  auto read = [&](Place place) {
    int64_t value;
    const char* source = addresses_.arena + place.position;
    check(cudaMemcpyAsync(&value, source, sizeof value, cudaMemcpyDeviceToHost, stream), "reading a size");
    check(cudaStreamSynchronize(stream), "running the model");
    return value;
  };
  has_run_ = false;
  std::vector<int64_t> sizes = sizes_;  // A run that is refused must leave no size out of its range.
  mlcc::take_steps(model_->device(), sizes.data(), issue, read);
  compute_shapes(description.all_shapes, sizes, last_run_);
  has_run_ = true;
}

void Context::enqueue(cudaStream_t stream) {
  check_waits();
  const bool captured = is_capturing(stream);
  if (captured && description.waits)
    fail(MLCC_INVALID_ARGUMENT, "this model waits for sizes or conditions from the GPU, so a run cannot be captured");

  // A graph would save nothing on a megakernel's one launch.
  if (queues_ || captured) return take_steps([&](auto launches) { launch_directly(launches, stream); }, stream);

  if (description.waits || description.loops || description.all_bounds != description.all_shapes) {
    auto issue = [&](std::vector<Launch> launches) {
      launch_stretch(fingerprint(launches), [&] { return std::move(launches); }, stream);
    };
    return take_steps(issue, stream);
  }
  launch_stretch(sizes_, [&] { return record_launches(model_->device(), sizes_); }, stream);
}

void Context::run(Inputs host_inputs, Outputs host_outputs) {
  stage(host_inputs);
  enqueue(stream());
  for (int i = 0; host_outputs && i < description.info.output_count; ++i) {
    const int port = description.info.input_count + i;
    const size_t bytes = (has_run_ ? last_run_ : bounds_).bytes[port];
    if (host_outputs[i] && bytes)
      check(cudaMemcpyAsync(host_outputs[i], addresses_.ports[port], bytes, cudaMemcpyDeviceToHost, stream()),
            "running the model and copying output", port_info(port).name);
  }
  check(cudaStreamSynchronize(stream()), "running the model");
  check_waits();
}

}  // namespace mlcc
