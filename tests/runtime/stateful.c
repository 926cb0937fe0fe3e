// A language model with state, from C. It prints the tokens after a prompt, and then the same from a copied prefix.
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "model.h"

static const int64_t prompt[] = {3, 1, 4, 1, 5};

static int64_t next(model_context* context, const int64_t* tokens, int count) {
  int64_t seen, token, positions[8], mask[16];
  assert(model_state_length(context, &seen, NULL) == MLCC_OK);
  for (int i = 0; i < count; ++i) positions[i] = seen + i;
  for (int i = 0; i < seen + count; ++i) mask[i] = 1;
  const void* inputs[] = {tokens, positions, mask};
  assert(model_set_dimension(context, "sequence_length", count) == MLCC_OK);
  assert(model_next_tokens(context, inputs, NULL, &token) == MLCC_OK);
  return token;
}

static void continue_prompt(model_context* context, int seen) {
  int64_t token = next(context, prompt + seen, 5 - seen);
  for (int i = 0; i < 4; ++i, token = next(context, &token, 1)) printf("%d ", (int)token);
}

int main(void) {
  model_model* model;
  model_context *context, *copy;
  assert(model_state_info()->can_sample && !strcmp(model_state_info()->tensors[0].name, "past_key_values.0.key"));
  assert(!model_model_create(&model) && !model_context_create(model, &context) && !model_context_create(model, &copy));
  continue_prompt(context, 0);
  assert(model_state_copy(copy, context) == MLCC_OK && model_state_truncate(copy, 2) == MLCC_OK);
  assert(model_reset(context) == MLCC_OK && model_state_truncate(context, 1) == MLCC_INVALID_ARGUMENT);
  continue_prompt(copy, 2);

  assert(model_state_copy(copy, NULL) == MLCC_INVALID_ARGUMENT && model_reset(NULL) == MLCC_INVALID_ARGUMENT);
  assert(model_row_reset(copy, 7) == MLCC_INVALID_ARGUMENT && model_state_read(copy, 99, NULL) == MLCC_INVALID_ARGUMENT);
  model_context_destroy(context);
  model_context_destroy(copy);
  model_model_destroy(model);
}
