// Runs the library named `model` once: run_library FOLDER [DIMENSION VALUE]...
// Tensor i is the file FOLDER/input<i>, or FOLDER/output<i> after its extents. Each is in memory of just its size.
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void check(mlcc_status status) {
  if (status == MLCC_OK) return;
  fprintf(stderr, "%s\n", model_last_error());
  exit(status);
}

static FILE* open_tensor(const char* folder, const char* role, int index, const char* mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s%d", folder, role, index);
  return fopen(path, mode);
}

int main(int count, char** arguments) {
  const mlcc_model_info* info = model_info();
  model_model* model;
  model_context* context;
  check(model_model_create(&model));
  check(model_model_set_threads(model, 3));
  check(model_context_create(model, &context));
  for (int i = 2; i < count; i += 2) check(model_set_dimension(context, arguments[i], atoll(arguments[i + 1])));

  void *inputs[1024] = {0}, *outputs[1024] = {0};
  int64_t shape[32];
  size_t bytes;
  for (int i = 0; i < info->input_count; ++i) {
    FILE* file = open_tensor(arguments[1], "input", i, "rb");
    check(model_input_shape(context, i, shape, &bytes));
    if (file && fread(inputs[i] = malloc(bytes), 1, bytes, file) != bytes) return 100;
    if (file) fclose(file);
  }
  for (int i = 0; i < info->output_count; ++i) {
    check(model_output_bound(context, i, shape, &bytes));
    outputs[i] = malloc(bytes);
  }

  check(model_run(context, (const void* const*)inputs, outputs));
  for (int i = 0; i < info->output_count; ++i) {
    FILE* file = open_tensor(arguments[1], "output", i, "wb");
    check(model_output_shape(context, i, shape, &bytes));
    fwrite(shape, sizeof *shape, info->outputs[i].rank, file);
    fwrite(outputs[i], 1, bytes, file);
    fclose(file);
  }
  model_context_destroy(context);
  model_model_destroy(model);
  return 0;
}
