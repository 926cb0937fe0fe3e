// The all-gather before each product of a recurrence: each unit gives a value for each row, and every block gets all.
//
// Rounds alternate between two buffers, so one wait a round is enough. A warp gives to round n + 1 only after it has
// read round n, and nobody gives to round n + 2 before all of round n + 1 has come. So a buffer is not overwritten
// while it is read. In a cluster the values travel by st.async and are counted on the receiver's mbarrier. Every block
// waits for every round, so none exits while values are on their way to it.
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc::recurrence {

template <class Config> class Exchange {
 public:
  using Value = typename Config::Value;
  static constexpr int THREADS = Config::THREADS, SPLIT_N = Config::SPLIT_N, TEAM = Config::TEAM, ROWS = Config::ROWS;
  static constexpr int UNITS = SPLIT_N * THREADS / TEAM;  // With those that only fill up a block.
  using Vectors = Value[ROWS][UNITS];

  struct Shared {
    alignas(16) Vectors vectors[2];
    uint64_t received[2];
  };

  // All the cluster's threads construct it and then call `connect`. In between they may do other work.
  DEVICE explicit Exchange(Shared& shared) : shared_(shared) {
    if constexpr (SPLIT_N > 1) {
      if (threadIdx.x == 0) {
        EACH_LANE(2) ptx::mbar_init(&shared.received[lane], 1);
        ptx::mbar_init_fence();
        EACH_LANE(2) ptx::mbar_arrive_expect(&shared.received[lane], sizeof(Vectors));
      }
      ptx::cluster_arrive_relaxed();
    }
  }

  DEVICE void connect() const {
    if constexpr (SPLIT_N > 1) ptx::cluster_wait();
  }

  // The members of a unit's team take the rows in turn. Those with the same row give the same value.
  DEVICE const Vectors& all_gather(int unit, Value value) {
    Vectors& vectors = shared_.vectors[round_ % 2];
    if constexpr (SPLIT_N > 1) {
      uint64_t* received = &shared_.received[round_ % 2];
      send(vectors[threadIdx.x % ROWS], unit, value, received);
      ptx::mbar_wait(received, round_ / 2 % 2);
      if (threadIdx.x == 0) ptx::mbar_arrive_expect(received, sizeof(Vectors));  // For the round after next.
    } else {
      if (threadIdx.x % TEAM < ROWS) vectors[threadIdx.x % ROWS][unit] = value;
      sync_threads<THREADS>();
    }
    ++round_;
    return vectors;
  }

 private:
  // Adjacent teams of a warp put their values into one packet. The lanes that then hold it share out the receivers.
  static DEVICE void send(Value* vector, int unit, Value value, uint64_t* received) {
    constexpr int PACKED = 16 / sizeof(Value) < 32 / TEAM ? 16 / sizeof(Value) : 32 / TEAM;
    constexpr int LANES = PACKED * TEAM, HOLDERS = LANES / ROWS;
    static_assert(PACKED >= 2, "a packet has 8 or 16 bytes, and its shuffles keep the warp's lanes in one round");

    const int first_holder = threadIdx.x % 32 / LANES * LANES + threadIdx.x % ROWS;
    Vector<Value, PACKED> packet;
    EACH_LANE(PACKED) packet[lane] = shuffle(value, first_holder + lane * TEAM);

    Value* place = vector + unit / PACKED * PACKED;
    UNROLL_ALL for (int first_rank = 0; first_rank < SPLIT_N; first_rank += HOLDERS) {
      const int rank = first_rank + threadIdx.x % LANES / ROWS;
      if (rank >= SPLIT_N) continue;
      if constexpr (sizeof packet == 16)
        ptx::store_async_peer(reinterpret_cast<float4*>(place), bit_cast<float4>(packet), received, rank);
      else
        ptx::store_async_peer(reinterpret_cast<float2*>(place), bit_cast<float2>(packet), received, rank);
    }
  }

  Shared& shared_;
  unsigned round_ = 0;
};

}  // namespace mlcc::recurrence
