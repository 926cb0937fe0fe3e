// What the generated model.cpp tells the CUDA runtime beside its tables: kernels, launches and tensor maps.
#pragma once
#include "tables.h"

namespace mlcc {

enum class QueueMemory { Tasks, Counters, Maps, Failure };  // Only a megakernel has them.
inline Place queues(QueueMemory which) { return {Home::Queues, int(which)}; }

// ---- Tensor maps. Axes go innermost first, and lengths are in elements. ----

enum class MapFormat { Float16, BFloat16, TFloat32, Float32, Int8, Float8 };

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
  // Issues the launches so far, and gives what runs beside the next ones.
  virtual Transfers& aside() = 0;
  // Has the next launch pull these weights into L2.
  virtual void prefetch(Place weights, int bytes) = 0;
  // The next launch is this LibraryProduct.
  virtual void offload(Numbers product) = 0;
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

// The tables of a model that is one persistent kernel.
struct MegakernelInfo {
  int queue_count, counter_count, task_count;
  int64_t tasks_offset, queues_offset;  // among the weights: the tasks in order, and the queue of each
  int fixed_map_count;
  void (*fixed_maps)(MapLayout* maps);  // Writes the tensor maps that no input or output has a part in.
};

// Some bytes of the stored weights, which may hold other targets' too.
struct WeightPiece {
  size_t offset, bytes;
};

struct Description : ModelTables {
  int capability;         // 90 for sm_90
  bool exact_capability;  // The code uses instructions that no other GPU has.
  bool dependent_launch;
  int kernel_count;
  const KernelInfo* kernels;
  const MegakernelInfo* megakernel;  // null for a model of many launches
  const WeightPiece* weight_pieces;  // one after another, they are the weights on the GPU
  bool calls_cublas;
  const WeightPiece* host_weight_pieces;  // likewise, those that stay in the host's pinned memory
  size_t host_weights_bytes, host_arena_bytes;
};

extern const Description description;

}  // namespace mlcc
