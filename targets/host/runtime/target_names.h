// How a caller names the target that it wants.
#pragma once
#include <cstring>

#include "failure.h"

namespace mlcc {

inline bool is_gpu(const char* target) { return !std::strncmp(target, "sm_", 3); }

// `wanted` is a target's own name, "gpu" or "cpu". Null and the empty text take any.
inline bool is_target(const char* target, const char* wanted) {
  return !wanted || !*wanted || !std::strcmp(wanted, target) || !std::strcmp(wanted, is_gpu(target) ? "gpu" : "cpu");
}

[[noreturn]] inline void refuse_target(const char* wanted, const char* targets) {
  fail(MLCC_INVALID_ARGUMENT, "the library has no target '%s': it was compiled for %s", wanted, targets);
}

}  // namespace mlcc
