// Uses all of hc:: as the releases have it. Each line that it prints is a fact of the record, so
// add to it, and change nothing.
#include <hostcall.cuh>

template <class Wanted, class Found>
struct Is {
  static constexpr bool value = false;
};
template <class T>
struct Is<T, T> {
  static constexpr bool value = true;
};

#define SHOW(Type, ...)                                      \
  do {                                                       \
    static_assert(Is<Type, decltype(__VA_ARGS__)>::value);   \
    hc::print(#__VA_ARGS__ " is the " #Type, (__VA_ARGS__)); \
  } while (0)
#define DO(...) (__VA_ARGS__), printf("%s\n", #__VA_ARGS__)

__global__ void use(float* values) {
  hc::print("hc::print:", 1, -2ll, 3u, 0.1f, 0.1, true, 'c', (void*)16);
  SHOW(bool, hc::first(1));
  SHOW(bool, hc::every(2));
  SHOW(bool, hc::flush());
  DO(hc::mark("name"));
  DO(hc::mark("name", 1));

  SHOW(bool, HC_CHECK(values));
  SHOW(bool, HC_CHECK(values, "message"));
  SHOW(bool, HC_CHECK(!values, "message %d", 1));
  SHOW(float, HC_FINITE(1.5f));
  SHOW(double, HC_FINITE(1.5));

  hc::span<float> span(values, 2);
  DO(span[1] = 3);
  SHOW(float&, span[1]);
  SHOW(size_t, span.size());
  SHOW(float&, *(span.data() + 1));
  SHOW(bool, __hostcall_boundscheck);

  hc::result<int> result = hc::call<int>("twice", 4);
  SHOW(int, result.value);
  SHOW(bool, result.ok());
  SHOW(hc::status, result.status);
  SHOW(int, hc::call_warp<int>("twice", 5).value);
  SHOW(int, hc::call_block<int>("twice", 6).value);
  SHOW(bool, hc::call("take", hc::span(values, 2)).ok());
  SHOW(bool, hc::call_warp("take", span).ok());
  SHOW(bool, hc::call_block("take", span).ok());
  DO(hc::post("take", span));
  SHOW(double, hc::call<double>("add", true, (signed char)1, short(1), 1, 1ll, 1.f, 1.).value);
  SHOW(bool, hc::call<bool>("any", (unsigned char)1, (unsigned short)1, 1u, 1ull).value);

  SHOW(hc::status, hc::status::ok);
  SHOW(hc::status, hc::status::unknown);
  SHOW(hc::status, hc::status::mismatch);
  SHOW(hc::status, hc::status::raised);
  SHOW(hc::status, hc::status::timeout);
}
