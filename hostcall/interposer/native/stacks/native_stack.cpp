// Unwinding native frames.
#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "demangle.h"
#include "process/per_process.h"
#include "stacks/stacks.h"

namespace hostcall {
namespace {

// A return address, and where x86-64 keeps it.
struct Return {
  const u64* place;
  u64 address;
};
using Returns = std::vector<Return>;

Returns unwind(size_t most) {
  Returns found;
  found.reserve(most);  // no exception may pass through the unwinder
  auto step = [](_Unwind_Context* frame, void* into) {
    auto& returns = *static_cast<Returns*>(into);
    u64 address = _Unwind_GetIP(frame);
    if (address)
      returns.push_back({reinterpret_cast<const u64*>(_Unwind_GetCFA(frame)) - 1, address});
    return address && returns.size() < returns.capacity() ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(step, &found);
  return found;
}

// A stack that has been unwound before. It is the present one if its return addresses are all in
// their places, which takes a hundredth of the time to find out.
struct Known {
  Returns returns;
  u64 key;

  bool is_present() const {
    return std::ranges::all_of(returns, [](Return r) { return *r.place == r.address; });
  }
};
constexpr size_t most_known = 64, most_depths = 1024;

// By the address of the innermost frame, which tells threads apart too.
using KnownStacks = Locked<std::unordered_map<const void*, std::vector<Known>>>;

std::string path_of(const link_map& library) {
  char* path = realpath(*library.l_name ? library.l_name : "/proc/self/exe", nullptr);
  std::string kept = path ? path : library.l_name;
  std::free(path);
  return kept;
}

}  // namespace

__attribute__((noinline)) u64 native_key() {
  const void* depth = __builtin_frame_address(0);
  KnownStacks by_depth;
  if (by_depth->size() > most_depths) by_depth->clear();
  std::vector<Known>& known = (*by_depth)[depth];
  for (const Known& stack : known)
    if (stack.is_present()) return stack.key;

  Known stack{unwind(most_frames), 1};
  std::erase_if(stack.returns, [&](Return r) { return r.place < depth; });
  for (Return r : stack.returns) stack.key = mixed(stack.key, r.address);
  if (known.size() == most_known) known.clear();
  if (!stack.returns.empty() && stack.is_present()) known.push_back(stack);
  return stack.key;
}

Frames native_frames(size_t most) {
  Frames frames;
  Dl_info ours, its;
  dladdr(reinterpret_cast<void*>(native_frames), &ours);
  Returns returns = unwind(most);
  for (Return r : returns) {
    link_map* library;
    u64 call = r.address - 1;
    if (!dladdr1(reinterpret_cast<void*>(call), &its, reinterpret_cast<void**>(&library),
                 RTLD_DL_LINKMAP) ||
        its.dli_fbase == ours.dli_fbase)
      continue;
    std::string function = its.dli_sname ? demangle(its.dli_sname) : "";
    frames.push_back({path_of(*library), function, u32(call - library->l_addr), true});
  }
  if (returns.size() == most) frames.push_back(frames_past_limit());
  return frames;
}

}  // namespace hostcall
