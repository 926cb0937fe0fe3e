// Two models in one program, as C or as C++. Each mistake in a call must come back as a status.
#include <assert.h>
#include <string.h>
#include "model.h"
#include "other-model.h"

int main(void) {
  model_model* model;
  model_context* context;
  other_model_model* other;
  assert(model_abi_version() == MLCC_ABI_VERSION && !strcmp(other_model_info()->name, "other-model"));
  assert(model_model_create(NULL) == MLCC_INVALID_ARGUMENT && strstr(model_last_error(), "null"));
  assert(!*other_model_last_error() && other_model_model_create(&other) == MLCC_OK);
  assert(model_context_create(NULL, &context) == MLCC_INVALID_ARGUMENT && !context);
  assert(model_model_create(&model) == MLCC_OK && model_context_create(model, &context) == MLCC_OK);
  model_model_destroy(model);  // The context keeps it alive.
  assert(model_set_dimension(context, "columns", 1) == MLCC_INVALID_ARGUMENT);
  assert(model_set_dimension(context, NULL, 1) == MLCC_INVALID_ARGUMENT);
  assert(model_set_dimension(context, "rows", -1) == MLCC_INVALID_ARGUMENT);
  assert(model_output_shape(context, 2, NULL, NULL) == MLCC_INVALID_ARGUMENT);
  assert(model_run(NULL, NULL, NULL) == MLCC_INVALID_ARGUMENT);
  assert(model_run(context, NULL, NULL) == MLCC_INVALID_ARGUMENT && strstr(model_last_error(), "input 'x'"));
  assert(model_enqueue(context, NULL, NULL, NULL) == MLCC_INVALID_ARGUMENT);
  assert(model_benchmark(context, NULL, NULL, 0, 0, NULL) == MLCC_INVALID_ARGUMENT);
  int total = -1;
  void* outputs[] = {NULL, &total};
  assert(model_set_dimension(context, "rows", 0) == MLCC_OK && model_run(context, NULL, outputs) == MLCC_OK && !total);
  model_context_destroy(context);
  model_context_destroy(NULL);
  other_model_model_destroy(other);
}
