// Memory for callers that have no CUDA runtime of their own. Each array remembers its GPU.
#pragma once
#include "device.h"

namespace mlcc {

void* allocate_array(const Device& device, size_t bytes);
void free_array(void* pointer);
// Copies after the work in `stream`, and waits. If either side is in an array, a default stream is that of its GPU.
void copy_array(void* destination, const void* source, size_t bytes, cudaStream_t stream);

}  // namespace mlcc
