// What the generated model.cpp tells the runtime, and the words that it says it in.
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

enum class Home { Input, Output, Arena, Weights, Queues };
enum class QueueMemory { Tasks, Counters, Maps, Failure };  // Only a megakernel has them.

struct Place {
  Home home;
  int64_t position;  // an input's or output's index, an offset in bytes, or a QueueMemory
};

inline Place input(int index) { return {Home::Input, index}; }
inline Place output(int index) { return {Home::Output, index}; }
inline Place arena(int64_t offset) { return {Home::Arena, offset}; }
inline Place weights(int64_t offset) { return {Home::Weights, offset}; }
inline Place queues(QueueMemory which) { return {Home::Queues, int(which)}; }

// ---- Tensor maps. Axes go innermost first, and lengths are in elements. ----

enum class MapFormat { Float16, BFloat16, TFloat32, Float32 };

struct MapLayout {
  static constexpr int MOST_AXES = 5;

  Place place;
  int64_t start;
  MapFormat format;
  int rank;
  bool is_im2col;
  uint64_t shape[MOST_AXES], strides[MOST_AXES];  // strides[0] is that of axis 1
  uint32_t box[MOST_AXES], steps[MOST_AXES];      // im2col's box is {channels, pixels}
  int lower[MOST_AXES], upper[MOST_AXES];
};

// An im2col map is one that has corners. All use the 128-byte swizzle.
MapLayout tensor_map(Place place, int64_t start, MapFormat format, Numbers shape, Numbers strides, Numbers box,
                     Numbers lower, Numbers upper, Numbers steps);

// ---- Launches. ----

enum class Order { AfterPrevious, OverlapsPrevious };

// The grid of a persistent kernel, of which `resident` blocks fit the GPU at once and `width` share a tile.
inline int64_t persistent_blocks(int64_t tiles, int64_t resident, int64_t width) {
  return minimum(tiles, resident < width ? 1 : resident / width) * width;
}

// Receives a run's launches in order. `kernel` indexes Description::kernels; the lists fill its parameter struct.
class Launcher {
 public:
  virtual void launch(int kernel, int64_t blocks, Order order, std::initializer_list<Place> buffers, Numbers sizes,
                      std::initializer_list<MapLayout> maps = {}) = 0;
  // The next launch has this position among all the model's, and each after it the next.
  virtual void go_to(int position) = 0;
  // Waits for the launches so far, and gives the number that they left at a place in the arena.
  virtual int64_t read(Place place) = 0;
  // Has the next launch pull these weights into L2.
  virtual void prefetch(Place weights, int bytes) = 0;
  // How many the GPU has. A persistent kernel's grid follows it.
  virtual int64_t multiprocessors() const = 0;

 protected:
  ~Launcher() = default;
};

// Where each kind of argument lies in a kernel's parameter struct. The compiler decides, and the launcher follows.
struct ParameterLayout {
  int maps, buffers, prefetch, sizes, prefetch_bytes, overlaps_previous;
  int bytes;
};

struct KernelInfo {
  const char* symbol;
  int threads, shared_bytes, cluster;
  ParameterLayout parameters;
};

// Where an optional input's default value lies among the weights.
struct DefaultValue {
  int64_t offset, bytes;
};

// The tables of a model that is one persistent kernel.
struct MegakernelInfo {
  int queue_count, counter_count, task_count;
  int64_t tasks_offset, queues_offset;  // among the weights: the tasks in order, and the queue of each
  int fixed_map_count;
  void (*fixed_maps)(MapLayout* maps);  // Writes the tensor maps that no input or output has a part in.
};

struct Description {
  mlcc_model_info info;
  int capability;         // 90 for sm_90
  bool exact_capability;  // The code uses instructions that no other GPU has.
  bool dependent_launch;
  int kernel_count;
  const KernelInfo* kernels;
  const DefaultValue* defaults;  // for each input
  const char* weights_file;      // null if the weights are inside the library
  const char* weights_digest;    // the text that such a file ends with
  int size_count;                // the dimensions, and then the sizes that steps define
  // Defines the sizes that follow from the dimensions, and lists what the model assumes of those in vain.
  void (*prelude)(int64_t* size, Objections& broken);
  // Writes the extents of each input and then of each output, one after another, for a run that has been launched.
  void (*all_shapes)(const int64_t* size, int64_t* extents);
  // The same before a run, when an extent that depends on data is at its bound.
  void (*all_bounds)(const int64_t* size, int64_t* extents);
  void (*launch_all)(Launcher& to, int64_t* size);
  bool waits, loops;                 // whether launch_all reads from the device, and whether it has a loop
  int64_t random_state;              // the offset of the key and the count of runs in the arena, or -1
  const MegakernelInfo* megakernel;  // null for a model of many launches
};

extern const Description description;

}  // namespace mlcc
