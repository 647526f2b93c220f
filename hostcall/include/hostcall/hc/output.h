// Typed printing, limits on printing, and warp markers.
#pragma once

#include "services.h"

namespace hc {
namespace detail {

// With the digits that tell any two values of the type apart.
template <class T>
HC_CONSTEXPR const char* conversion() {
  using Promoted = decltype(promote(*static_cast<T*>(nullptr)));
  if (is_any<T, bool, char*, const char*>()) return "%s";
  if (is_any<T, char>()) return "%c";
  if (is_any<T, __nv_bfloat16>()) return "%.4g";
  if (is_any<T, __half>()) return "%.5g";
  if (is_any<T, float>()) return "%.9g";
  if (is_any<T, double>()) return "%.17g";
  if (is_any<Promoted, int>()) return "%d";
  if (is_any<Promoted, unsigned>()) return "%u";
  if (is_any<Promoted, long, long long>()) return "%lld";
  if (is_any<Promoted, unsigned long, unsigned long long>()) return "%llu";
  return "%p";
}

// The format that hc::print uses for these types.
template <class... T>
struct LineFormat {
  char text[6 * sizeof...(T) + 2]{};

  HC_CONSTEXPR LineFormat() {
    const char* parts[] = {conversion<T>()..., nullptr};
    int size = 0;
    for (int i = 0; parts[i]; i++) {
      if (i) text[size++] = ' ';
      for (const char* c = parts[i]; *c; c++) text[size++] = *c;
    }
    text[size] = '\n';
  }
};

// The format as a plain array, since NVRTC leaves out a constexpr constructor's work.
template <class Format, int left = sizeof(Format), char... chars>
struct Literal : Literal<Format, left - 1, Format().text[left - 1], chars...> {};
template <class Format, char... chars>
struct Literal<Format, 0, chars...> {
  static HC_INLINE const char* text() {
    static const char text[] = {chars...};
    return text;
  }
};

template <class T>
HC_INLINE auto printable(T value) {
  if constexpr (is_any<T, bool>())
    return value ? +"true" : +"false";
  else
    return promote(value);
}

}  // namespace detail

// The values, with spaces between them and a newline after.
template <class... T>
HC_INLINE void print(T... values) {
  (printf)(detail::Literal<detail::LineFormat<T...>>::text(), detail::printable(values)...);
}

// True for the first `count` threads that get here in this job.
HC_INLINE bool first(detail::At<unsigned long long> count) {
  count.announce();
  return HC_SERVICE(first, count, nullptr, reinterpret_cast<const void*>(count.value), 1);
}

// True for the first thread that gets here in this job, and for every `count`th after it.
HC_INLINE bool every(detail::At<unsigned long long> count) {
  count.announce();
  return HC_SERVICE(every, count, nullptr, reinterpret_cast<const void*>(count.value), 1);
}

// Returns when this thread's records are stored, or false when the job's patience has run out.
HC_INLINE bool flush() { return HC_SERVICE(flush, detail::At<int>(0), nullptr, nullptr, 0); }

// Sets this warp's marker, for `hostcall where`.
HC_INLINE void mark(detail::Name name, int value = 0) {
  detail::u64 both = hostcall::name_hash(name.value) >> 32 << 32 | unsigned(value);
  name.announce();
  HC_SERVICE(mark, name, name.value, reinterpret_cast<const void*>(both), 0);
}

}  // namespace hc
