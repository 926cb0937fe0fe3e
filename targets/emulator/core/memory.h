// Device memory: its allocations, and which of their bytes recent launches have touched.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace emulator {

constexpr int POISON = 0xff;  // Bytes of it make a NaN in every floating-point format.

inline bool aligned(const void* pointer, size_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

// A set of offsets into an allocation, as one bit per byte.
class ByteSet {
 public:
  void insert(size_t offset, size_t bytes);
  void insert(const ByteSet& other);
  bool overlaps(size_t offset, size_t bytes) const;
  bool empty() const { return words_.empty(); }
  void clear() { words_.clear(); }

 private:
  std::vector<uint64_t> words_;
};

struct Footprint {
  ByteSet read, written;
};

struct Allocation {
  uintptr_t start;
  size_t bytes;
  Footprint current;  // of the launch that is being run
  Footprint earlier;  // of the launches that, on hardware, might still be running beside it
  uint64_t last_launch = 0;  // the number of the last that used it
  bool is_pinned = false;    // It is the host's, but kernels can reach it.

  bool contains(const void* pointer, size_t count) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - start;
    return offset <= bytes && count <= bytes - offset;
  }
};

class Memory {
 public:
  void* allocate(size_t bytes);
  bool release(void* pointer);
  bool empty() const { return allocations_.empty(); }
  // The allocation that holds all of the range, if any.
  Allocation* find(const void* pointer, size_t bytes);
  // The allocation that the pointer is in or just beside, if any.
  const Allocation* nearest(const void* pointer) const;

  // Ends a launch. The next one may overlap it and, if `keep_earlier`, also those that it overlapped.
  void retire_launch(bool keep_earlier);
  // Everything launched so far has finished.
  void forget_launches();
  uint64_t launches() const { return launches_; }

 private:
  std::map<uintptr_t, Allocation> allocations_;
  Allocation* last_found_ = nullptr;
  uint64_t launches_ = 0;
  bool remembers_launches_ = false;
};

}  // namespace emulator
