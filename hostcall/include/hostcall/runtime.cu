// The functions that the PTX pass calls in place of CUDA's own. Each takes the original's
// arguments and then the site, and calls the original while no job is attached.
#include "call.h"
#include "heap.h"
#include "instrument_layout.h"
#include "progress.h"
#include "request_layout.h"

using namespace hostcall;

extern "C" {

// Global hooks fill these when the module has loaded.
__device__ Context* __hostcall_context;
__device__ u32 __hostcall_first_site;

// The pass defines these. A kernel that shares sites with others has a row, and before a call that
// may reach one writes its launch id plus one into the slot that the id selects.
extern __device__ u32 __hostcall_running[][running_slots];
extern __device__ u16 __hostcall_rows[];  // of each site's kernel
}

HOSTCALL_INLINE Context* attached() {
  Context* context = __hostcall_context;
  __builtin_assume(__isGlobal(context));
  return context && context->attached() ? context : nullptr;
}

// `site` is an index into the module's table, and above bit 16 the number of kernels that share it.
// A shared site has an entry for each of them, and a last one for an unknown kernel.
HOSTCALL_INLINE u32 site_id(u32 site) {
  u32 entry = u16(site), last = entry + (site >> 16), launch = launch_id();
  HOSTCALL_ROLLED
  while (entry < last &&
         __hostcall_running[__hostcall_rows[entry]][launch % running_slots] != launch + 1)
    entry++;
  return __hostcall_first_site + entry;
}

// Returns in the one thread that is to end the kernel after a fatal failure.
//
// `exits` says that no thread waits for another. Then a failed thread can make way for the
// blocks that have not started. Otherwise its exit would release a barrier, and the survivors would
// run on bad data.
HOSTCALL_OUTLINE void await_kernel_end(Context& context, u32 exits) {
  if (!load(&context.kernel_ending) && !exchange(&context.kernel_ending, 1)) {
    send_last_counts(context);
    __threadfence_system();  // the frames must have left before the context dies
  } else if (exits) {
    asm volatile("exit;");
  } else {
    u64 deadline = now() + 40 * counting_limit + context.rings[failure_ring].patience;
    while (now() < deadline) nap(10000);
  }
}

// Answers a request of hc::.
HOSTCALL_OUTLINE void serve(Context& context, u32 site, Service service, Request& request,
                            u32 ending) {
  u64 value = reinterpret_cast<u64>(request.value);
  if (service == Service::check) {
    report_check(context, site, request.text, request.value);
  } else if (service == Service::bounds) {
    report_bounds(context, site, request.value);
    await_kernel_end(context, ending & may_exit);
    __assertfail("index < size", request.file, request.line, "hc::span::operator[]", 1);
  } else if (service == Service::first) {
    request.result = among_first(context, site, value);
  } else if (service == Service::every) {
    request.result = on_interval(context, site, value);
  } else if (service == Service::flush) {
    request.result = flush(context);
  } else if (service == Service::mark) {
    set_marker(context, site, request.text, value);
  } else if (service == Service::call) {
    request.result = int(call_host(context, site, request.text, *reinterpret_cast<Call*>(value)));
  }
}

extern "C" {

__device__ __noinline__ int __hostcall_printf(const char* format, const char* arguments, u32 site) {
  Context* context = attached();
  if (!context) return vprintf(format, arguments);
  return print(*context, site_id(site), format, arguments);
}

HOSTCALL_OUTLINE int print_in_general(const char* format, const char* arguments, u32 site,
                                      u32 words, int count, u32 dropped, u64 claimed) {
  if (words && !arguments) return __hostcall_printf(format, arguments, site);
  Context* context = claimed == refused ? attached() : __hostcall_context;
  if (!context) return vprintf(format, arguments);
  print_known(context->rings[print_ring], site_id(site),
              {reinterpret_cast<const u32*>(arguments), words}, {claimed, dropped});
  return count;
}

// Nothing is live across its one call, or more would go through the stack.
__device__ __noinline__ int __hostcall_printf_known(const char* format, const char* arguments,
                                                    u32 site, u32 words, int count) {
  Context* context = __hostcall_context;
  u32 lanes = active_lanes();
  bool is_simple = !(lanes & (lanes - 1)) & (site < max_sites) & (!words | !!arguments) & !!context;
  Room claimed{refused, 0};
  if (is_simple && context->attached() &&
      print_alone(context->rings[print_ring], lanes, __hostcall_first_site + site,
                  {reinterpret_cast<const u32*>(arguments), words}, claimed))
    return count;
  return print_in_general(format, arguments, site, words, count, claimed.dropped, claimed.at);
}

__device__ __noinline__ void __hostcall_assert(const char* message, const char* file, u32 line,
                                               const char* function, size_t char_size, u32 site,
                                               u32 ending) {
  if (Context* context = attached()) {
    report_failure(*context, FailureKind::assertion, site_id(site), ending & at_site ? 0 : line,
                   "%s", &message);
    await_kernel_end(*context, ending & may_exit);
  }
  __assertfail(message, file, line, function, char_size);
}

// An assert of torch.compile's has failed: see hostcall/instrument/checks.py.
__device__ __noinline__ int __hostcall_index(const char* message, u64 index, u32 site, u32 ending) {
  if (Context* context = attached()) {
    u64 values[] = {reinterpret_cast<u64>(message), index};
    report_failure(*context, FailureKind::assertion, site_id(site), 0, "%s (the index is %lld)",
                   values);
    await_kernel_end(*context, ending & may_exit);
  }
  __assertfail(message, "torch.compile", 0, "", 1);
  return 0;
}

__device__ __noinline__ void* __hostcall_aligned_malloc(u64 size, u64 alignment, u32 site) {
  Context* context = attached();
  if (!context) return native_malloc(size, alignment);
  return allocate(*context, site_id(site), size, alignment);
}

__device__ __noinline__ void* __hostcall_malloc(u64 size, u32 site) {
  return __hostcall_aligned_malloc(size, 0, site);
}

__device__ __noinline__ void __hostcall_free(void* block, u32 site) {
  Context* context = __hostcall_context;
  if (!context) return native_free(block);
  release(*context, site_id(site), block);
}

// ---- The services of hc/services.h

__device__ __noinline__ int __hostcall_request(const char* format, Request** request, u32 site,
                                               u32 ending) {
  if (Context* context = attached())
    serve(*context, site_id(site), Service(format[3]), **request, ending);
  return 0;
}

__device__ __noinline__ int __hostcall_check(const char* format, const void* arguments, u32 site) {
  if (Context* context = attached()) report_check(*context, site_id(site), format, arguments);
  return 0;
}

__device__ __noinline__ int __hostcall_bounds(const char*, const void* values, u32 site,
                                              u32 ending) {
  if (Context* context = attached()) {
    report_bounds(*context, site_id(site), values);
    await_kernel_end(*context, ending & may_exit);
  }
  __assertfail("index < size", "hostcall.cuh", 0, "hc::span::operator[]", 1);
  return 0;
}

__device__ __noinline__ int __hostcall_first(const char*, u64 count, u32 site) {
  Context* context = attached();
  return !context || among_first(*context, site_id(site), count);
}

__device__ __noinline__ int __hostcall_every(const char*, u64 count, u32 site) {
  Context* context = attached();
  return !context || on_interval(*context, site_id(site), count);
}

__device__ __noinline__ int __hostcall_flush(const char*, const void*, u32) {
  Context* context = attached();
  return context && flush(*context);
}

__device__ __noinline__ int __hostcall_mark(const char* name, u64 hash_and_value, u32 site) {
  if (Context* context = attached()) set_marker(*context, site_id(site), name, hash_and_value);
  return 0;
}

// The pass calls this wherever a kernel that may have set a marker returns.
__device__ __noinline__ void __hostcall_leave() {
  if (Context* context = attached()) leave_marker(*context);
}

__device__ __noinline__ int __hostcall_call(const char* name, Call* call, u32 site) {
  Context* context = attached();
  return int(context ? call_host(*context, site_id(site), name, *call) : CallStatus::unknown);
}
}
