// Reading the tables of a library that the loader has mapped. It takes no lock and no memory.
#pragma once

#include <hostcall/layout.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace hostcall {

inline bool holds(const dl_phdr_info& library, const void* address) {
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum), [&](auto& part) {
    return part.p_type == PT_LOAD && u64(address) - library.dlpi_addr - part.p_vaddr < part.p_memsz;
  });
}

inline u64 dynamic_value(const link_map& library, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry && entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) return entry->d_un.d_val;
  return 0;
}

template <class T>
const T* table_of(const link_map& library, ElfW(Sxword) tag) {
  u64 address = dynamic_value(library, tag);  // most loaders have made it absolute
  return reinterpret_cast<const T*>(address && address < library.l_addr ? address + library.l_addr
                                                                        : address);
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

// Null unless it has a function of that name.
inline void* defined_in(const link_map& library, const char* name) {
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

}  // namespace hostcall
