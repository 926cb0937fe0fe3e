// Failures, which are exceptions inside the library and statuses outside it.
#pragma once
#include <exception>
#include <memory>

#include "types.h"

namespace mlcc {

// The only exception that the runtime throws.
struct Failure {
  mlcc_status status;
  int cause;  // the driver's own code, or 0
  char message[1024];
};

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(mlcc_status status, const char* format, ...);

// Keeps the message for this thread's `last_message`.
mlcc_status report(mlcc_status status, const char* message);
const char* last_message();

template <class Action> mlcc_status guarded(Action action) noexcept {
  try {
    action();
    return MLCC_OK;
  } catch (const Failure& failure) {
    return report(failure.status, failure.message);
  } catch (const std::exception&) {  // The standard containers throw only for want of memory.
    return report(MLCC_OUT_OF_MEMORY, "the host is out of memory");
  }
}

template <class T> T& required(T* pointer, const char* what) {
  if (!pointer) fail(MLCC_INVALID_ARGUMENT, "the argument '%s' is null", what);
  return *pointer;
}

template <auto destroy> struct Destroyer {
  template <class T> void operator()(T* handle) const { destroy(handle); }
};
template <class Handle, auto destroy> using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<destroy>>;

}  // namespace mlcc
