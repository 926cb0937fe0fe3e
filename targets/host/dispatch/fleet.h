// What the generated model.cpp of a library of several targets or ranks tells fleet.cpp.
#pragma once
#include "interface.h"

namespace mlcc {

struct Fleet {
  const char* targets;  // their names, for people
  int count;
  const Functions* const* members;  // the best first, or else by rank

  const Functions* const* begin() const { return members; }
  const Functions* const* end() const { return members + count; }
};

extern const Fleet fleet;

}  // namespace mlcc
