// One rank of a sharded model that has one float32 input and output. The first prints the start of the output.
#include <stdio.h>

#include "model.h"
#include "mpi_transport.h"

#define SHOWN 8

// Aborting ends the other ranks too.
static void check(mlcc_status status) {
  if (status == MLCC_OK) return;
  fprintf(stderr, "%s\n", model_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  int threading;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  mpi_state mpi;
  const mlcc_transport transport = mpi_transport(&mpi);

  model_model* model;
  model_context* context;
  check(model_model_create_rank(&transport, NULL, &model));
  check(model_context_create(model, &context));

  size_t input_bytes, output_bytes;
  check(model_input_shape(context, 0, NULL, &input_bytes));
  check(model_output_shape(context, 0, NULL, &output_bytes));
  float *input = malloc(input_bytes), *output = malloc(output_bytes);
  for (size_t i = 0; i < input_bytes / sizeof(float); ++i) input[i] = i % 7 / 7.0f;
  check(model_run(context, (const void*[]){input}, (void*[]){output}));

  if (transport.rank == 0) {
    for (size_t i = 0; i < SHOWN && i < output_bytes / sizeof(float); ++i) printf("%s%g", i ? ", " : "[", output[i]);
    puts("]");
  }
  free(input);
  free(output);
  model_context_destroy(context);
  model_model_destroy(model);
  return MPI_Finalize();
}
