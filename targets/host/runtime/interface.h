// The C interface, which the model's own header documents. These functions never throw.
//
// Their exported names start with the model's. So that the rest of the runtime is the same for every model, only
// model.cpp defines those, as forwards: it defines MLCC_EXPORTED_NAME and includes this file.
#pragma once
#include "types.h"

// clang-format off
#define MLCC_EACH_FUNCTION(F)                                                                                         \
  F(int, abi_version, (), ())                                                                                         \
  F(const mlcc_model_info*, info, (), ())                                                                             \
  F(const char*, last_error, (), ())                                                                                  \
  F(int, waits, (), ())                                                                                               \
  F(int, has_bounded_outputs, (), ())                                                                                 \
  F(mlcc_status, model_create, (ModelHandle** model), (model))                                                        \
  F(mlcc_status, model_create_from, (const char* folder, ModelHandle** model), (folder, model))                       \
  F(mlcc_status, model_set_threads, (ModelHandle* model, int threads), (model, threads))                              \
  F(void, model_destroy, (ModelHandle* model), (model))                                                               \
  F(mlcc_status, context_create, (ModelHandle* model, Context** context), (model, context))                           \
  F(void, context_destroy, (Context* context), (context))                                                             \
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
  F(mlcc_status, benchmark,                                                                                           \
    (Context* context, Inputs inputs, Outputs outputs, int rounds, int replays, double* times),                       \
    (context, inputs, outputs, rounds, replays, times))                                                               \
  F(mlcc_status, profile, (Context* context, Inputs inputs, double seconds, double* times),                           \
    (context, inputs, seconds, times))                                                                                \
  F(mlcc_status, device_allocate, (Context* context, size_t bytes, void** pointer), (context, bytes, pointer))        \
  F(void, device_free, (void* pointer), (pointer))                                                                    \
  F(mlcc_status, device_copy, (void* destination, const void* source, size_t bytes, mlcc_stream stream),              \
    (destination, source, bytes, stream))                                                                             \
  F(mlcc_status, event_record, (Context* context, mlcc_stream stream), (context, stream))                             \
  F(mlcc_status, event_wait, (Context* context, mlcc_stream stream), (context, stream))                               \
  F(mlcc_status, event_synchronize, (Context* context), (context))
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

#ifdef MLCC_EXPORTED_NAME
#define MLCC_FORWARD(Result, name, parameters, arguments)                                        \
  extern "C" __attribute__((visibility("default"))) Result MLCC_EXPORTED_NAME(name) parameters { \
    return api::name arguments;                                                                  \
  }
MLCC_EACH_FUNCTION(MLCC_FORWARD)
#endif

}  // namespace mlcc
