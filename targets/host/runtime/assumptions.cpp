#include "assumptions.h"

#include <algorithm>
#include <optional>
#include <string>

namespace mlcc {
namespace {

constexpr int64_t FARTHEST = 1 << 12;  // How far the search goes each way, besides the other dimensions' values.

std::string text_of(Complaint complaint) {
  std::string text;
  for (const Part& part : complaint) text += part.words ? part.words : std::to_string(part.number);
  return text;
}

std::vector<std::string> broken_at(std::vector<int64_t>& sizes) {
  struct List final : Objections {
    void add(Complaint complaint) override { texts.push_back(text_of(complaint)); }
    std::vector<std::string> texts;
  } broken;
  description.prelude(sizes.data(), broken);
  return broken.texts;
}

// The values of one dimension, the others being as they are, that break the fewest assumptions: the nearest on each
// side, and the nearer of those first. There are none if no value is better than the present one.
std::vector<int64_t> best_values(std::vector<int64_t> sizes, int index) {
  const mlcc_dimension_info& dimension = description.info.dimensions[index];
  const int64_t present = sizes[index];
  std::vector<int64_t> candidates(sizes.begin(), sizes.begin() + description.info.dimension_count);
  for (int64_t value = present - FARTHEST; value <= present + FARTHEST; ++value) candidates.push_back(value);
  std::stable_sort(candidates.begin(), candidates.end(),
                   [&](int64_t a, int64_t b) { return std::abs(a - present) < std::abs(b - present); });

  size_t fewest = broken_at(sizes).size();
  std::vector<int64_t> best;
  for (int64_t value : candidates) {
    if (value < dimension.low || value > dimension.high) continue;
    sizes[index] = value;
    const size_t count = broken_at(sizes).size();
    const bool is_other_side = best.size() == 1 && (value < present) != (best[0] < present);
    if (count < fewest) best = {value};
    else if (count == fewest && is_other_side) best.push_back(value);
    fewest = std::min(fewest, count);
  }
  return best;
}

// Mends one dimension after another, starting with the last: what is wrong is more often a length than the batch.
std::optional<std::string> nearest_sizes(std::vector<int64_t> sizes) {
  std::string advice;
  for (int index = description.info.dimension_count; index-- > 0 && !broken_at(sizes).empty();) {
    std::vector<int64_t> values = best_values(sizes, index);
    if (values.empty()) continue;
    sizes[index] = values[0];

    std::sort(values.begin(), values.end());
    std::string choice = description.info.dimensions[index].name + (" = " + std::to_string(values[0]));
    if (values.size() > 1) choice += " or " + std::to_string(values[1]);
    advice = advice.empty() ? choice : choice + ", " + advice;
  }
  return broken_at(sizes).empty() ? std::optional(advice) : std::nullopt;
}

}  // namespace

void refuse(Complaint complaint) { fail(MLCC_INVALID_ARGUMENT, "%s", text_of(complaint).c_str()); }

void check_assumptions(std::vector<int64_t>& sizes) {
  const std::vector<std::string> broken = broken_at(sizes);
  if (broken.empty()) return;

  std::string present;
  for (int i = 0; i < description.info.dimension_count; ++i)
    present += (i ? ", " : "") + (description.info.dimensions[i].name + (" = " + std::to_string(sizes[i])));
  const std::optional<std::string> advice = nearest_sizes(sizes);
  fail(MLCC_INVALID_ARGUMENT, "%s, with %s. %s%s", broken[0].c_str(), present.c_str(),
       advice ? "The nearest sizes that work: " : "No nearby sizes work", advice.value_or("").c_str());
}

}  // namespace mlcc
