// What the generated model.cpp tells any runtime, and the words that it says it in.
//
// Each backend's description.h defines `Launcher`, and extends `ModelTables` into the one object `description`.
#pragma once
#include <cstddef>
#include <initializer_list>

#include "types.h"

namespace mlcc {

// ---- Arithmetic on dimensions. Dividing by 0 gives 0: it happens only in tensors with no elements. ----

inline int64_t floor_divide(int64_t top, int64_t bottom) { return bottom ? top / bottom - (top % bottom < 0) : 0; }
inline int64_t modulo(int64_t top, int64_t bottom) { return bottom ? top - floor_divide(top, bottom) * bottom : 0; }
inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }

// A list that someone else owns. In braces, it lasts as long as the call that it is passed to.
class Numbers {
 public:
  Numbers(const std::initializer_list<int64_t>& items) : Numbers(items.begin(), items.size()) {}
  Numbers(const int64_t* first, size_t count) : first_(first), count_(count) {}

  const int64_t* begin() const { return first_; }
  const int64_t* end() const { return first_ + count_; }
  size_t size() const { return count_; }

 private:
  const int64_t* first_;
  size_t count_;
};

// ---- Steps that the host takes between launches. ----

// A loop's sizes all change at once, since each may follow from the others.
inline void set_all(std::initializer_list<int64_t*> sizes, Numbers values) {
  for (size_t i = 0; i < sizes.size(); ++i) *sizes.begin()[i] = values.begin()[i];
}

template <class Number> Number lesser(Number a, Number b) { return b < a ? b : a; }
template <class Number> Number greater(Number a, Number b) { return a < b ? b : a; }

// A part of a complaint: some words, or else a number.
struct Part {
  const char* words;
  int64_t number = 0;
};
using Complaint = std::initializer_list<Part>;

// Ends the run, whose sizes or data the model cannot take.
[[noreturn]] void refuse(Complaint complaint);

// Hears of each assumption that some dimensions break.
class Objections {
 public:
  virtual void add(Complaint complaint) = 0;

 protected:
  ~Objections() = default;
};

// ---- Places in memory, which become addresses only when a kernel is launched. ----

enum class Home { Input, Output, Arena, Weights, Queues, HostWeights, HostArena };

struct Place {
  Home home;
  int64_t position;  // an input's or output's index, an offset in bytes, or one of a megakernel's queues
};

inline Place input(int index) { return {Home::Input, index}; }
inline Place output(int index) { return {Home::Output, index}; }
inline Place arena(int64_t offset) { return {Home::Arena, offset}; }
inline Place weights(int64_t offset) { return {Home::Weights, offset}; }
inline Place host_weights(int64_t offset) { return {Home::HostWeights, offset}; }
inline Place host_arena(int64_t offset) { return {Home::HostArena, offset}; }

// ---- Transfers. Each starts when the launches before it are over, and runs beside those up to its wait. ----

// An `mlcc_message` whose place is not yet an address.
struct Parcel {
  mlcc_verb verb;
  int peer, type, element_bytes;
  Place place;
  int64_t count;
};
using Parcels = std::initializer_list<Parcel>;

// A `ticket` is a transfer's number among the model's.
class Transfers {
 public:
  virtual void copy(int ticket, Place to, Place from, int64_t bytes) = 0;
  virtual void exchange(int ticket, Parcels parcels) = 0;
  virtual void wait(int ticket) = 0;

 protected:
  ~Transfers() = default;
};

// ---- State. A size is known by its index: first the dimensions, then the state's own, then the sampler's mode. ----

enum class Writing { Kept, Appended, Indexed, Replaced };

struct StateAxis {
  int64_t capacity;
  int size;  // -1 if it is fixed
};

struct StateTensor {
  int64_t offset;  // in the arena
  Writing writing;
  int row_axis;  // -1 if there is none
  const StateAxis* axes;
};

struct SamplerTables {
  int logits, mode;          // a port, and a size
  int64_t settings, tokens;  // offsets in the arena
};

struct StateTables {
  mlcc_state_info info;
  const StateTensor* tensors;
  int length;  // the one size that runs change, or -1
  // Writes the state's own sizes, as a run that has been launched leaves them.
  void (*following)(const int64_t* size, int64_t* kept);
  const SamplerTables* sampler;  // null unless it is a language model
};

// ---- The model. ----

class Launcher;

// Where an optional input's default value lies among the weights.
struct DefaultValue {
  int64_t offset, bytes;
};

struct ModelTables {
  mlcc_model_info info;
  const DefaultValue* defaults;  // for each input
  int size_count;                // the dimensions, the context's own, and then those that steps define
  // Defines the sizes that follow from the dimensions, and lists what the model assumes of those in vain.
  void (*prelude)(int64_t* size, Objections& broken);
  // Writes the extents of each input and then of each output, one after another, for a run that has been launched.
  void (*all_shapes)(const int64_t* size, int64_t* extents);
  // The same before a run, when an extent that depends on data is at its bound.
  void (*all_bounds)(const int64_t* size, int64_t* extents);
  void (*launch_all)(Launcher& to, int64_t* size);
  bool waits, loops;     // whether a run waits for the device or for other ranks, and whether it has a loop
  int64_t random_state;  // the offset of the key and the count of runs in the arena, or -1
  StateTables state;
  int transfer_count;
  mlcc_rank_info rank;
  int colours[MLCC_GROUPS];  // the first rank of each of this one's groups
};

}  // namespace mlcc
