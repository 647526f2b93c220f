// What finished kernels call through their gates: see hostcall/instrument/gates.py.
//
// It is a module of its own, and runs with the caller's registers, stack and constant banks. So it
// is built as relocatable code, which has addresses in its instructions, with 24 registers.
#include "runtime.cu"

extern "C" {
__device__ u32 __hostcall_running[1][running_slots];  // no site here is shared
__device__ u16 __hostcall_rows[1];
}

// The last instruction of a function in an image with gates.
struct alignas(16) Tag {
  u64 magic;
  u32 place, unused;
};
constexpr u64 tag_magic = 0x67617468'00007918;

// Functions begin and end at multiples of 128 bytes.
HOSTCALL_INLINE u32 site_of(u64 return_address, const u16* sites) {
  auto* tag = reinterpret_cast<const Tag*>((return_address | 127) + 1 - sizeof(Tag));
  HOSTCALL_ROLLED
  while (__ldg(&tag->magic) != tag_magic) tag += 128 / sizeof(Tag);
  return sites[__ldg(&tag->place)];
}

// A gate's arguments come after the most that any service has, which is four words.
#define HOSTCALL_FROM_GATE u64 caller, const u16 *sites
#define HOSTCALL_ENTRY extern "C" __device__ __noinline__

HOSTCALL_ENTRY int __hostcall_gate_printf(const char* format, const char* arguments, u64, u64,
                                          HOSTCALL_FROM_GATE) {
  Context* context = attached();
  if (!context) return vprintf(format, arguments);
  return print(*context, site_of(caller, sites), format, arguments);
}

// The site has no file, so the message brings it.
HOSTCALL_ENTRY void __hostcall_gate_assert(const char* message, const char* file, u64 line,
                                           const char* function, HOSTCALL_FROM_GATE) {
  if (Context* context = attached()) {
    const char* texts[] = {file, message};
    report_failure(*context, FailureKind::assertion, site_of(caller, sites), u32(line), "%s\n%s",
                   texts);
    await_kernel_end(*context, false);
  }
  __assertfail(message, file, u32(line), function, 1);
}

HOSTCALL_ENTRY void* __hostcall_gate_aligned_malloc(u64 size, u64 alignment, u64, u64,
                                                    HOSTCALL_FROM_GATE) {
  return __hostcall_aligned_malloc(size, alignment, site_of(caller, sites));
}

HOSTCALL_ENTRY void* __hostcall_gate_malloc(u64 size, u64, u64, u64, HOSTCALL_FROM_GATE) {
  return __hostcall_aligned_malloc(size, 0, site_of(caller, sites));
}

HOSTCALL_ENTRY void __hostcall_gate_free(void* block, u64, u64, u64, HOSTCALL_FROM_GATE) {
  __hostcall_free(block, site_of(caller, sites));
}

// Launched once, since only the device knows where a function is.
extern "C" {
__device__ void* __hostcall_entries[5];

__device__ const u16* __hostcall_never;

__global__ void __hostcall_find_entries() {
  // The linker keeps what a function calls only if a kernel calls that function.
  if (const u16* never = __hostcall_never) {
    auto* text = static_cast<char*>(__hostcall_gate_malloc(0, 0, 0, 0, 0, never));
    __hostcall_gate_printf(text, text, 0, 0, 0, never);
    __hostcall_gate_free(__hostcall_gate_aligned_malloc(0, 0, 0, 0, 0, never), 0, 0, 0, 0, never);
    __hostcall_gate_assert(text, text, 0, text, 0, never);
  }
  __hostcall_entries[0] = reinterpret_cast<void*>(__hostcall_gate_printf);
  __hostcall_entries[1] = reinterpret_cast<void*>(__hostcall_gate_assert);
  __hostcall_entries[2] = reinterpret_cast<void*>(__hostcall_gate_malloc);
  __hostcall_entries[3] = reinterpret_cast<void*>(__hostcall_gate_free);
  __hostcall_entries[4] = reinterpret_cast<void*>(__hostcall_gate_aligned_malloc);
}
}
