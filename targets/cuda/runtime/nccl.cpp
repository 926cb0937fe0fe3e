#include "nccl.h"

#include "vendor_library.h"

namespace mlcc {
namespace {

// ---- The little of NCCL's header that is used. Its handles are pointers, and its enumerations ints. ----

constexpr VendorLibrary NCCL = {"libnccl.so.2", "NCCL 2.18 or later", MLCC_RANK_ERROR};
enum { NCCL_SUM = 0 };
enum { NCCL_UINT8 = 1, NCCL_INT32 = 2, NCCL_UINT32 = 3, NCCL_INT64 = 4, NCCL_UINT64 = 5 };
enum { NCCL_FLOAT32 = 7, NCCL_FLOAT64 = 8 };

struct UniqueId {
  char internal[128];
};

template <class... Parameters> using NcclFunction = VendorFunction<NCCL, int (*)(Parameters...)>;

constexpr int WORLD = MLCC_GROUPS;

int summed_type(mlcc_type type) {
  switch (type) {
    case MLCC_INT32: return NCCL_INT32;
    case MLCC_UINT32: return NCCL_UINT32;
    case MLCC_INT64: return NCCL_INT64;
    case MLCC_UINT64: return NCCL_UINT64;
    case MLCC_FLOAT64: return NCCL_FLOAT64;
    default: return NCCL_FLOAT32;
  }
}

}  // namespace

struct Nccl::Functions {
  NcclFunction<UniqueId*> get_unique_id{"ncclGetUniqueId"};
  NcclFunction<void**, int, UniqueId, int> init_rank{"ncclCommInitRank"};
  NcclFunction<void*, int, int, void**, void*> split{"ncclCommSplit"};
  NcclFunction<> group_start{"ncclGroupStart"}, group_end{"ncclGroupEnd"};
  NcclFunction<const void*, size_t, int, int, void*, mlcc_stream> send{"ncclSend"};
  NcclFunction<void*, size_t, int, int, void*, mlcc_stream> receive{"ncclRecv"};
  NcclFunction<const void*, void*, size_t, int, int, void*, mlcc_stream> all_reduce{"ncclAllReduce"};
  NcclFunction<void*, int*> get_error{"ncclCommGetAsyncError"};
  NcclFunction<void*> abort{"ncclCommAbort"}, destroy{"ncclCommDestroy"};
};

Nccl::Nccl(Peers& peers) : functions_(new Functions) {
  const mlcc_rank_info& own = description.rank;
  std::vector<UniqueId> ids(own.ranks);
  if (own.rank == 0) functions_->get_unique_id(&ids[0]);
  peers.gather(ids.data(), sizeof(UniqueId));

  functions_->init_rank(&communicators_[WORLD], own.ranks, ids[0], own.rank);
  for (int group = 0; group < MLCC_GROUPS; ++group)
    functions_->split(communicators_[WORLD], description.colours[group], own.rank, &communicators_[group], nullptr);
}

Nccl::~Nccl() { release(functions_->destroy.function); }
void Nccl::abort() { release(functions_->abort.function); }

void Nccl::release(int (*how)(void*)) {
  for (void*& communicator : communicators_) {
    if (communicator) how(communicator);
    communicator = nullptr;
  }
}

// In a group, the sends and receives progress together, and the sums of a bucket share one kernel.
void Nccl::start(const std::vector<mlcc_message>& messages, mlcc_stream stream) {
  if (!communicators_[WORLD]) fail(MLCC_RANK_ERROR, "an earlier exchange has failed: start all the ranks again");
  functions_->group_start();
  for (const auto& [verb, peer, type, data, count, bytes] : messages) {
    if (verb == MLCC_SEND) functions_->send(data, bytes, NCCL_UINT8, peer, communicators_[WORLD], stream);
    if (verb == MLCC_RECEIVE) functions_->receive(data, bytes, NCCL_UINT8, peer, communicators_[WORLD], stream);
    if (verb == MLCC_SUM)
      functions_->all_reduce(data, data, count, summed_type(type), NCCL_SUM, communicators_[peer], stream);
  }
  functions_->group_end();
}

void Nccl::check() {
  for (void* communicator : communicators_) {
    int status = 0;
    functions_->get_error(communicator, &status);
    if (status) fail(MLCC_RANK_ERROR, "NCCL has failed with status %d: another rank may have died", status);
  }
}

}  // namespace mlcc
