// The types that all compiled models share, so that one program can include several models' headers.
#ifndef MLCC_TYPES_H
#define MLCC_TYPES_H
#include <stddef.h>
#include <stdint.h>

#define MLCC_ABI_VERSION 1

typedef enum mlcc_status {
  MLCC_OK = 0,
  MLCC_INVALID_ARGUMENT = 1,  // a null or misaligned pointer, an unknown name, a size or data out of range
  MLCC_NO_DEVICE = 2,         // no driver, too old a driver, or no GPU
  MLCC_WRONG_DEVICE = 3,      // a GPU or a CPU that the model was not compiled for
  MLCC_WRONG_CONTEXT = 4,     // a CUDA context other than the one that the model was created in
  MLCC_OUT_OF_MEMORY = 5,
  MLCC_CUDA_ERROR = 6,
  MLCC_FILE_ERROR = 7,        // the weights file is missing, or belongs to another build
  MLCC_RANK_ERROR = 8         // another rank has failed, does not answer, or has another build
} mlcc_status;

// Numbered as in ONNX.
typedef enum mlcc_type {
  MLCC_FLOAT32 = 1,
  MLCC_UINT8 = 2,
  MLCC_INT8 = 3,
  MLCC_UINT16 = 4,
  MLCC_INT16 = 5,
  MLCC_INT32 = 6,
  MLCC_INT64 = 7,
  MLCC_BOOL = 9,
  MLCC_FLOAT16 = 10,
  MLCC_FLOAT64 = 11,
  MLCC_UINT32 = 12,
  MLCC_UINT64 = 13,
  MLCC_BFLOAT16 = 16
} mlcc_type;

typedef struct mlcc_axis_info {
  int64_t extent;       // -1 if it varies
  const char* formula;  // if it varies: a dimension's name, or an expression of dimensions; otherwise null
} mlcc_axis_info;

// A dense, row-major tensor.
typedef struct mlcc_tensor_info {
  const char* name;  // UTF-8
  mlcc_type type;
  int element_bytes;
  int rank;
  const mlcc_axis_info* axes;
  int optional;  // 1 for an input that has a default value
} mlcc_tensor_info;

// A size that is chosen at run time, from `low` to `high` inclusive.
typedef struct mlcc_dimension_info {
  const char* name;
  int64_t low, usual, high;
} mlcc_dimension_info;

typedef struct mlcc_model_info {
  const char* name;
  const char* target;  // such as "sm_90"
  int input_count, output_count, dimension_count, launch_count;
  const mlcc_tensor_info* inputs;
  const mlcc_tensor_info* outputs;
  const mlcc_dimension_info* dimensions;
  size_t weights_bytes;  // of the device's memory, for each model
  size_t arena_bytes;    // of the device's memory, for each context
} mlcc_model_info;

struct CUstream_st;
typedef struct CUstream_st* mlcc_stream;  // the same type as cudaStream_t and CUstream

#endif

// The types of state and sampling. They have a guard of their own, since an earlier release's header lacks them.
#ifndef MLCC_STATE_TYPES_H
#define MLCC_STATE_TYPES_H

typedef struct mlcc_state_info {
  int tensor_count, size_count;
  const mlcc_tensor_info* tensors;   // named after their inputs, in the types that they are stored in
  const mlcc_dimension_info* sizes;  // those that the context keeps, and no caller sets
  int64_t most_length;               // of a sequence that is sure to fit, or -1 if there is no limit
  int pads_in_front;                 // 1 if a batch's shorter rows end where its longest does
  int can_sample;                    // 1 for a language model
} mlcc_state_info;

// The filters apply in this order.
typedef struct mlcc_sampling {
  float temperature;  // 0 takes the likeliest token
  int top_k;          // 0 keeps all
  float top_p;        // 1 keeps all
} mlcc_sampling;

#endif

// The types of a model that several devices share. They have their own guard too.
#ifndef MLCC_RANK_TYPES_H
#define MLCC_RANK_TYPES_H

#define MLCC_GROUPS 2

typedef enum mlcc_verb { MLCC_SEND, MLCC_RECEIVE, MLCC_SUM } mlcc_verb;

// Sends and receives between two ranks match in their order. A sum is an all-reduce, in place.
typedef struct mlcc_message {
  mlcc_verb verb;
  int peer;        // a rank, or for a sum the number of a group
  mlcc_type type;  // A sum's is a float or an integer, of 32 or 64 bits.
  void* data;
  size_t count, bytes;
} mlcc_message;

// How the ranks reach each other's host memory. GPUs only meet this way, and then go on over NCCL.
// Each function gets `user`, and returns 0 unless it has failed.
typedef struct mlcc_transport {
  void* user;
  int rank, ranks;
  int device;  // the GPU for this rank, or -1 for the current one
  // All ranks call this for each group. It is then those that gave the same colour.
  int (*form_group)(void* user, int group, int colour);
  // Begins a batch of messages, and does not wait. The array lasts only for the call.
  int (*start)(void* user, const mlcc_message* messages, int count);
  // Sets `done` if the oldest batch is over, and then forgets that one. It does not wait either.
  int (*test)(void* user, int* done);
} mlcc_transport;

// A rank holds a state's tensor from `first` on along `axis`, whose whole extent is `extent`. If it holds all, -1.
typedef struct mlcc_share {
  int axis;
  int64_t first, extent;
} mlcc_share;

typedef struct mlcc_rank_info {
  int rank, ranks;
  const mlcc_state_info* state;  // with this rank's shapes
  const mlcc_share* shares;      // for each of its tensors
} mlcc_rank_info;

#endif
