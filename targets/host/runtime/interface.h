// The C interface, which the model's own header documents. These functions never throw.
//
// Their exported names start with the model's. So that the rest of the runtime is the same for every model, only
// model.cpp defines those, as forwards: it defines MLCC_EXPORTED_NAME and includes this file.
#pragma once
#include "stored_weights.h"
#include "tables.h"

// clang-format off
#define MLCC_EACH_CONTEXT_FUNCTION(F)                                                                                 \
  F(mlcc_status, set_dimension, (Context* context, const char* name, int64_t value), (context, name, value))          \
  F(mlcc_status, input_shape, (Context* context, int index, int64_t* shape, size_t* bytes),                           \
    (context, index, shape, bytes))                                                                                   \
  F(mlcc_status, output_shape, (Context* context, int index, int64_t* shape, size_t* bytes),                          \
    (context, index, shape, bytes))                                                                                   \
  F(mlcc_status, output_bound, (Context* context, int index, int64_t* shape, size_t* bytes),                          \
    (context, index, shape, bytes))                                                                                   \
  F(mlcc_status, seed, (Context* context, uint64_t seed), (context, seed))                                            \
  F(mlcc_status, enqueue, (Context* context, Inputs inputs, Outputs outputs, mlcc_stream stream),                     \
    (context, inputs, outputs, stream))                                                                               \
  F(mlcc_status, run, (Context* context, Inputs inputs, Outputs outputs), (context, inputs, outputs))                 \
  F(mlcc_status, reset, (Context* context), (context))                                                                \
  F(mlcc_status, state_length, (Context* context, int64_t* length, int64_t* rows), (context, length, rows))           \
  F(mlcc_status, state_truncate, (Context* context, int64_t length), (context, length))                               \
  F(mlcc_status, state_copy, (Context* context, Context* source), (context, source))                                  \
  F(mlcc_status, state_shape, (Context* context, int index, int64_t* shape), (context, index, shape))                 \
  F(mlcc_status, state_read, (Context* context, int index, void* values), (context, index, values))                   \
  F(mlcc_status, state_write, (Context* context, int index, const int64_t* shape, const void* values),                \
    (context, index, shape, values))                                                                                  \
  F(mlcc_status, row_length, (Context* context, int64_t row, int64_t* length), (context, row, length))                \
  F(mlcc_status, row_reset, (Context* context, int64_t row), (context, row))                                          \
  F(mlcc_status, row_copy, (Context* context, int64_t row, Context* source, int64_t source_row),                      \
    (context, row, source, source_row))                                                                               \
  F(mlcc_status, next_tokens, (Context* context, Inputs inputs, const mlcc_sampling* sampling, int64_t* tokens),      \
    (context, inputs, sampling, tokens))                                                                              \
  F(mlcc_status, benchmark,                                                                                           \
    (Context* context, Inputs inputs, Outputs outputs, int rounds, int replays, double* times),                       \
    (context, inputs, outputs, rounds, replays, times))                                                               \
  F(mlcc_status, profile, (Context* context, Inputs inputs, double seconds, double* times),                           \
    (context, inputs, seconds, times))                                                                                \
  F(mlcc_status, event_record, (Context* context, mlcc_stream stream), (context, stream))                             \
  F(mlcc_status, event_wait, (Context* context, mlcc_stream stream), (context, stream))                               \
  F(mlcc_status, event_synchronize, (Context* context), (context))

#define MLCC_EACH_FUNCTION(F)                                                                                         \
  F(int, abi_version, (), ())                                                                                         \
  F(const mlcc_model_info*, info, (), ())                                                                             \
  F(const char*, last_error, (), ())                                                                                  \
  F(int, waits, (), ())                                                                                               \
  F(int, has_bounded_outputs, (), ())                                                                                 \
  F(mlcc_status, model_create, (ModelHandle** model), (model))                                                        \
  F(mlcc_status, model_create_from, (const char* folder, ModelHandle** model), (folder, model))                       \
  F(mlcc_status, model_create_for, (const char* target, const char* weights, ModelHandle** model),                    \
    (target, weights, model))                                                                                         \
  F(mlcc_status, model_create_rank, (const mlcc_transport* transport, const char* folder, ModelHandle** model),       \
    (transport, folder, model))                                                                                       \
  F(const mlcc_rank_info*, rank_info, (ModelHandle* model), (model))                                                  \
  F(const mlcc_model_info*, model_info, (ModelHandle* model), (model))                                                \
  F(mlcc_status, model_set_threads, (ModelHandle* model, int threads), (model, threads))                              \
  F(void, model_destroy, (ModelHandle* model), (model))                                                               \
  F(mlcc_status, context_create, (ModelHandle* model, Context** context), (model, context))                           \
  F(void, context_destroy, (Context* context), (context))                                                             \
  F(const mlcc_state_info*, state_info, (), ())                                                                       \
  F(mlcc_status, device_allocate, (Context* context, size_t bytes, void** pointer), (context, bytes, pointer))        \
  F(void, device_free, (void* pointer), (pointer))                                                                    \
  F(mlcc_status, device_copy, (void* destination, const void* source, size_t bytes, mlcc_stream stream),              \
    (destination, source, bytes, stream))                                                                             \
  MLCC_EACH_CONTEXT_FUNCTION(F)
// clang-format on

namespace mlcc {

struct ModelHandle;
class Context;
using Inputs = const void* const*;
using Outputs = void* const*;

namespace api {
#define MLCC_DECLARE(Result, name, parameters, arguments) Result name parameters noexcept;
MLCC_EACH_FUNCTION(MLCC_DECLARE)
}  // namespace api

// Each device's runtime has its own.
ModelHandle* create_model(WeightsSource source, const mlcc_transport* transport);

void check_profile(double seconds);

// How a library of several targets or ranks reaches one of them.
struct Functions {
#define MLCC_POINTER(Result, name, parameters, arguments) Result(*name) parameters;
  MLCC_EACH_FUNCTION(MLCC_POINTER)
};

#ifdef MLCC_EXPORTED_NAME
#define MLCC_FORWARD(Result, name, parameters, arguments)                                        \
  extern "C" __attribute__((visibility("default"))) Result MLCC_EXPORTED_NAME(name) parameters { \
    return api::name arguments;                                                                  \
  }
MLCC_EACH_FUNCTION(MLCC_FORWARD)

#define MLCC_ADDRESS(Result, name, parameters, arguments) api::name,
extern "C" __attribute__((visibility("hidden"))) const Functions mlcc_functions = {MLCC_EACH_FUNCTION(MLCC_ADDRESS)};
#endif

}  // namespace mlcc
