// Counting the collectives of torch's gloo, which launch no kernel. These are the members of
// ProcessGroupGloo that begin one and end it.
#include "hangs/host_state.h"
#include "hooks/binding.h"
#include "process/clock.h"

namespace hostcall {

#define GLOO "_ZN4c10d16ProcessGroupGloo"
#define GLOO_ENQUEUE                                                                              \
  GLOO "7enqueueEN3c1013intrusive_ptrINS0_9AsyncWorkENS1_6detail34intrusive_target_default_null_" \
       "typeIS3_EEEE"
#define GLOO_FINISH GLOO "9AsyncWork14finishWorkGlooEv"
#define GLOO_FAIL GLOO "9AsyncWork19finishWorkGlooErrorERKNSt15__exception_ptr13exception_ptrE"
EXPORT void gloo_enqueue(void* group, void* work) asm(GLOO_ENQUEUE);
EXPORT void gloo_finish(void* work) asm(GLOO_FINISH);
EXPORT void gloo_fail(void* work, void* error) asm(GLOO_FAIL);

void gloo_enqueue(void* group, void* work) {
  guarded([] {
    if (intercepting()) note_collective("", Stack());
  });
  change_host_state([](HostState& memory) { memory.gloo_begun++; });
  PASS_ON(gloo_enqueue, GLOO_ENQUEUE, group, work);
}

void gloo_finish(void* work) {
  change_host_state([](HostState& memory) { memory.gloo_finished++; });
  PASS_ON(gloo_finish, GLOO_FINISH, work);
}

void gloo_fail(void* work, void* error) {
  change_host_state([](HostState& memory) {
    memory.gloo_finished++;
    memory.gloo_failed_at = unix_now();
  });
  PASS_ON(gloo_fail, GLOO_FAIL, work, error);
}

}  // namespace hostcall
