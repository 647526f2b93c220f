// The hook for each function of the driver that has none of its own. It looks only at the status.
#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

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

[[gnu::cold, gnu::noinline]] u64 after_status(const StatusBinding& binding, bool may_be_runtimes,
                                              u64 result) {
  if (!intercepting()) return result;
  guarded([&] {
    if (is_fault(int(result))) return void(result = process().checked(int(result)));
    note_call({.original = reinterpret_cast<Function>(binding.original.load()),
               .name = binding.name,
               .may_be_runtimes = may_be_runtimes,
               .status = int(result)});
  });
  return result;
}

// The index comes in a floating-point register, so that each entry is only a load and a jump.
[[gnu::hot, gnu::noipa]] u64 call_and_look(ANY_ARGUMENTS(u64, double), double given_index) {
  size_t index = int(given_index);
  void* original = status_bindings[index].original.load(std::memory_order_relaxed);
  u64 result = reinterpret_cast<AnyFunction>(original)(ANY_ARGUMENTS(, ));
  return is_worth_noting(int(result))
             ? after_status(status_bindings[index], index >= status_bindings_each, result)
             : result;
}

template <size_t index>
u64 enter_for_status(ANY_ARGUMENTS(u64, double)) {
  return call_and_look(ANY_ARGUMENTS(, ), index);
}

constexpr auto status_entries = []<size_t... index>(std::index_sequence<index...>) {
  return std::array<AnyFunction, sizeof...(index)>{enter_for_status<index>...};
}(std::make_index_sequence<std::size(status_bindings)>{});

// A framework and CUDA's runtime call these several times for each operation. Registers carry
// all their arguments, so they have short entries, which lie with the rest of the frequent code.
constexpr std::string_view frequent[] = {"cuCtxGetCurrent",      "cuCtxSetCurrent",
                                         "cuCtxGetDevice",       "cuCtxGetId",
                                         "cuDeviceGetAttribute", "cuDevicePrimaryCtxGetState",
                                         "cuStreamIsCapturing"};
// In two halves as well. One name can have two versions. The alignment puts these among the small
// variables.
constexpr size_t frequent_bindings_each = 2 * std::size(frequent);
alignas(8) constinit StatusBinding frequent_bindings[2 * frequent_bindings_each] = {};
using ShortFunction = u64 (*)(u64, u64, u64, u64, u64, u64);

template <size_t index>
[[gnu::hot]] u64 enter_frequent(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) {
  StatusBinding& binding = frequent_bindings[index];
  void* original = binding.original.load(std::memory_order_relaxed);
  u64 result = reinterpret_cast<ShortFunction>(original)(a, b, c, d, e, f);
  return is_worth_noting(int(result))
             ? after_status(binding, index >= frequent_bindings_each, result)
             : result;
}

constexpr auto frequent_entries = []<size_t... index>(std::index_sequence<index...>) {
  return std::array<ShortFunction, sizeof...(index)>{enter_frequent<index>...};
}(std::make_index_sequence<std::size(frequent_bindings)>{});

// The index of the function's binding in its half of those, unless that is full. It takes no lock,
// since the loader may hold its own, and a fork may come at any time.
std::optional<size_t> bind_among(std::span<StatusBinding> among, const char* name, void* original,
                                 bool may_be_runtimes) {
  for (size_t step = 0, half = among.size() / 2; step < half; step++) {
    size_t index = may_be_runtimes * half + (mixed(0, u64(original)) + step) % half;
    StatusBinding& binding = among[index];
    if (void* vacant = nullptr; binding.original.compare_exchange_strong(vacant, original))
      binding.name = strdup(name);
    if (binding.original == original) return index;
  }
  return std::nullopt;
}

}  // namespace

void* with_status_hook(const char* name, void* original, bool may_be_runtimes) {
  if (std::ranges::count(frequent, name))
    if (auto index = bind_among(frequent_bindings, name, original, may_be_runtimes))
      return reinterpret_cast<void*>(frequent_entries[*index]);
  auto index = bind_among(status_bindings, name, original, may_be_runtimes);
  return index ? reinterpret_cast<void*>(status_entries[*index]) : original;
}

}  // namespace hostcall
