// Finding the driver's functions without the loader's lock. A program can call the driver from the
// constructor of a library, and then holds that lock while it waits for a thread of ours.
#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstring>

#include "call.h"

namespace hostcall {
namespace {

template <class T>
const T* table_of(const link_map& library, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) {
      ElfW(Addr) address = entry->d_un.d_ptr;  // most loaders have made it absolute
      return reinterpret_cast<const T*>(address < library.l_addr ? address + library.l_addr
                                                                 : address);
    }
  return nullptr;
}

// Calls `visit` with the index of each symbol that may have that name.
template <class Visit>
void for_each_like(const link_map& library, const char* name, Visit visit) {
  if (auto* table = table_of<u32>(library, DT_GNU_HASH)) {
    u32 hash = 5381, buckets = table[0], first = table[1];
    for (const char* at = name; *at; at++) hash = hash * 33 + u8(*at);
    const u32* starts = table + 4 + table[2] * (sizeof(ElfW(Addr)) / sizeof(u32));
    for (u32 index = starts[hash % buckets]; index >= first; index++) {
      visit(index);
      if (starts[buckets + index - first] & 1) break;
    }
  } else if (auto* older = table_of<u32>(library, DT_HASH)) {
    for (u32 index = 0; index < older[1]; index++) visit(index);
  }
}

void* defined_in(const link_map& library, const char* name) {
  auto* symbols = table_of<ElfW(Sym)>(library, DT_SYMTAB);
  auto* names = table_of<char>(library, DT_STRTAB);
  void* found = nullptr;
  for_each_like(library, name, [&](u32 index) {
    const ElfW(Sym) & symbol = symbols[index];
    if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC &&
        !std::strcmp(names + symbol.st_name, name))
      found = reinterpret_cast<void*>(library.l_addr + symbol.st_value);
  });
  return found;
}

}  // namespace

void* original_named(const char* name) {
  static std::atomic<void*> driver;
  static std::atomic<link_map*> map;
  if (!driver) {
    link_map* found = nullptr;
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!opened) return nullptr;
    dlinfo(opened, RTLD_DI_LINKMAP, &found);
    map = found;
    driver = opened;
  }
  void* own = map ? defined_in(*map, name) : nullptr;
  return own ? own : find_symbol(driver, name);
}

}  // namespace hostcall
