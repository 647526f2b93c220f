// The CPU's counterpart of runtime.cu. Each call goes to the C library while no job is attached.
#include <stdio.h>
#include <string.h>

#include <algorithm>

#include "../call.h"
#include "../heap.h"
#include "../progress.h"
#include "sites.h"

extern "C" {
// Global hooks fill these when the module has loaded.
hostcall::Context* __hostcall_context;
hostcall::u32 __hostcall_first_site;
}

namespace hostcall::cpu {
namespace {

Context* attached() {
  Context* context = __hostcall_context;
  return context && context->attached() ? context : nullptr;
}

// `site` is an index into the module's table, and above bit 16 the number of further entries. They
// are in the order of their kernels, and the last is for a kernel that has none of the others.
u32 site_id(u32 site) {
  const u32* first = site_kernels + u16(site);
  const u32* last = first + (site >> 16);
  const u32* found = std::lower_bound(first, last, self.kernel);
  return __hostcall_first_site + u32((*found == self.kernel ? found : last) - site_kernels);
}

}  // namespace

int print_at(u32 site, const char* format, va_list arguments) {
  Context* context = attached();
  if (!context) return format ? vprintf(format, arguments) : -1;

  // Lay the arguments out as a CUDA compiler does. Each needs a character of the format at least.
  alignas(8) char buffer[max_format_bytes * 8];
  ArgumentOffsets offsets;
  auto put = [&](auto value) { memcpy(buffer + offsets.next(sizeof value), &value, sizeof value); };
  u32 size = format ? strnlen(format, max_format_bytes) : 0;
  for_each_conversion(format, size, [&](const Conversion& c) {
    if (c.width == starred) put(va_arg(arguments, int));
    if (c.precision == starred) put(va_arg(arguments, int));
    if (c.argument == Argument::int32)
      put(va_arg(arguments, int));
    else if (c.argument == Argument::real && c.length >= Length::ll)
      put(double(va_arg(arguments, long double)));
    else if (c.argument == Argument::real)
      put(va_arg(arguments, double));
    else if (c.argument != Argument::none)
      put(va_arg(arguments, u64));
  });
  return print(*context, site_id(site), format, buffer);
}

int print_alone_at(u32 site, const char* format) {
  Context* context = attached();
  if (!context) return format ? printf(format, 0) : -1;
  return print(*context, site_id(site), format, nullptr);
}

void assert_at(u32 site, const char* message, const char* file, u32 line) {
  if (Context* context = attached())
    report_failure(*context, FailureKind::assertion, site_id(site), line, "%s", &message);
  else
    fprintf(stderr, "%s:%u: Assertion `%s` failed.\n", file, line, message);
  abandon(Outcome::assertion);
}

int check_at(u32 site, const char* format, const void* arguments) {
  if (Context* context = attached()) report_check(*context, site_id(site), format, arguments);
  return 0;
}

int bounds_at(u32 site, const char*, const void* values) {
  if (Context* context = attached()) report_bounds(*context, site_id(site), values);
  abandon(Outcome::assertion);
}

int first_at(u32 site, const char*, const void* count) {
  Context* context = attached();
  return !context || among_first(*context, site_id(site), reinterpret_cast<u64>(count));
}

int every_at(u32 site, const char*, const void* count) {
  Context* context = attached();
  return !context || on_interval(*context, site_id(site), reinterpret_cast<u64>(count));
}

int flush_at(u32, const char*, const void*) {
  Context* context = attached();
  return context && flush(*context);
}

static thread_local bool has_marked;

int mark_at(u32 site, const char* name, const void* value) {
  if (Context* context = attached())
    set_marker(*context, site_id(site), name, reinterpret_cast<u64>(value));
  return has_marked = true;
}

void thread_returned() {
  if (Context* context = has_marked ? attached() : nullptr) leave_marker(*context);
}

int call_at(u32 site, const char* name, const void* call) {
  Context* context = attached();
  return int(context ? call_host(*context, site_id(site), name, *(Call*)call)
                     : CallStatus::unknown);
}

void* allocate_at(u32 site, size_t size, size_t alignment) {
  Context* context = attached();
  if (!context) return native_malloc(size, alignment);
  return allocate(*context, site_id(site), size, alignment);
}

void release_at(u32 site, void* block) {
  Context* context = __hostcall_context;
  if (!context) return native_free(block);
  release(*context, site_id(site), block);
}

}  // namespace hostcall::cpu
