// The functions of the C interface that are the same on every device.
#include "context.h"
#include "failure.h"
#include "interface.h"
#include "target_names.h"

namespace mlcc {
namespace {

mlcc_status get_shape(Context* context, int first, int count, int index, bool bound, int64_t* shape, size_t* bytes) {
  return guarded([&] {
    if (index < 0 || index >= count) fail(MLCC_INVALID_ARGUMENT, "there is no tensor %d among %d", index, count);
    required(context, "context").ports().get_shape(first + index, bound, shape, bytes);
  });
}

mlcc_status create(const char* target, WeightsSource source, ModelHandle** model,
                   const mlcc_transport* transport = nullptr) {
  return guarded([&] {
    required(model, "model") = nullptr;
    if (!is_target(description.info.target, target)) refuse_target(target, description.info.target);
    *model = create_model(source, transport);
  });
}

}  // namespace

void check_profile(double seconds) {
  if (!(seconds > 0)) fail(MLCC_INVALID_ARGUMENT, "seconds must be above 0");
  if (description.rank.ranks > 1) fail(MLCC_INVALID_ARGUMENT, "the launches of a sharded model cannot be timed apart");
}

int api::abi_version() noexcept { return MLCC_ABI_VERSION; }
const mlcc_model_info* api::info() noexcept { return &description.info; }
const char* api::last_error() noexcept { return last_message(); }
int api::waits() noexcept { return description.waits; }
int api::has_bounded_outputs() noexcept { return description.all_bounds != description.all_shapes; }
const mlcc_model_info* api::model_info(ModelHandle*) noexcept { return &description.info; }
const mlcc_rank_info* api::rank_info(ModelHandle*) noexcept { return &description.rank; }

mlcc_status api::model_create(ModelHandle** model) noexcept { return create(nullptr, {}, model); }

mlcc_status api::model_create_from(const char* folder, ModelHandle** model) noexcept {
  return create(nullptr, {folder, nullptr}, model);
}

mlcc_status api::model_create_for(const char* target, const char* weights, ModelHandle** model) noexcept {
  return create(target, {nullptr, weights}, model);
}

mlcc_status api::model_create_rank(const mlcc_transport* transport, const char* folder, ModelHandle** model) noexcept {
  return create(nullptr, {folder, nullptr}, model, transport);
}

mlcc_status api::set_dimension(Context* context, const char* name, int64_t value) noexcept {
  return guarded([&] { required(context, "context").ports().set_dimension(&required(name, "name"), value); });
}

mlcc_status api::input_shape(Context* context, int index, int64_t* shape, size_t* bytes) noexcept {
  return get_shape(context, 0, description.info.input_count, index, true, shape, bytes);
}

mlcc_status api::output_shape(Context* context, int index, int64_t* shape, size_t* bytes) noexcept {
  return get_shape(context, description.info.input_count, description.info.output_count, index, false, shape, bytes);
}

mlcc_status api::output_bound(Context* context, int index, int64_t* shape, size_t* bytes) noexcept {
  return get_shape(context, description.info.input_count, description.info.output_count, index, true, shape, bytes);
}

}  // namespace mlcc
