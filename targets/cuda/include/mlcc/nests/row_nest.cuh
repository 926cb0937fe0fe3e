// Reductions along rows, and the work around them. A team of threads shares each task: one row, or a vector of rows
// if it is the rows that are adjacent in memory.
//
// The generated Body has:
//   THREADS                       in a block
//   MEMBERS                       of a team within one block: a power of two, or else whole warps
//   ACROSS                        teams that alternate thread by thread, so that a warp reads adjacent rows
//   SPLIT_K                       blocks that a team spans
//   PHASES                        rounds of reductions, each of which needs the results of the one before
//   tasks(p)                      how many there are, as an int or an int64_t
//   run(p, task, team, hooks)     in each phase: team.offer() every partial result, team.meet(), team.total()
#pragma once
#include <mlcc/combine.cuh>
#include <mlcc/kernel.cuh>

namespace mlcc {

// Combines the lanes pairwise, which keeps the chain of dependent instructions short.
template <class Combine, class T, int WIDTH> DEVICE Vector<T, 1> fold(const Vector<T, WIDTH>& values) {
  if constexpr (WIDTH == 1) {
    return values;
  } else {
    Vector<T, WIDTH / 2> halved;
    EACH_LANE(WIDTH / 2) halved[lane] = Combine::of(values[lane], values[lane + WIDTH / 2]);
    return fold<Combine>(halved);
  }
}

template <class Body> struct Team {
  static constexpr int ACROSS = Body::ACROSS, MEMBERS = Body::MEMBERS, SPLIT_K = Body::SPLIT_K;
  static constexpr int TEAMS = Body::THREADS / MEMBERS;                                  // In a block.
  static constexpr int IN_WARP = MEMBERS < 32 / ACROSS ? MEMBERS : 32 / ACROSS;          // Members in one warp.
  static constexpr int PARTS = MEMBERS / IN_WARP * SPLIT_K;                              // Warps in a team.
  static constexpr int CELL_BYTES = SPLIT_K > 1 ? 8 : 0;  // What a store to another block moves, whatever the type.
  static_assert(Body::THREADS % 32 == 0 && MEMBERS % IN_WARP == 0 && TEAMS % ACROSS == 0, "teams fill whole warps");

  unsigned char* shared;  // A barrier for each phase of a cluster, then an area for each reduction's parts.
  int number;             // Of the team, in its block.
  int member;
  bool has_task;          // A team without one repeats the last task, since barriers need it, but stores nothing.

  DEVICE uint64_t* barrier(int phase) const { return reinterpret_cast<uint64_t*>(shared) + phase; }

  // Where a warp leaves its part of the reduction whose area starts at `area`.
  template <class T, int WIDTH> DEVICE unsigned char* cell(int area, int part, int lane) const {
    return shared + area + ((part * TEAMS + number) * WIDTH + lane) * (CELL_BYTES ? CELL_BYTES : int(sizeof(T)));
  }

  // Afterwards all the team's members in a warp hold the same bits, since every combination is commutative.
  template <class Combine, class T, int WIDTH> static DEVICE void combine_in_warp(Vector<T, WIDTH>& values) {
    UNROLL_ALL for (int distance = ACROSS; distance < ACROSS * IN_WARP; distance *= 2)
      EACH_LANE(WIDTH) values[lane] = Combine::of(values[lane], shuffle_xor(values[lane], distance));
  }

  template <class Combine, class T, int WIDTH>
  DEVICE Vector<T, WIDTH> offer(int phase, int area, Vector<T, WIDTH> values) const {
    combine_in_warp<Combine>(values);
    const int part = quotient(member, IN_WARP), place = remainder_of(member, IN_WARP);
    if constexpr (SPLIT_K > 1) {
      for (int rank = place; rank < SPLIT_K; rank += IN_WARP) EACH_LANE(WIDTH) {
        float2 bits = {};
        __builtin_memcpy(&bits, &values[lane], sizeof(T));
        ptx::store_async_peer(reinterpret_cast<float2*>(cell<T, WIDTH>(area, part, lane)), bits, barrier(phase), rank);
      }
    } else if (PARTS > 1 && place == 0) {
      EACH_LANE(WIDTH) *reinterpret_cast<T*>(cell<T, WIDTH>(area, part, lane)) = values[lane];
    }
    return values;
  }

  // Waits for the phase's parts, of which there are `bytes`. No area is used twice, so one barrier is enough.
  DEVICE void meet(int phase, int bytes) const {
    if constexpr (SPLIT_K > 1) {
      if (threadIdx.x == 0) ptx::mbar_arrive_expect(barrier(phase), bytes);
      ptx::mbar_wait(barrier(phase), 0);
    } else if constexpr (PARTS > 1) {
      sync_threads<Body::THREADS>();
    }
  }

  // `offered` is what offer() returned.
  template <class Combine, class T, int WIDTH>
  DEVICE Vector<T, WIDTH> total(int area, Vector<T, WIDTH> offered, T identity) const {
    if constexpr (PARTS == 1) return offered;
    constexpr int SHARERS = PARTS <= 8 ? 1 : IN_WARP;  // Reading a few parts is quicker than another round of shuffles.
    Vector<T, WIDTH> values;
    UNROLL_ALL for (int first = 0; first < PARTS; first += SHARERS) EACH_LANE(WIDTH) {
      const int part = first + remainder_of(member, SHARERS);
      const T value = part < PARTS ? *reinterpret_cast<const T*>(cell<T, WIDTH>(area, part, lane)) : identity;
      values[lane] = first == 0 ? value : Combine::of(values[lane], value);
    }
    if constexpr (SHARERS > 1) combine_in_warp<Combine>(values);
    return values;
  }
};

template <class Body> struct RowNest {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& p, int tile, unsigned char* shared, Hooks& hooks) {
    using Team = mlcc::Team<Body>;
    using Task = decltype(Body::tasks(p));
    const int thread = threadIdx.x;
    const Task last = Body::tasks(p) - 1;
    constexpr int SPAN = Team::ACROSS * Team::MEMBERS;  // The threads of teams that alternate.
    const int outer = SPAN < Body::THREADS ? quotient(thread, SPAN) : 0;
    const int number = outer * Team::ACROSS + remainder_of(thread, Team::ACROSS);
    const int member = quotient(thread - outer * SPAN, Team::ACROSS);
    const Task task = Task(quotient(tile, Team::SPLIT_K)) * Team::TEAMS + number;
    const Team team{shared, number, remainder_of(tile, Team::SPLIT_K) * Team::MEMBERS + member, task <= last};
    if constexpr (Team::SPLIT_K > 1) {
      if (thread < Body::PHASES) ptx::mbar_init(team.barrier(thread), 1);
      ptx::mbar_init_fence();
      ptx::cluster_sync();
    }
    if (last >= 0) Body::run(p, min(task, last), team, hooks);
    else hooks.wait_inputs();
    hooks.signal_done();
  }
};

}  // namespace mlcc
