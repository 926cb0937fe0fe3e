#include "context.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

namespace mlcc {
namespace {

constexpr size_t MOST_KNOWN_SIZES = 64;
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
      bytes_(port_count()),
      addresses_{std::vector<void*>(port_count()), static_cast<char*>(arena_.get())},
      staging_(port_count()) {
  for (int i = 0; i < description.info.dimension_count; ++i) sizes_.push_back(description.info.dimensions[i].usual);
  for (int port = 0; port < port_count(); ++port) first_extent_.push_back(first_extent_.back() + port_info(port).rank);
  extents_.resize(first_extent_.back());
  compute_shapes();
  if (description.megakernel) addresses_.queues = &queues_.emplace(*model_, addresses_.arena, stream());
}

// ---- Sizes --------------------------------------------------------------------------------------

void Context::set_dimension(const char* name, int64_t value) {
  for (size_t i = 0; i < sizes_.size(); ++i) {
    const mlcc_dimension_info& dimension = description.info.dimensions[i];
    if (std::strcmp(dimension.name, name)) continue;
    if (value < dimension.low || value > dimension.high)
      fail(MLCC_INVALID_ARGUMENT,
           "dimension '%s' is %" PRId64 ", but the model was compiled for %" PRId64 " to %" PRId64, name, value,
           dimension.low, dimension.high);
    if (sizes_[i] == value) return;
    sizes_[i] = value;
    return compute_shapes();
  }
  fail(MLCC_INVALID_ARGUMENT, "the model has no variable dimension named '%s'", name);
}

void Context::compute_shapes() {
  description.all_shapes(sizes_.data(), extents_.data());
  for (int64_t& extent : extents_) extent = std::max<int64_t>(extent, 0);
  for (int port = 0; port < port_count(); ++port) {
    bytes_[port] = port_info(port).element_bytes;
    for (size_t i = first_extent_[port]; i < first_extent_[port + 1]; ++i) bytes_[port] *= extents_[i];
  }
}

void Context::get_shape(int port, int64_t* shape, size_t* bytes) const {
  if (shape) std::copy_n(extents_.begin() + first_extent_[port], port_info(port).rank, shape);
  if (bytes) *bytes = bytes_[port];
}

// ---- Tensors ------------------------------------------------------------------------------------

void Context::bind_port(int port, const void* pointer) {
  const mlcc_tensor_info& info = port_info(port);
  if (bytes_[port] == 0) {
    pointer = model_->weights();  // Even an empty tensor's map needs an address.
  } else if (!pointer && info.optional) {
    const DefaultValue& value = description.defaults[port];
    if (size_t(value.bytes) != bytes_[port])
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
  const int input_count = description.info.input_count;
  for (int i = 0; i < input_count; ++i) bind_port(i, inputs ? inputs[i] : nullptr);
  for (int i = 0; i < description.info.output_count; ++i) bind_port(input_count + i, outputs ? outputs[i] : nullptr);
}

// Grows by half at least, so that a tensor that gets longer with each run is seldom reallocated.
void* Context::staging_for(int port) {
  Staging& staging = staging_[port];
  if (staging.bytes < bytes_[port]) {
    const size_t bytes = std::max(bytes_[port], staging.bytes * 3 / 2);
    staging = {};
    staging = {allocate(bytes, port_info(port).name), bytes};
  }
  return staging.memory.get();
}

void Context::stage(Inputs host_inputs) {
  auto given = [&](int port) { return host_inputs && host_inputs[port]; };
  for (int port = 0; port < port_count(); ++port)
    bind_port(port, !is_input(port) || given(port) ? staging_for(port) : nullptr);
  for (int port = 0; is_input(port); ++port)
    if (given(port) && bytes_[port])
      check(cudaMemcpyAsync(addresses_.ports[port], host_inputs[port], bytes_[port], cudaMemcpyHostToDevice, stream()),
            "copying input", port_info(port).name);
}

// ---- Running ------------------------------------------------------------------------------------

void Context::launch_directly(const std::vector<Launch>& launches, cudaStream_t stream) {
  for (const Launch& launch : launches) resolve(*model_, launch, addresses_).enqueue(stream);
}

// Another thread can spoil a capture by synchronising the whole device. Then the next run tries again.
bool Context::try_to_capture(KnownSizes& known) {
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

void Context::enqueue(cudaStream_t stream) {
  check_waits();
  // A graph would save nothing on a megakernel's one launch.
  if (queues_ || is_capturing(stream)) return launch_directly(record_launches(model_->device(), sizes()), stream);
  const auto known =
      std::find_if(known_.begin(), known_.end(), [&](const auto& entry) { return entry.sizes == sizes_; });
  if (known == known_.end()) {  // A graph costs more to make than it saves on sizes that come only once.
    known_.push_front({sizes_, record_launches(model_->device(), sizes()), std::nullopt});
    if (known_.size() > MOST_KNOWN_SIZES) known_.pop_back();
    return launch_directly(known_.front().launches, stream);
  }
  known_.splice(known_.begin(), known_, known);
  if (known->replay || (!known->launches.empty() && try_to_capture(*known))) known->replay->launch(addresses_, stream);
  else launch_directly(known->launches, stream);
}

void Context::run(Inputs host_inputs, Outputs host_outputs) {
  stage(host_inputs);
  enqueue(stream());
  for (int i = 0; host_outputs && i < description.info.output_count; ++i) {
    const int port = description.info.input_count + i;
    if (host_outputs[i] && bytes_[port])
      check(cudaMemcpyAsync(host_outputs[i], addresses_.ports[port], bytes_[port], cudaMemcpyDeviceToHost, stream()),
            "running the model and copying output", port_info(port).name);
  }
  check(cudaStreamSynchronize(stream()), "running the model");
  check_waits();
}

}  // namespace mlcc
