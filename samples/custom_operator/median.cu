// A thread finds each of its medians by counting: it is the value that half the window is below.
__device__ void run(const float* x, float* y, int length, int window, int block) {
  const int64_t row = int64_t(block) * length;
  for (int column = threadIdx.x; column < length; column += blockDim.x) {
    auto at = [&](int tap) { return x[row + min(max(column + tap - window / 2, 0), length - 1)]; };
    float median = at(0);
    for (int tap = 1; tap < window; ++tap) {
      int below = 0;
      for (int other = 0; other < window; ++other) below += at(other) < at(tap) || (at(other) == at(tap) && other < tap);
      if (below == window / 2) median = at(tap);
    }
    y[row + column] = median;
  }
}
