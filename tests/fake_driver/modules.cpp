// Loading images. A library is loaded into a context when that first needs it.
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "fake.h"

struct CUlib_st {
  const void* image;
};

namespace {

constexpr int whole_address = 2;  // the one kind of relocation that is applied

const void* read_file(const char* path) {
  int file = open(path, O_RDONLY);
  void* image = mmap(0, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  return image == MAP_FAILED ? nullptr : image;
}

// FAKE_REFUSES_TRAMPOLINES says when: as the image is `loaded`, as one for another `architecture`
// is, or as its `function` is first needed.
bool refuses(const CUmod_st& module, const char* when) {
  const char* given = getenv("FAKE_REFUSES_TRAMPOLINES");
  return given && !std::strcmp(given, when) && module.symbols.count("__hostcall_trampolines");
}

}  // namespace

CUmod_st::CUmod_st(const void* image) {
  auto* file = static_cast<const char*>(image);
  if (std::strncmp(file, ELFMAG, SELFMAG)) {
    if (std::strstr(file, ".u64 reading;")) symbols["reading"] = {new char[8], 8};
    return;
  }
  auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file);
  auto* first = reinterpret_cast<const Elf64_Shdr*>(file + header.e_shoff);
  std::vector<Elf64_Shdr> sections(first, first + header.e_shnum);
  std::vector<char*> loaded;
  const Elf64_Sym* table = nullptr;
  const char* names = nullptr;
  size_t count = 0;
  for (auto& section : sections) {
    size_t room = section.sh_size / 256 * 256 + 256;
    loaded.push_back(static_cast<char*>(std::memset(aligned_alloc(256, room), 0, room)));
    if (section.sh_type == SHT_PROGBITS)
      std::memcpy(loaded.back(), file + section.sh_offset, section.sh_size);
    if (section.sh_type != SHT_SYMTAB) continue;
    table = reinterpret_cast<const Elf64_Sym*>(file + section.sh_offset);
    count = section.sh_size / sizeof *table;
    names = file + sections[section.sh_link].sh_offset;
  }
  for (auto* symbol = table; symbol < table + count; symbol++)
    if (symbol->st_shndx && symbol->st_shndx < loaded.size())
      symbols[names + symbol->st_name] = {loaded[symbol->st_shndx] + symbol->st_value,
                                          symbol->st_size};

  std::map<uint64_t, std::string> imports;  // by the offset of their slot
  std::vector<const uint64_t*> to_trampolines;
  for (auto& section : sections) {
    if (section.sh_type != SHT_REL && section.sh_type != SHT_RELA) continue;
    for (size_t at = 0; at < section.sh_size; at += section.sh_entsize) {
      Elf64_Rela entry{};
      std::memcpy(&entry, file + section.sh_offset + at, section.sh_entsize);
      const Elf64_Sym& symbol = table[ELF64_R_SYM(entry.r_info)];
      std::string name = names + symbol.st_name;
      // The real driver crashes on an import in a variable.
      if (!symbol.st_shndx && sections[section.sh_info].sh_flags & SHF_WRITE) abort();
      if (ELF64_R_TYPE(entry.r_info) != whole_address) continue;
      uint64_t value = symbol.st_shndx ? uint64_t(symbols[name].address) : service_address(name);
      value += entry.r_addend;
      auto* slot = (uint64_t*)std::memcpy(loaded[section.sh_info] + entry.r_offset, &value, 8);
      if (name == "__hostcall_trampolines") to_trampolines.push_back(slot);
      if (symbol.st_shndx) continue;
      bank = loaded[section.sh_info];
      imports[entry.r_offset] = name;
      slots[name] = slot;
    }
  }
  for (const uint64_t* slot : to_trampolines) slots[imports.at(bank_offset((void*)*slot))] = slot;
}

API cuModuleLoadData(CUmodule* module, const void* image) {
  if (!image) return CUDA_ERROR_INVALID_VALUE;
  *module = new CUmod_st(image);
  if (refuses(**module, "loaded") || refuses(**module, "architecture"))
    return CUDA_ERROR_INVALID_IMAGE;
  if ((*module)->symbols.count("__hostcall_entries")) current->runtime = *module;
  return status();
}

API cuModuleLoad(CUmodule* module, const char* path) {
  const void* image = read_file(path);
  return image ? cuModuleLoadData(module, image) : CUDA_ERROR_FILE_NOT_FOUND;
}

// As in the real driver, another function gets the handle of one that has been unloaded.
static decltype(CUmod_st::functions)::node_type unloaded_function;

API cuModuleUnload(CUmodule module) {
  if (getenv("FAKE_REUSES_HANDLES")) unloaded_function = module->functions.extract("first");
  return status();
}

API cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto code = module->symbols.find(name);
  if (unloaded_function && unloaded_function.key() != name) {
    unloaded_function.key() = name;
    module->functions.insert(std::move(unloaded_function));
  }
  *function = &module->functions[name];
  **function = {
      module, nullptr, name, {}, code == module->symbols.end() ? "" : code->second.address};
  return status();
}

API cuModuleEnumerateFunctions(CUfunction* functions, unsigned, CUmodule module) {
  return cuModuleGetFunction(functions, module, "first");
}

API cuFuncLoad(CUfunction function) {
  return refuses(*function->module, "function") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

API cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  auto found = module->symbols.find(name);
  if (found == module->symbols.end()) return CUDA_ERROR_NOT_FOUND;
  *address = CUdeviceptr(found->second.address);
  if (size) *size = found->second.size;
  return status();
}

API cuFuncGetModule(CUmodule* module, CUfunction function) {
  return (*module = function->module) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

API cuFuncGetName(const char** name, CUfunction function) {
  *name = function->name.c_str();
  return CUDA_SUCCESS;
}

API cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                      CUlibraryOption*, void**, unsigned) {
  *library = new CUlib_st{image};
  return CUDA_SUCCESS;
}

API cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**, unsigned,
                          CUlibraryOption*, void**, unsigned) {
  *library = new CUlib_st{read_file(path)};
  return (*library)->image ? CUDA_SUCCESS : CUDA_ERROR_FILE_NOT_FOUND;
}

API cuLibraryUnload(CUlibrary) {
  if (capturing && capturing->capture) capturing->capture->is_spoiled = true;
  return CUDA_SUCCESS;
}

API cuLibraryGetKernelCount(unsigned* count, CUlibrary library) {
  *count =
      !getenv("FAKE_REFUSES_TRAMPOLINES") || !refuses(CUmod_st(library->image), "architecture");
  return CUDA_SUCCESS;
}

API cuLibraryEnumerateKernels(CUkernel* kernels, unsigned, CUlibrary library) {
  return cuLibraryGetKernel(kernels, library, "first");
}

API cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  if (unsigned count; cuLibraryGetKernelCount(&count, library), !count)
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *kernel = CUkernel(new CUfunc_st{nullptr, library, name, {}, nullptr});
  return CUDA_SUCCESS;
}

API cuKernelGetFunction(CUfunction* function, CUkernel handle) {
  auto* kernel = CUfunction(handle);
  CUmodule& module = current->libraries[kernel->library];
  if (!module) module = new CUmod_st(kernel->library->image);
  if (refuses(*module, "loaded")) return CUDA_ERROR_INVALID_IMAGE;
  CUresult result = cuModuleGetFunction(function, module, kernel->name.c_str());
  return result ? result : cuFuncLoad(*function);
}
