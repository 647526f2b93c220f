// The members of torch's ProcessGroupGloo that the interposer binds to, by their names.
#include <unistd.h>

#include <exception>

namespace c10 {
namespace detail {
template <class>
struct intrusive_target_default_null_type;
}
template <class T, class = detail::intrusive_target_default_null_type<T>>
struct intrusive_ptr {
  ~intrusive_ptr() {}
};
}  // namespace c10

namespace c10d {
struct ProcessGroupGloo {
  struct AsyncWork {
    void finishWorkGloo();
    void finishWorkGlooError(const std::exception_ptr&);
  };
  void enqueue(c10::intrusive_ptr<AsyncWork>);
};
int calls;
void ProcessGroupGloo::enqueue(c10::intrusive_ptr<AsyncWork>) { calls++; }
void ProcessGroupGloo::AsyncWork::finishWorkGloo() { calls++; }
void ProcessGroupGloo::AsyncWork::finishWorkGlooError(const std::exception_ptr&) { calls++; }
}  // namespace c10d

// A collective that succeeds at once, or fails after so many seconds. Returns the calls so far.
extern "C" int collective(int seconds, bool fails) {
  c10d::ProcessGroupGloo().enqueue({});
  sleep(seconds);
  c10d::ProcessGroupGloo::AsyncWork work;
  fails ? work.finishWorkGlooError({}) : work.finishWorkGloo();
  return c10d::calls;
}
