#include "timing.h"

#include <algorithm>
#include <chrono>

namespace mlcc {
namespace {

constexpr int WARM_UP_RUNS = 3;  // The first launches directly, and the second makes the graph.
constexpr size_t GRAPHS_AT_ONCE = 32;
constexpr double FEWEST_SAMPLES = 3, MOST_SAMPLES = 101;

// Times what is enqueued between `start` and `stop`.
class Interval {
 public:
  void start(cudaStream_t stream) { check(cudaEventRecord(start_.get(), stream), "recording an event"); }
  void stop(cudaStream_t stream) { check(cudaEventRecord(stop_.get(), stream), "recording an event"); }

  double microseconds() const {
    float milliseconds;
    check(cudaEventSynchronize(stop_.get()), "running the model");
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "timing the model");
    return milliseconds * 1000.0;
  }

 private:
  Event start_ = create_event(cudaEventDefault), stop_ = create_event(cudaEventDefault);
};

// All rounds are enqueued before any is read, so that the GPU does not wait for the host between them.
void time_on_device(Context& context, int rounds, int replays, double* times) {
  std::vector<Interval> intervals(rounds);
  for (int i = 0; i < WARM_UP_RUNS; ++i) context.enqueue(context.stream());
  for (Interval& interval : intervals) {
    interval.start(context.stream());
    for (int i = 0; i < replays; ++i) context.enqueue(context.stream());
    interval.stop(context.stream());
  }
  for (int round = 0; round < rounds; ++round) times[round] = intervals[round].microseconds() / replays;
  context.check_waits();
}

void time_with_copies(Context& context, Inputs inputs, Outputs outputs, int rounds, int replays, double* times) {
  using Clock = std::chrono::steady_clock;
  for (int i = 0; i < WARM_UP_RUNS; ++i) context.run(inputs, outputs);
  for (int round = 0; round < rounds; ++round) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < replays; ++i) context.run(inputs, outputs);
    times[round] = std::chrono::duration<double, std::micro>(Clock::now() - start).count() / replays;
  }
}

double median(std::vector<double>& values) {
  const auto middle = values.begin() + values.size() / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// Times the graphs of the first `first`, `first + 1`, ..., `last` launches, and credits each difference to the launch that
// makes it. Neighbours are timed side by side, which cancels drift in the clock rate.
void time_prefixes(Context& context, const std::vector<Launch>& launches, size_t first, size_t last, int samples,
                double* times) {
  const cudaStream_t stream = context.stream();
  std::vector<std::optional<Replay>> prefixes(last - first + 1);
  for (size_t count = std::max<size_t>(first, 1); count <= last; ++count) {
    prefixes[count - first].emplace(context.model(), launches, count, context.addresses(), context.capture_stream());
    prefixes[count - first]->launch(context.addresses(), stream);  // A graph's first launch also uploads it.
  }
  std::vector<Interval> intervals(prefixes.size());
  std::vector<std::vector<double>> added(last - first);
  for (int sample = 0; sample < samples; ++sample) {
    for (size_t i = 0; i < prefixes.size(); ++i) {
      context.enqueue(stream);  // A whole run leaves the caches as a real run finds them.
      intervals[i].start(stream);
      if (prefixes[i]) prefixes[i]->launch(context.addresses(), stream);
      intervals[i].stop(stream);
    }
    for (size_t i = 0; i < added.size(); ++i)
      added[i].push_back(intervals[i + 1].microseconds() - intervals[i].microseconds());
  }
  for (size_t i = 0; i < added.size(); ++i) times[launches[first + i].position] = std::max(median(added[i]), 0.0);
}

}  // namespace

void time_runs(Context& context, Inputs inputs, Outputs outputs, int rounds, int replays, double* times) {
  if (outputs) return time_with_copies(context, inputs, outputs, rounds, replays, times);
  context.stage(inputs);
  time_on_device(context, rounds, replays, times);
}

// Kernels overlap under dependent launch, so events between them would change what they measure.
void time_launches(Context& context, Inputs inputs, double seconds, double* times) {
  double run_microseconds;
  time_runs(context, inputs, nullptr, 1, 1, &run_microseconds);

  // A launch in a loop is timed on its first trip, and counted for all.
  std::vector<Launch> launches;
  std::vector<int64_t> counts(description.info.launch_count);
  context.take_steps([&](std::vector<Launch> stretch) {
    context.launch_directly(stretch, context.stream());
    for (const Launch& launch : stretch)
      if (!counts[launch.position]++) launches.push_back(launch);
  });

  const double sample_seconds = 1.5e-6 * std::max(run_microseconds, 1.0) * (launches.size() + 1);
  const int samples = std::clamp(seconds / sample_seconds, FEWEST_SAMPLES, MOST_SAMPLES);
  std::fill_n(times, description.info.launch_count, 0.0);
  for (size_t first = 0; first < launches.size(); first += GRAPHS_AT_ONCE)
    time_prefixes(context, launches, first, std::min(first + GRAPHS_AT_ONCE, launches.size()), samples, times);
  for (size_t position = 0; position < counts.size(); ++position) times[position] *= counts[position];
}

}  // namespace mlcc
