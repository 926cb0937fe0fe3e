// The functions of a library of NVIDIA's that is opened at run time. Each returns 0, or else a status.
#pragma once
#include <dlfcn.h>

#include "failure.h"

namespace mlcc {

struct VendorLibrary {
  const char *file, *product;
  mlcc_status failure;
};

template <const VendorLibrary& library> void* vendor_symbol(const char* name) {
  static void* const handle = dlopen(library.file, RTLD_NOW | RTLD_LOCAL);  // It stays, since it has exit handlers.
  if (!handle)
    fail(MLCC_FILE_ERROR, "the model calls %s, which could not be loaded: install %s, and put its folder in "
         "LD_LIBRARY_PATH", library.file, library.product);
  if (void* address = dlsym(handle, name)) return address;
  fail(MLCC_FILE_ERROR, "%s lacks %s", library.file, name);
}

template <const VendorLibrary& library, class Function> struct VendorFunction {
  VendorFunction(const char* name) : name(name), function(reinterpret_cast<Function>(vendor_symbol<library>(name))) {}

  template <class... Arguments> void operator()(Arguments... arguments) const {
    if (const int status = function(arguments...)) fail(library.failure, "%s failed with status %d", name, status);
  }

  const char* name;
  Function function;
};

}  // namespace mlcc
