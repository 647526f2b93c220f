// The CPU backend renames each call of printf, assert, malloc, free, new and delete to a function
// of its own, made by one of these macros, which passes the site on to the runtime.
#pragma once

#include <stdarg.h>
#include <stddef.h>

namespace hostcall::cpu {
// For each entry of the module's table of sites, the index of its kernel.
extern const unsigned site_kernels[] __attribute__((visibility("hidden")));

int print_at(unsigned site, const char* format, va_list arguments);
int print_alone_at(unsigned site, const char* format);
[[noreturn]] void assert_at(unsigned site, const char* message, const char* file, unsigned line);
int check_at(unsigned site, const char* text, const void* data);
int bounds_at(unsigned site, const char* text, const void* data);
int first_at(unsigned site, const char* text, const void* data);
int every_at(unsigned site, const char* text, const void* data);
int flush_at(unsigned site, const char* text, const void* data);
int mark_at(unsigned site, const char* text, const void* data);
int call_at(unsigned site, const char* text, const void* data);
void* allocate_at(unsigned site, size_t size, size_t alignment);
void release_at(unsigned site, void* block);
}  // namespace hostcall::cpu

#define HOSTCALL_SITE(result, number) \
  extern "C" __attribute__((visibility("hidden"))) result __hostcall_site_##number

#define HOSTCALL_PRINTF(number, site)                             \
  HOSTCALL_SITE(int, number)(const char* format, ...) {           \
    va_list arguments;                                            \
    va_start(arguments, format);                                  \
    int count = hostcall::cpu::print_at(site, format, arguments); \
    va_end(arguments);                                            \
    return count;                                                 \
  }
#define HOSTCALL_PRINTF_ALONE(number, site)             \
  HOSTCALL_SITE(int, number)(const char* format) {      \
    return hostcall::cpu::print_alone_at(site, format); \
  }
#define HOSTCALL_ASSERT(number, site)                                                 \
  HOSTCALL_SITE(void, number)(const char* message, const char* file, unsigned line) { \
    hostcall::cpu::assert_at(site, message, file, line);                              \
  }
#define HOSTCALL_MALLOC(number, site) \
  HOSTCALL_SITE(void*, number)(size_t size) { return hostcall::cpu::allocate_at(site, size, 0); }
#define HOSTCALL_ALIGNED_MALLOC(number, site)                   \
  HOSTCALL_SITE(void*, number)(size_t size, size_t alignment) { \
    return hostcall::cpu::allocate_at(site, size, alignment);   \
  }
#define HOSTCALL_SERVICE(name, number, site)                       \
  HOSTCALL_SITE(int, number)(const char* text, const void* data) { \
    return hostcall::cpu::name##_at(site, text, data);             \
  }
#define HOSTCALL_FREE(number, site) \
  HOSTCALL_SITE(void, number)(void* block) { hostcall::cpu::release_at(site, block); }
