// A kernel whose items are all that there is to it: the tiles of a loop nest, or the rows of a reduction.
//
// The generated Body has items(p), cycles(p) for each, and run(p, item, scratch).
#pragma once
#include <mlcc/simd.h>
#include <runtime/team.h>

namespace mlcc {

template <class Body> struct Nest {
  template <class Parameters> static void run(const Parameters& p, Team& team) {
    team.divide(Body::items(p), Body::cycles(p), [&](int64_t first, int64_t last, char* scratch) {
      const Parameters own = p;  // No store can alias a copy, so it stays in registers.
      for (int64_t item = first; item < last; ++item) Body::run(own, item, scratch);
    });
  }
};

}  // namespace mlcc
