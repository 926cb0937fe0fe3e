// Runs a model that was compiled with `--name model` on made-up inputs, and prints the start of each output.
// It learns all that it needs from the library, so it works for any model.
//
//   ./run_model [DIMENSION VALUE]...
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void check(mlcc_status status) {
  if (status == MLCC_OK) return;
  fprintf(stderr, "error: %s\n", model_last_error());
  exit(status == MLCC_INVALID_ARGUMENT ? 2 : 3);
}

static void* zeroed(size_t bytes) {
  void* memory = calloc(bytes + 1, 1);
  if (memory) return memory;
  fprintf(stderr, "error: out of memory\n");
  exit(3);
}

// Floats count up in eighths; anything else is zero. Null leaves an optional input at its default.
static void* make_input(model_context* context, int index) {
  const mlcc_tensor_info* tensor = &model_info()->inputs[index];
  if (tensor->optional) return NULL;
  size_t bytes;
  check(model_input_shape(context, index, NULL, &bytes));
  void* values = zeroed(bytes);
  if (tensor->type == MLCC_FLOAT32)
    for (size_t i = 0; i < bytes / sizeof(float); ++i) ((float*)values)[i] = (float)(i % 8) / 8;
  return values;
}

static void* make_output(model_context* context, int index) {
  size_t bytes;
  check(model_output_shape(context, index, NULL, &bytes));
  return zeroed(bytes);
}

static void print_output(model_context* context, int index, const void* values) {
  const mlcc_tensor_info* tensor = &model_info()->outputs[index];
  int64_t* shape = zeroed(tensor->rank * sizeof *shape);
  size_t bytes;
  check(model_output_shape(context, index, shape, &bytes));
  printf("%s [", tensor->name);
  for (int axis = 0; axis < tensor->rank; ++axis) printf(axis ? ", %lld" : "%lld", (long long)shape[axis]);
  printf("]:");
  if (tensor->type == MLCC_FLOAT32)
    for (size_t i = 0; i < bytes / sizeof(float) && i < 8; ++i) printf(" %g", ((const float*)values)[i]);
  printf("\n");
  free(shape);
}

int main(int count, char** arguments) {
  const mlcc_model_info* info = model_info();
  printf("%s, compiled for %s\n", info->name, info->target);

  model_model* model;
  model_context* context;
  check(model_model_create(&model));
  check(model_context_create(model, &context));
  for (int i = 1; i + 1 < count; i += 2) check(model_set_dimension(context, arguments[i], atoll(arguments[i + 1])));

  void** inputs = zeroed(info->input_count * sizeof *inputs);
  void** outputs = zeroed(info->output_count * sizeof *outputs);
  for (int i = 0; i < info->input_count; ++i) inputs[i] = make_input(context, i);
  for (int i = 0; i < info->output_count; ++i) outputs[i] = make_output(context, i);

  // With tensors that are on the GPU already, model_enqueue takes the same arrays and a stream.
  check(model_run(context, (const void* const*)inputs, outputs));
  for (int i = 0; i < info->output_count; ++i) print_output(context, i, outputs[i]);

  for (int i = 0; i < info->input_count; ++i) free(inputs[i]);
  for (int i = 0; i < info->output_count; ++i) free(outputs[i]);
  free(inputs);
  free(outputs);
  model_context_destroy(context);
  model_model_destroy(model);
  return 0;
}
