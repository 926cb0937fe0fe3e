#include "context.h"

#include <cstring>
#include <new>

#include "seeds.h"

namespace mlcc {

Context::Context(std::shared_ptr<Model> model)
    : model_(std::move(model)),
      pool_(model_->pool()),
      arena_(description.info.arena_bytes, "the intermediate tensors"),
      team_(pool_, description.shared_scratch_bytes, description.thread_scratch_bytes),
      addresses_(port_count()),
      arguments_(description.most_buffers),
      unwanted_(description.info.output_count) {
  seed(model_->peers().next_seed());
}

void Context::seed(uint64_t seed) {
  sampler_.seed(seed);
  if (description.random_state >= 0) new (arena_.get() + description.random_state) RandomState(seed);
}

void Context::bind(Inputs inputs, Outputs outputs) {
  ports_.settle();
  for (int port = 0; port < port_count(); ++port) {
    const int output = port - description.info.input_count;
    const void* pointer = is_input(port) ? (inputs ? inputs[port] : nullptr) : outputs ? outputs[output] : nullptr;
    if (!pointer && !is_input(port)) {
      unwanted_[output].resize(ports_.most_bytes(port));
      pointer = unwanted_[output].data();
    }
    addresses_[port] = ports_.checked(port, pointer, model_->weights().data(), port_info(port).element_bytes);
  }
}

void Context::run(Inputs inputs, Outputs outputs, double* times) {
  bind(inputs, outputs);
  times_ = times;
  const Pool::Run counted(pool_);
  state_.take_steps([&](int64_t* sizes) { description.launch_all(*this, sizes); });
}

void* Context::address_of(Place place) const {
  switch (place.home) {
    case Home::Input: return addresses_[place.position];
    case Home::Output: return addresses_[description.info.input_count + place.position];
    case Home::Arena: return arena_.get() + place.position;
    default: return const_cast<char*>(model_->weights().data()) + place.position;
  }
}

void Context::launch(KernelFunction& kernel, std::initializer_list<Place> buffers, Numbers sizes) {
  void** argument = arguments_.data();
  for (const Place& place : buffers) *argument++ = address_of(place);

  const int64_t start = times_ ? nanoseconds() : 0;
  kernel(team_, arguments_.data(), sizes.begin());
  if (times_) times_[position_] += (nanoseconds() - start) / 1e3;
  ++position_;
}

// Weights that do not fit stay in their file, whose pages are given back as soon as they have been read.
void Context::copy(int, Place to, Place from, int64_t bytes) {
  std::memcpy(address_of(to), address_of(from), bytes);
  model_->weights().release_pages(from.position, bytes);
}

void Context::exchange(int ticket, Parcels parcels) {
  model_->peers().start(ticket, messages_of(parcels, [&](Place place) { return address_of(place); }));
}

void Context::copy(Lines to, Lines from, size_t bytes, size_t count) {
  for (size_t line = 0; line < count; ++line)
    std::memmove(to.first + line * to.pitch, from.first + line * from.pitch, bytes);
}

void Context::clear(Lines lines, size_t bytes, size_t count) {
  for (size_t line = 0; line < count; ++line) std::memset(lines.first + line * lines.pitch, 0, bytes);
}

}  // namespace mlcc
