// How the program's calls reach our hooks. There are three ways to find a function of the driver,
// and each gives a hook: linking, since this library is preloaded; dlsym; and cuGetProcAddress. The
// last two also give the hook of status_only.cpp, for all other functions.
//
// The driver itself is loaded by the program, from wherever it would have been. This library never
// loads it, and neither dlsym nor a weak reference gives a function that it lacks.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <string_view>

#include "failed_calls/failed_calls.h"
#include "hooks/hooked.h"

#define TWELVE(type) \
  type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l

namespace hostcall {
namespace {

constexpr int not_found = 500;  // cuda.h would contradict the exports below

// One exported name, and its hook.
struct Hooked {
  std::string_view name;
  Hook hook;
  bool per_thread;
};

#define ROW(name, hook) {#name, hooks::hook, false},
#define ROWS(name, suffix, hook) ROW(name, hook){#name #suffix, hooks::hook, true},
constexpr Hooked hooked[] = {HOSTCALL_HOOKED(ROW, ROWS)};

// A hook, bound to one of the driver's functions. A name can lead to several of those.
struct Binding {
  std::atomic<void*> original;
  std::atomic<Hook> hook;
  bool per_thread, may_be_runtimes;
  const char* name;
};
constexpr size_t most_bindings = 768;
constinit Binding bindings[most_bindings] = {};

[[gnu::hot]] u64 run(Hook hook, Call&& call) {
  if (inside_hostcall || !intercepting()) return call.pass_on();
  inside_hostcall = true;
  try {
    call.status = hook(call);
    if (is_worth_noting(*call.status)) note_call(call);
  } catch (const std::exception&) {
    if (call.is_in_driver) {  // it is the program's own, from a callback
      inside_hostcall = false;
      throw;
    }
    note_lost_work();
    if (!call.status) call.pass_on();
  }
  inside_hostcall = false;
  return *call.status;
}

template <size_t index>
u64 enter(TWELVE(u64)) {
  Binding& to = bindings[index];
  auto original = reinterpret_cast<Function>(to.original.load());
  return run(
      to.hook,
      {{a, b, c, d, e, f, g, h, i, j, k, l}, original, to.per_thread, to.name, to.may_be_runtimes});
}

constexpr auto entries = []<size_t... index>(std::index_sequence<index...>) {
  return std::array<Function, most_bindings>{enter<index>...};
}(std::make_index_sequence<most_bindings>{});

// It takes no lock, since the loader may hold its own, and a fork may come at any time.
void* bind(Hook hook, void* original, bool per_thread, const char* name = nullptr,
           bool may_be_runtimes = false) {
  for (size_t index = 0; index < most_bindings; index++) {
    Binding& binding = bindings[index];
    if (void* vacant = nullptr; binding.original.compare_exchange_strong(vacant, original)) {
      binding.per_thread = per_thread;
      binding.may_be_runtimes = may_be_runtimes;
      binding.name = name;
      binding.hook = hook;
    }
    if (binding.original == original && binding.hook == hook && binding.per_thread == per_thread &&
        binding.name == name && binding.may_be_runtimes == may_be_runtimes)
      return reinterpret_cast<void*>(entries[index]);
  }
  return original;
}

const Hooked* find_hooked(std::string_view name) {
  for (const Hooked& row : hooked)
    if (row.name == name) return &row;
  return nullptr;
}

// Next in line may be a library of the user's that also hooks the driver.
void* next_named(const char* name) {
  void* next = find_symbol(RTLD_NEXT, name);
  return next ? next : original_named(name);
}

u64 run_linked(Hook hook, std::atomic<void*>& original, Call&& call) {
  if (!original) original = next_named(call.name);
  call.original = reinterpret_cast<Function>(original.load());
  return call.original ? run(hook, std::move(call)) : not_found;
}

bool is_ours(void* function) {
  Dl_info its, ours;
  return dladdr(function, &its) && dladdr(bindings, &ours) && its.dli_fbase == ours.dli_fbase;
}

using Dlsym = void* (*)(void*, const char*);

// Sanitizers call dlsym before any constructor has run.
Dlsym original_dlsym() {
  static Dlsym found;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"})
    if (!found) found = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", version));
  return found;
}

void* hooked_dlsym(void* library, const char* name) {
  void* found = find_symbol(library, name);
  if (found && is_ours(found) && !(found = next_named(name)))
    find_symbol(RTLD_NEXT, name);  // for dlerror
  if (!found) return nullptr;
  const Hooked& row = *find_hooked(name);
  return bind(row.hook, found, row.per_thread, row.name.data());
}

// Other libraries have names such as cuFileRead too, which return no status.
void* dlsym_for_status(void* library, const char* name) {
  void* found = find_symbol(library, name);
  Dl_info its;
  bool is_drivers = found && dladdr(found, &its) && std::strstr(its.dli_fname, "libcuda.so");
  return is_drivers ? with_status_hook(name, found, false) : found;
}

}  // namespace

void* find_symbol(void* library, const char* name) {
  void* volatile found = original_dlsym()(library, name);  // no tail call: RTLD_NEXT follows us
  return found;
}

void* wrapped(const char* name, void* original, bool per_thread) {
  for (const Hooked& row : hooked) {
    std::string_view plain = row.name.substr(0, row.name.find('_'));
    if (plain == name || row.name == name)
      return bind(row.hook, original, per_thread, row.name.data(), true);
  }
  return with_status_hook(name, original, true);
}

// Chooses what dlsym jumps to.
extern "C" Dlsym hostcall_choose_dlsym(void* library, const char* name) {
  bool may_be_drivers = name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
  if (library == RTLD_NEXT || !may_be_drivers) return original_dlsym();
  if (find_hooked(name)) return hooked_dlsym;
  return library == RTLD_DEFAULT ? original_dlsym() : dlsym_for_status;
}

// What dlsym finds depends on who calls it, so this must leave no frame of its own.
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, %function
dlsym:
  .cfi_startproc)"
#if defined(__x86_64__)
    R"(
  endbr64
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  call hostcall_choose_dlsym
  pop %rsi
  pop %rsi
  pop %rdi
  .cfi_adjust_cfa_offset -24
  jmp *%rax)"
#elif defined(__aarch64__)
    R"(
  hint 34
  stp x0, x1, [sp, -32]!
  str x30, [sp, 16]
  bl hostcall_choose_dlsym
  mov x16, x0
  ldr x30, [sp, 16]
  ldp x0, x1, [sp], 32
  br x16)"
#else
#error "CUDA runs on x86-64 and AArch64"
#endif
    R"(
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection)");

#define LINKED_AS(name, hook, per_thread)                                                  \
  EXPORT u64 name(TWELVE(u64)) {                                                           \
    static std::atomic<void*> original;                                                    \
    return run_linked(hooks::hook, original,                                               \
                      {{a, b, c, d, e, f, g, h, i, j, k, l}, nullptr, per_thread, #name}); \
  }
#define LINKED(name, hook) LINKED_AS(name, hook, false)
#define BOTH_LINKED(name, suffix, hook) LINKED(name, hook) LINKED_AS(name##suffix, hook, true)
HOSTCALL_HOOKED(LINKED, BOTH_LINKED)

// For hostcall's own calls, which are not the program's. Dumps must be set up before they make a
// context, and must hide no fault from them either.
EXPORT void* hostcall_original(const char* name) {
  void* found = original_named(name);
  if (found && std::string_view(name) == "cuInit") return bind(hooks::initialize, found, false);
  bool can_fail = std::string_view(name).ends_with("Synchronize") ||
                  std::string_view(name) == "cuMemcpyDtoHAsync_v2";
  return found && can_fail ? bind(hooks::may_fail, found, false) : found;
}

}  // namespace hostcall
