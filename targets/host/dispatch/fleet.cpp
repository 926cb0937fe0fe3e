// The C interface of a library of several targets or ranks. Each is a whole runtime, and a handle says whose it is.
#include "fleet.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "target_names.h"
#include "transport.h"

namespace mlcc {

struct ModelHandle {
  const Functions& member;
  ModelHandle* own = nullptr;
};

class Context {
 public:
  const Functions& member;
  Context* own = nullptr;
};

namespace {

// Copies have no handle. A GPU's member can do any, so one takes over as soon as it has a model.
std::atomic<const Functions*> copier;

std::mutex arrays_mutex;
std::map<void*, const Functions*> array_owners;

void check(const Functions& member, mlcc_status status) {
  if (status) fail(status, "%s", member.last_error());
}

int ranks() { return fleet.members[0]->rank_info(nullptr)->ranks; }

template <class Create> mlcc_status create_first(const char* wanted, ModelHandle** model, Create create) {
  return guarded([&] {
    required(model, "model") = nullptr;
    check_transport(nullptr, ranks());
    wanted = wanted && *wanted ? wanted : std::getenv("MLCC_TARGET");
    mlcc_status status = MLCC_OK;
    std::string reasons;
    for (const Functions* member : fleet) {
      const char* target = member->info()->target;
      if (!is_target(target, wanted)) continue;

      std::unique_ptr<ModelHandle> handle(new ModelHandle{*member});
      status = create(*member, &handle->own);
      if (status != MLCC_NO_DEVICE && status != MLCC_WRONG_DEVICE) {  // Other failures must not end up on a CPU.
        check(*member, status);
        if (is_gpu(target)) copier = member;
        *model = handle.release();
        return;
      }
      if (reasons.find(member->last_error()) == std::string::npos) reasons += std::string("; ") + member->last_error();
    }
    if (!status) refuse_target(wanted, fleet.targets);
    fail(status, "the library is for %s, and cannot run here%s", fleet.targets, reasons.c_str());
  });
}

template <class Argument> Argument unwrapped(const Functions&, Argument argument) { return argument; }

Context* unwrapped(const Functions& member, Context* source) {
  if (source && &source->member != &member) fail(MLCC_INVALID_ARGUMENT, "the source is a context of another model");
  return source ? source->own : nullptr;
}

template <auto function, class... Arguments> mlcc_status dispatch(Context* context, Arguments... arguments) {
  return guarded([&] {
    const Functions& member = required(context, "context").member;
    check(member, (member.*function)(context->own, unwrapped(member, arguments)...));
  });
}

mlcc_model_info combined_info() {
  mlcc_model_info all = *fleet.members[0]->info();
  all.target = fleet.targets;
  for (const Functions* member : fleet) {
    all.launch_count = std::max(all.launch_count, member->info()->launch_count);
    all.weights_bytes = std::max(all.weights_bytes, member->info()->weights_bytes);
    all.arena_bytes = std::max(all.arena_bytes, member->info()->arena_bytes);
  }
  return all;
}

}  // namespace

// The members were imported alike, so they agree on the model's tensors and steps.
int api::abi_version() noexcept { return MLCC_ABI_VERSION; }
const char* api::last_error() noexcept { return last_message(); }
int api::waits() noexcept { return fleet.members[0]->waits(); }
int api::has_bounded_outputs() noexcept { return fleet.members[0]->has_bounded_outputs(); }
const mlcc_state_info* api::state_info() noexcept { return fleet.members[0]->state_info(); }

const mlcc_model_info* api::info() noexcept {
  static const mlcc_model_info all = combined_info();
  return &all;
}

const mlcc_model_info* api::model_info(ModelHandle* model) noexcept { return model ? model->member.info() : info(); }

mlcc_status api::model_create(ModelHandle** model) noexcept { return model_create_from(nullptr, model); }

mlcc_status api::model_create_from(const char* folder, ModelHandle** model) noexcept {
  return create_first(nullptr, model, [&](auto& member, auto own) { return member.model_create_from(folder, own); });
}

mlcc_status api::model_create_for(const char* target, const char* weights, ModelHandle** model) noexcept {
  return create_first(target, model,
                      [&](auto& member, auto own) { return member.model_create_for(nullptr, weights, own); });
}

mlcc_status api::model_create_rank(const mlcc_transport* transport, const char* folder, ModelHandle** model) noexcept {
  if (ranks() == 1) {
    const mlcc_status status = guarded([&] { check_transport(transport, 1); });
    return status ? status : model_create_from(folder, model);
  }
  return guarded([&] {
    required(model, "model") = nullptr;
    check_transport(transport, ranks());
    std::unique_ptr<ModelHandle> handle(new ModelHandle{*fleet.members[transport->rank]});
    check(handle->member, handle->member.model_create_rank(transport, folder, &handle->own));
    *model = handle.release();
  });
}

const mlcc_rank_info* api::rank_info(ModelHandle* model) noexcept {
  return (model ? model->member : *fleet.members[0]).rank_info(nullptr);
}

mlcc_status api::model_set_threads(ModelHandle* model, int threads) noexcept {
  return guarded([&] {
    const Functions& member = required(model, "model").member;
    check(member, member.model_set_threads(model->own, threads));
  });
}

void api::model_destroy(ModelHandle* model) noexcept {
  if (model) model->member.model_destroy(model->own);
  delete model;
}

mlcc_status api::context_create(ModelHandle* model, Context** context) noexcept {
  return guarded([&] {
    required(context, "context") = nullptr;
    std::unique_ptr<Context> handle(new Context{required(model, "model").member});
    check(model->member, model->member.context_create(model->own, &handle->own));
    *context = handle.release();
  });
}

void api::context_destroy(Context* context) noexcept {
  if (context) context->member.context_destroy(context->own);
  delete context;
}

#define MLCC_DISPATCH(Result, name, parameters, arguments) \
  Result api::name parameters noexcept { return dispatch<&Functions::name> arguments; }
MLCC_EACH_CONTEXT_FUNCTION(MLCC_DISPATCH)

mlcc_status api::device_allocate(Context* context, size_t bytes, void** pointer) noexcept {
  if (const mlcc_status status = dispatch<&Functions::device_allocate>(context, bytes, pointer)) return status;
  return guarded([&] {
    const std::lock_guard lock(arrays_mutex);
    array_owners[*pointer] = &context->member;
  });
}

void api::device_free(void* pointer) noexcept {
  std::unique_lock lock(arrays_mutex);
  const auto entry = array_owners.extract(pointer);
  lock.unlock();
  if (entry) entry.mapped()->device_free(pointer);
}

mlcc_status api::device_copy(void* destination, const void* source, size_t bytes, mlcc_stream stream) noexcept {
  const Functions& member = copier ? *copier : *fleet.members[fleet.count - 1];
  return guarded([&] { check(member, member.device_copy(destination, source, bytes, stream)); });
}

}  // namespace mlcc
