#include "failure.h"

#include <cstdarg>
#include <cstdio>

namespace mlcc {

static thread_local char kept_message[sizeof Failure::message];

void fail(mlcc_status status, const char* format, ...) {
  Failure failure{status, 0, ""};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(failure.message, sizeof failure.message, format, arguments);
  va_end(arguments);
  throw failure;
}

mlcc_status report(mlcc_status status, const char* message) {
  std::snprintf(kept_message, sizeof kept_message, "%s", message);
  return status;
}

const char* last_message() { return kept_message; }

}  // namespace mlcc
