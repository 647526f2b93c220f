// The hook for each function of the driver that has none of its own. It looks only at the status.
#include <cstring>

#include "failed_calls/failed_calls.h"
#include "process/process.h"

// Its arguments are not known, so all are passed on that any function has: 16 words at most, where
// a structure may count for 8, and a few in floating-point registers.
#define ANY_ARGUMENTS(word, real)                                                                 \
  word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, \
      word m, word n, word o, word p, word q, word r, real s, real t, real u, real v

namespace hostcall {
namespace {

using AnyFunction = u64 (*)(ANY_ARGUMENTS(u64, double));

struct StatusBinding {
  std::atomic<void*> original;
  std::atomic<const char*> name;
};
// The first half is for dlsym, and the second for cuGetProcAddress. A driver has some 650
// functions.
constexpr size_t status_bindings_each = 1024;
constinit StatusBinding status_bindings[2 * status_bindings_each] = {};

[[gnu::cold]] u64 after_status(size_t index, u64 result) {
  if (!intercepting()) return result;
  guarded([&] {
    StatusBinding& binding = status_bindings[index];
    if (is_fault(int(result))) return void(result = process().checked(int(result)));
    note_call({.original = reinterpret_cast<Function>(binding.original.load()),
               .name = binding.name,
               .may_be_runtimes = index >= status_bindings_each,
               .status = int(result)});
  });
  return result;
}

// The index comes in a floating-point register, so that each entry is only a load and a jump.
[[gnu::noipa]] u64 call_and_look(ANY_ARGUMENTS(u64, double), double given_index) {
  size_t index = int(given_index);
  void* original = status_bindings[index].original.load(std::memory_order_relaxed);
  u64 result = reinterpret_cast<AnyFunction>(original)(ANY_ARGUMENTS(, ));
  return is_worth_noting(int(result)) ? after_status(index, result) : result;
}

template <size_t index>
u64 enter_for_status(ANY_ARGUMENTS(u64, double)) {
  return call_and_look(ANY_ARGUMENTS(, ), index);
}

constexpr auto status_entries = []<size_t... index>(std::index_sequence<index...>) {
  return std::array<AnyFunction, sizeof...(index)>{enter_for_status<index>...};
}(std::make_index_sequence<std::size(status_bindings)>{});

}  // namespace

// It takes no lock, since the loader may hold its own, and a fork may come at any time.
void* with_status_hook(const char* name, void* original, bool may_be_runtimes) {
  for (size_t step = 0; step < status_bindings_each; step++) {
    size_t index = (mixed(0, u64(original)) + step) % status_bindings_each +
                   may_be_runtimes * status_bindings_each;
    StatusBinding& binding = status_bindings[index];
    if (void* vacant = nullptr; binding.original.compare_exchange_strong(vacant, original))
      binding.name = strdup(name);
    if (binding.original == original) return reinterpret_cast<void*>(status_entries[index]);
  }
  return original;
}

}  // namespace hostcall
