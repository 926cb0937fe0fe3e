// Runs two compiled models in one program. Each has its own symbol prefix, and neither needs the CUDA toolkit.
#include <stdio.h>

#include "animals.h"
#include "digits.h"

enum { PIXELS = 3 * 32 * 32, CLASSES = 10 };

// Defines NAME_classify, which loads the model, runs it once on host memory, and frees it again.
#define DEFINE_CLASSIFY(NAME)                                                    \
  static mlcc_status NAME##_classify(const float* image, float* probabilities) { \
    const void* inputs[] = {image};                                              \
    void* outputs[] = {probabilities};                                           \
    NAME##_model* model = NULL;                                                  \
    NAME##_context* context = NULL;                                              \
    mlcc_status status = NAME##_model_create(&model);                            \
    if (!status) status = NAME##_context_create(model, &context);                \
    if (!status) status = NAME##_run(context, inputs, outputs);                  \
    if (status) fprintf(stderr, #NAME ": %s\n", NAME##_last_error());            \
    if (context) NAME##_context_destroy(context);                                \
    if (model) NAME##_model_destroy(model);                                      \
    return status;                                                               \
  }

DEFINE_CLASSIFY(digits)
DEFINE_CLASSIFY(animals)

static void print_best(const char* name, const float* probabilities) {
  int best = 0;
  for (int i = 1; i < CLASSES; i++) {
    if (probabilities[i] > probabilities[best]) best = i;
  }
  printf("%s: class %d, probability %.3f\n", name, best, probabilities[best]);
}

int main(void) {
  static float image[PIXELS];
  for (int i = 0; i < PIXELS; i++) image[i] = (float)(i % 17) / 8 - 1;

  float digit[CLASSES], animal[CLASSES];
  if (digits_classify(image, digit) || animals_classify(image, animal)) return 1;
  print_best("digits", digit);
  print_best("animals", animal);
  return 0;
}
