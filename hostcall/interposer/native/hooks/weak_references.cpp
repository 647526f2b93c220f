// A program can look for the driver by a weak reference to one of its functions. The loader binds
// that to our export, even where there is no driver, so it is set back to null here.
//
// That must come before the constructors of the library that has the reference. Each library first
// calls __gmon_start__, a hook for profilers, if anything defines it.
#include <sys/auxv.h>
#include <sys/mman.h>

#include <span>

#include "hooks/call.h"
#include "hooks/loaded_libraries.h"

namespace hostcall {
namespace {

bool is_weak_import(const ElfW(Sym) & symbol, const char* names) {
  const char* name = names + symbol.st_name;
  return symbol.st_shndx == SHN_UNDEF && ELF64_ST_BIND(symbol.st_info) == STB_WEAK &&
         name[0] == 'c' && name[1] == 'u';
}

// Imports come before the symbols that a GNU hash table covers, and are far fewer than relocations.
bool may_have_weak_imports(const link_map& library, const ElfW(Sym) * symbols, const char* names) {
  auto* table = table_of<u32>(library, DT_GNU_HASH);
  if (!table || table[1] <= 1) return true;  // a table with no symbol may not say where they begin
  for (u32 index = 1; index < table[1]; index++)
    if (is_weak_import(symbols[index], names)) return true;
  return false;
}

// Our export, if no other library has such a function.
void* only_ours(const char* name) {
  void* ours = nullptr;
  for (const link_map* library = _r_debug.r_map; library; library = library->l_next)
    if (void* found = defined_in(*library, name)) {
      if (library->l_ld != _DYNAMIC) return nullptr;
      ours = found;
    }
  return ours;
}

void clear(void** slot, const dl_phdr_info& library) {
  u64 page_bytes = getauxval(AT_PAGESZ), page = u64(slot) & -page_bytes;
  bool is_read_only = false;
  for (auto& part : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    u64 start = library.dlpi_addr + part.p_vaddr;
    is_read_only |= part.p_type == PT_GNU_RELRO && page >= (start & -page_bytes) &&
                    page < ((start + part.p_memsz) & -page_bytes);
  }
  if (mprotect(reinterpret_cast<void*>(page), page_bytes, PROT_READ | PROT_WRITE)) return;
  *slot = nullptr;
  if (is_read_only) mprotect(reinterpret_cast<void*>(page), page_bytes, PROT_READ);
}

int unbind_in_caller(dl_phdr_info* loaded, size_t, void* caller) {
  if (!holds(*loaded, caller)) return 0;
  link_map library{};
  library.l_addr = loaded->dlpi_addr;
  for (auto& part : std::span(loaded->dlpi_phdr, loaded->dlpi_phnum))
    if (part.p_type == PT_DYNAMIC)
      library.l_ld = reinterpret_cast<ElfW(Dyn)*>(library.l_addr + part.p_vaddr);
  auto* symbols = table_of<ElfW(Sym)>(library, DT_SYMTAB);
  auto* names = table_of<char>(library, DT_STRTAB);
  if (!symbols || !may_have_weak_imports(library, symbols, names)) return 1;
  size_t count = dynamic_value(library, DT_RELASZ) / sizeof(ElfW(Rela));
  for (auto& relocation : std::span(table_of<ElfW(Rela)>(library, DT_RELA), count)) {
    const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(relocation.r_info)];
    auto* slot = reinterpret_cast<void**>(library.l_addr + relocation.r_offset);
    if (is_weak_import(symbol, names) && *slot && *slot == only_ours(names + symbol.st_name))
      clear(slot, *loaded);
  }
  return 1;
}

}  // namespace

EXPORT void __gmon_start__() { dl_iterate_phdr(unbind_in_caller, __builtin_return_address(0)); }

}  // namespace hostcall
