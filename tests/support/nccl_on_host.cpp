// Stands in for NCCL, with the declarations of its own header, as rank 0 of 2. It notes each call in NCCL's own terms.
#include <nccl.h>

#include <cstring>
#include <string>

#include "nccl.h"
#include "stored_weights.h"

namespace {

std::string calls;
int colours[3];  // of each communicator; the first is the world's

void note(const std::string& call) { calls += call + "\n"; }
std::string name_of(ncclComm_t comm) { return " in " + std::to_string(*reinterpret_cast<int*>(comm)); }

std::string sized(size_t count, ncclDataType_t type) {
  const char* name = type == ncclUint8 ? "uint8" : type == ncclFloat32 ? "float32" : type == ncclFloat64 ? "float64"
                   : type == ncclInt32 ? "int32" : type == ncclInt64 ? "int64" : type == ncclUint32 ? "uint32"
                   : type == ncclUint64 ? "uint64" : "other";
  return std::to_string(count) + " " + name;
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return std::memset(id, 7, sizeof *id), ncclSuccess; }

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  note("rank " + std::to_string(rank) + " of " + std::to_string(ranks));
  *comm = reinterpret_cast<ncclComm_t>(&(colours[0] = -1));
  return id.internal[NCCL_UNIQUE_ID_BYTES - 1] == 7 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommSplit(ncclComm_t, int colour, int, ncclComm_t* part, ncclConfig_t* config) {
  static int count = 0;
  *part = reinterpret_cast<ncclComm_t>(&(colours[++count] = colour));
  return config ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclGroupStart() { return note("{"), ncclSuccess; }
ncclResult_t ncclGroupEnd() { return note("}"), ncclSuccess; }

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return note("send " + sized(count, type) + " to " + std::to_string(peer) + name_of(comm)), ncclSuccess;
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return note("receive " + sized(count, type) + " from " + std::to_string(peer) + name_of(comm)), ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  return note("sum " + sized(count, type) + name_of(comm)), from == to && op == ncclSum ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclRemoteError, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return note("abort" + name_of(comm)), ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return note("destroy" + name_of(comm)), ncclSuccess; }

// ---- The rest of a model, and another rank that says whatever this one does. ----

namespace mlcc {

const Description description = [] {
  Description model{};
  model.rank = {0, 2, nullptr, nullptr};
  model.colours[0] = 10, model.colours[1] = 11;
  return model;
}();

const char* own_digest() {
  static const char digest[DIGEST_BYTES] = {};
  return digest;
}

}  // namespace mlcc

extern "C" const char* exercise() {
  const mlcc_transport echo = {
      nullptr, 0, 2, -1, [](void*, int, int) { return 0; },
      [](void*, const mlcc_message* pair, int) { return std::memcpy(pair[0].data, pair[1].data, pair[0].bytes), 0; },
      [](void*, int* done) { return *done = 1, 0; }};
  mlcc::Peers peers(&echo);
  mlcc::Nccl nccl(peers);

  char data[64];
  std::vector<mlcc_message> messages = {{MLCC_SEND, 1, MLCC_UINT8, data, 6, 6}, {MLCC_RECEIVE, 1, MLCC_UINT8, data, 5, 5}};
  for (mlcc_type type : {MLCC_FLOAT32, MLCC_FLOAT64, MLCC_INT32, MLCC_INT64, MLCC_UINT32, MLCC_UINT64})
    messages.push_back({MLCC_SUM, type != MLCC_FLOAT32, type, data, 3, 0});
  nccl.start(messages, nullptr);
  if (mlcc::guarded([&] { nccl.check(); }) == MLCC_RANK_ERROR) nccl.abort();
  return calls.c_str();
}
