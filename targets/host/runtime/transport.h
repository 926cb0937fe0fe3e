// What a library asks of the transport that it is given.
#pragma once
#include "failure.h"

namespace mlcc {

inline void check_transport(const mlcc_transport* transport, int ranks) {
  if (!transport && ranks > 1)
    fail(MLCC_INVALID_ARGUMENT, "the model is for %d ranks: start as many with mpiexec, and have each call "
         "model_create_rank", ranks);
  if (!transport) return;
  if (transport->ranks != ranks || transport->rank < 0 || transport->rank >= ranks)
    fail(MLCC_INVALID_ARGUMENT, "the model is for %d rank%s, but this is rank %d of %d: use mpiexec -n %d, from the "
         "same MPI as the program's", ranks, ranks > 1 ? "s" : "", transport->rank, transport->ranks, ranks);
  if (!transport->form_group || !transport->start || !transport->test)
    fail(MLCC_INVALID_ARGUMENT, "a function of the transport is null");
}

}  // namespace mlcc
