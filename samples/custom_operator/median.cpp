// One call filters one row. mlcc divides the calls among its threads.
#include <algorithm>
#include <vector>

void run(const float* x, float* y, int length, int window, int block) {
  const int64_t row = int64_t(block) * length;
  std::vector<float> taps(window);
  for (int column = 0; column < length; ++column) {
    for (int tap = 0; tap < window; ++tap) taps[tap] = x[row + std::clamp(column + tap - window / 2, 0, length - 1)];
    std::nth_element(taps.begin(), taps.begin() + window / 2, taps.end());
    y[row + column] = taps[window / 2];
  }
}
