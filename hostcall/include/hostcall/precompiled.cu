// What precompiled kernels call through their trampolines: see hostcall/instrument/trampolines.py.
//
// It is a module of its own, and runs with the caller's registers, stack and constant banks. So it
// is built as relocatable code, which has addresses in its instructions, with 24 registers.
#include "runtime.cu"

extern "C" {
__device__ u32 __hostcall_running[1][running_slots];  // no site here is shared
__device__ u16 __hostcall_rows[1];
}

// Functions begin and end at multiples of 128 bytes.
HOSTCALL_INLINE u32 site_of(u64 return_address, const u16* sites) {
  auto* tag = reinterpret_cast<const Tag*>((return_address | 127) + 1 - sizeof(Tag));
  HOSTCALL_ROLLED
  while (__ldg(&tag->magic) != tag_magic) tag += 128 / sizeof(Tag);
  return sites[__ldg(&tag->place)];
}

// For requests of hc::, 48 bits of a key and then its site.
constexpr u32 request_slots = 1 << 14;
__device__ u64 request_sites[request_slots];

// Has the job make a site. Only the kernel's, if it cannot.
HOSTCALL_OUTLINE u32 ask_for_site(Context& context, u64 key, u32 kernel, Service service,
                                  const Request& request) {
  constexpr u64 name = name_hash(site_function);
  Call call{name, site_signature, 8, false};
  auto set = [&](u32 at, u64 word) { call.arguments[at] = {u32(word), u32(word >> 32), 0}; };
  set(0, key);
  set(1, u64(request.line) << 32 | kernel);
  const char* rest = request.file;
  HOSTCALL_ROLLED
  for (u32 offset = 0; !call.result; offset += 40) {
    set(2, u64(service) << 32 | offset);
    HOSTCALL_ROLLED
    for (u32 at = 3; at < 8; at++) {
      u64 word = 0;
      HOSTCALL_ROLLED
      for (u32 shift = 0; shift < 64 && *rest; shift += 8) word |= u64(u8(*rest++)) << shift;
      set(at, word);
    }
    if (exchange_call(context, Group{1u << lane()}, kernel, call) != CallStatus::ok) return kernel;
  }
  return u32(call.result) - 1;
}

HOSTCALL_OUTLINE u32 site_of_request(Context& context, u32 kernel, Service service,
                                     const Request& request) {
  u64 place = u64(kernel) << 40 | u64(service) << 32 | request.line;
  u64 key = (reinterpret_cast<u64>(request.file) * 0x9e3779b97f4a7c15 ^ place) * 0xd6e8feb86659fd93;
  key = key >> 16 | 1ull << 47;
  Group group = group_by(key);
  u32 site = kernel;
  HOSTCALL_ROLLED
  for (u32 i = 0; i < request_slots && group.rank() == 0; i++) {
    u64* slot = &request_sites[((key >> 33) + i) % request_slots];
    u64 found = load(slot);
    if (!found) {
      u64 own = key << 16 | ask_for_site(context, key, kernel, service, request);
      if (!(found = compare_swap(slot, 0, own))) found = own;
    }
    if (found >> 16 != key) continue;
    site = u16(found);
    break;
  }
  return group.from_leader(site);
}

// A trampoline's arguments come after the most that any service has, which is four words.
#define HOSTCALL_FROM_TRAMPOLINE u64 caller, const u16 *sites
#define HOSTCALL_ENTRY extern "C" __device__ __noinline__

HOSTCALL_ENTRY int __hostcall_trampoline_printf(const char* format, const char* arguments, u64, u64,
                                                HOSTCALL_FROM_TRAMPOLINE) {
  Context* context = attached();
  if (!context) return vprintf(format, arguments);
  u32 site = site_of(caller, sites);
  if (!format || format[0] || format[1] != 'h' || format[2] != 'c')
    return print(*context, site, format, arguments);
  Service service = Service(format[3]);
  Request& request = **reinterpret_cast<Request* const*>(arguments);
  if (service != Service::flush) site = site_of_request(*context, site, service, request);
  serve(*context, site, service, request, 0);
  return 0;
}

// The site has no file, so the message brings it.
HOSTCALL_ENTRY void __hostcall_trampoline_assert(const char* message, const char* file, u64 line,
                                                 const char* function, HOSTCALL_FROM_TRAMPOLINE) {
  if (Context* context = attached()) {
    const char* texts[] = {message, file, message};
    report_failure(*context, FailureKind::assertion, site_of(caller, sites), u32(line),
                   "%.0s%s\n%s", texts);
    await_kernel_end(*context, false);
  }
  __assertfail(message, file, u32(line), function, 1);
}

HOSTCALL_ENTRY void* __hostcall_trampoline_aligned_malloc(u64 size, u64 alignment, u64, u64,
                                                          HOSTCALL_FROM_TRAMPOLINE) {
  return __hostcall_aligned_malloc(size, alignment, site_of(caller, sites));
}

HOSTCALL_ENTRY void* __hostcall_trampoline_malloc(u64 size, u64, u64, u64,
                                                  HOSTCALL_FROM_TRAMPOLINE) {
  return __hostcall_aligned_malloc(size, 0, site_of(caller, sites));
}

HOSTCALL_ENTRY void __hostcall_trampoline_free(void* block, u64, u64, u64,
                                               HOSTCALL_FROM_TRAMPOLINE) {
  __hostcall_free(block, site_of(caller, sites));
}

// Launched once, since only the device knows where a function is.
extern "C" {
__device__ void* __hostcall_entries[5];

__device__ const u16* __hostcall_never;

__global__ void __hostcall_find_entries() {
  // The linker keeps what a function calls only if a kernel calls that function.
  if (const u16* never = __hostcall_never) {
    auto* text = static_cast<char*>(__hostcall_trampoline_malloc(0, 0, 0, 0, 0, never));
    __hostcall_trampoline_printf(text, text, 0, 0, 0, never);
    __hostcall_trampoline_free(__hostcall_trampoline_aligned_malloc(0, 0, 0, 0, 0, never), 0, 0, 0,
                               0, never);
    __hostcall_trampoline_assert(text, text, 0, text, 0, never);
  }
  auto set = [](Trampoline of, auto* entry) {
    __hostcall_entries[int(of)] = reinterpret_cast<void*>(entry);
  };
  set(Trampoline::vprintf, __hostcall_trampoline_printf);
  set(Trampoline::__assertfail, __hostcall_trampoline_assert);
  set(Trampoline::malloc, __hostcall_trampoline_malloc);
  set(Trampoline::free, __hostcall_trampoline_free);
  set(Trampoline::__cuda_syscall_aligned_malloc, __hostcall_trampoline_aligned_malloc);
}
}
