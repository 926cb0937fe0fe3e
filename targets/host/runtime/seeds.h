// The state that a model's random numbers come from. It lies in the arena.
#pragma once
#include <cstdint>
#include <random>

namespace mlcc {

struct RandomState {
  // Near seeds get keys that are far apart, so their sequences do not overlap.
  explicit RandomState(uint64_t seed) : key(seed * 0xd1342543de82ef95) {}
  uint64_t key, runs = 0;
};

inline uint64_t fresh_seed() { return uint64_t(std::random_device()()) << 32 | std::random_device()(); }

}  // namespace mlcc
