// Fills a model's table of transport functions with MPI's. Include the model's own header first.
#pragma once
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

typedef struct batch {
  struct batch* next;
  int count;
  MPI_Request requests[];
} batch;

typedef struct mpi_state {
  MPI_Comm world, groups[MLCC_GROUPS];
  batch *oldest, *newest;
} mpi_state;

static MPI_Datatype summed_type(mlcc_type type) {
  switch (type) {
    case MLCC_INT32: return MPI_INT32_T;
    case MLCC_UINT32: return MPI_UINT32_T;
    case MLCC_INT64: return MPI_INT64_T;
    case MLCC_UINT64: return MPI_UINT64_T;
    case MLCC_FLOAT64: return MPI_DOUBLE;
    default: return MPI_FLOAT;
  }
}

static int mpi_form_group(void* user, int group, int colour) {
  mpi_state* mpi = user;
  return MPI_Comm_split(mpi->world, colour, 0, &mpi->groups[group]);
}

static int mpi_post(mpi_state* mpi, const mlcc_message* m, MPI_Request* request) {
  if (m->count > INT_MAX) return MPI_ERR_COUNT;
  if (m->verb == MLCC_SEND) return MPI_Isend(m->data, m->count, MPI_BYTE, m->peer, 0, mpi->world, request);
  if (m->verb == MLCC_RECEIVE) return MPI_Irecv(m->data, m->count, MPI_BYTE, m->peer, 0, mpi->world, request);
  return MPI_Iallreduce(MPI_IN_PLACE, m->data, m->count, summed_type(m->type), MPI_SUM, mpi->groups[m->peer], request);
}

static int mpi_start(void* user, const mlcc_message* messages, int count) {
  mpi_state* mpi = user;
  batch* added = calloc(1, sizeof(batch) + count * sizeof(MPI_Request));
  if (!added) return MPI_ERR_NO_MEM;
  *(mpi->oldest ? &mpi->newest->next : &mpi->oldest) = added;
  mpi->newest = added;

  int status = MPI_SUCCESS;
  for (; added->count < count && !status; ++added->count)
    status = mpi_post(mpi, &messages[added->count], &added->requests[added->count]);
  return status;
}

static int mpi_test(void* user, int* done) {
  mpi_state* mpi = user;
  batch* oldest = mpi->oldest;
  int status = MPI_SUCCESS;
  *done = 1;
  for (int i = 0; i < oldest->count && *done && !status; ++i)
    status = MPI_Test(&oldest->requests[i], done, MPI_STATUS_IGNORE);
  if (*done && !status) {
    mpi->oldest = oldest->next;
    free(oldest);
  }
  return status;
}

// `mpi` must outlive the model. The ranks on a host take its GPUs in order, which a CPU's build ignores.
static mlcc_transport mpi_transport(mpi_state* mpi) {
  mlcc_transport transport = {.user = mpi, .form_group = mpi_form_group, .start = mpi_start, .test = mpi_test};
  MPI_Comm host;
  *mpi = (mpi_state){0};
  MPI_Comm_dup(MPI_COMM_WORLD, &mpi->world);
  MPI_Comm_rank(mpi->world, &transport.rank);
  MPI_Comm_size(mpi->world, &transport.ranks);
  MPI_Comm_split_type(mpi->world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &transport.device);
  MPI_Comm_free(&host);
  return transport;
}
