// What a hung driver looks like from the host: an assert is reported, and the kernel goes on.
#include <hostcall/failure.h>

__device__ inline void fail_and_go_on(hostcall::Context* context) {
  const char* message = "never heard of";
  hostcall::report_failure(*context, hostcall::FailureKind::assertion, 0, 7, "%s", &message);
  for (auto start = hostcall::now(); hostcall::now() - start < 30000000000ull;)
    hostcall::nap(1000000);
}
