// What g++'s static runtime takes from a recent glibc, for systems that have an old one. Only this library sees them.
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

// Each has a name of its own in C++, so that it cannot clash with whatever this machine's headers declare.
#define STANDS_FOR(symbol) __asm__(#symbol)

namespace old_glibc {

// "There may be other threads" is always a safe answer.
char single_threaded STANDS_FOR(__libc_single_threaded) = 0;

uint32_t random_word() STANDS_FOR(arc4random);
uint32_t random_word() {
  uint32_t word;
  if (getentropy(&word, sizeof word)) abort();
  return word;
}

// From 2.38 on, headers rename these so that they read "0b" too.
long plain_strtol(const char*, char**, int) STANDS_FOR(strtol);
unsigned long plain_strtoul(const char*, char**, int) STANDS_FOR(strtoul);
long signed_number(const char* text, char** end, int base) STANDS_FOR(__isoc23_strtol);
long signed_number(const char* text, char** end, int base) { return plain_strtol(text, end, base); }
unsigned long unsigned_number(const char* text, char** end, int base) STANDS_FOR(__isoc23_strtoul);
unsigned long unsigned_number(const char* text, char** end, int base) { return plain_strtoul(text, end, base); }

// `dl_find_object` as x86-64 and AArch64 have it. The unwinder reads only the last of these.
struct FoundObject {
  unsigned long long flags;
  void *start, *end, *link_map, *unwind_tables;
};

int find_object(void* address, FoundObject* result) STANDS_FOR(_dl_find_object);
int find_object(void* address, FoundObject* result) {
  *result = {0, address, address, nullptr, nullptr};
  auto examine = [](dl_phdr_info* object, size_t, void* data) -> int {
    auto& found = *static_cast<FoundObject*>(data);
    bool holds_address = false;
    found.unwind_tables = nullptr;
    for (const ElfW(Phdr)* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
      const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
      holds_address |= segment->p_type == PT_LOAD && uintptr_t(found.start) - start < segment->p_memsz;
      if (segment->p_type == PT_GNU_EH_FRAME) found.unwind_tables = reinterpret_cast<void*>(start);
    }
    return holds_address;
  };
  return dl_iterate_phdr(examine, result) ? 0 : -1;
}

}  // namespace old_glibc
