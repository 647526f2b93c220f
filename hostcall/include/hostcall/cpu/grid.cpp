// Runs a grid on CPU threads. Each takes whole blocks, and runs a block's threads one after
// another: as plain calls, or as fibers that take turns between barriers.
#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "../failure.h"
#include "cores.h"

namespace hostcall::cpu {
namespace {

// What the workers of one launch share.
struct Launch {
  const Kernel& kernel;
  void** arguments;
  Thread common;
  bool barriers;

  std::atomic<u64> next_block{0};
  std::atomic<u32> next_worker{0};
  std::atomic<Outcome> outcome{Outcome::done};
  std::atomic<u64> deadline{~0ull};  // after a failure, blocks go on starting so as to be counted
};

uint3 unflatten(u64 index, uint3 size) {
  return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)};
}

u64 volume(uint3 size) { return u64(size.x) * size.y * size.z; }

// One CPU thread's part in a launch. It takes blocks until none is left.
class Worker {
 public:
  explicit Worker(Launch& launch) : launch_(launch), threads_(volume(launch.common.block_size)) {}

  void run() {
    current = this;
    self = launch_.common;
    if (launch_.barriers && !make_stacks()) return fail(Outcome::no_stacks);
    for (u64 block; (block = launch_.next_block++) < volume(self.grid_size);) {
      if (now() > launch_.deadline) break;
      self.block = unflatten(block, self.grid_size);
      launch_.barriers ? run_fibers() : run_calls();
    }
    if (stacks_) munmap(stacks_, threads_ * stack_bytes);
  }

  [[noreturn]] void abandon(Outcome why) {
    fail(why);
    broken_ = true;
    if (launch_.barriers) setcontext(&scheduler_);
    _longjmp(next_thread_, 1);
  }

  int barrier(bool vote) {
    votes_ += vote;
    Fiber& fiber = fibers_[running_];
    fiber.waiting = true;
    swapcontext(&fiber.context, &scheduler_);
    return last_votes_;
  }

  static inline thread_local Worker* current;

 private:
  static constexpr size_t stack_bytes = 640 << 10;  // a GPU thread may have 512 KiB

  // A kernel thread with a stack of its own, so that it can stop at a barrier.
  struct Fiber {
    ucontext_t context;
    bool waiting;
  };

  void fail(Outcome why) {
    Outcome none = Outcome::done;
    if (launch_.outcome.compare_exchange_strong(none, why))
      launch_.deadline = now() + (why == Outcome::assertion ? 4 * counting_limit : 0);
  }

  static void run_thread() {
    current->launch_.kernel.run(current->launch_.arguments);
    thread_returned();
  }

  void enter_thread() {
    self.thread = unflatten(running_, self.block_size);
    self.slot = number_ * 1024 + running_;
  }

  void run_calls() {
    running_ = 0;
    if (_setjmp(next_thread_)) running_++;
    for (; running_ < threads_; running_++) {
      enter_thread();
      run_thread();
    }
  }

  bool make_stacks() {
    void* memory = mmap(nullptr, threads_ * stack_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) return false;
    stacks_ = static_cast<char*>(memory);
    fibers_.resize(threads_);
    return true;
  }

  void run_fibers() {
    for (u32 i = 0; i < threads_; i++) {
      ucontext_t& context = fibers_[i].context;
      getcontext(&context);
      context.uc_stack = {stacks_ + i * stack_bytes, 0, stack_bytes};
      context.uc_link = &scheduler_;
      makecontext(&context, run_thread, 0);
      fibers_[i].waiting = true;
    }
    // A thread that has returned counts as arrived, as on a GPU. One that has failed does not.
    broken_ = false;
    for (bool waiting = true; waiting && !broken_;) {
      waiting = false;
      last_votes_ = votes_;
      votes_ = 0;
      for (running_ = 0; running_ < threads_; running_++) {
        Fiber& fiber = fibers_[running_];
        if (!fiber.waiting) continue;
        fiber.waiting = false;
        enter_thread();
        swapcontext(&scheduler_, &fiber.context);
        waiting |= fiber.waiting;
      }
    }
  }

  Launch& launch_;
  const u32 threads_;
  const u32 number_ = launch_.next_worker++;
  u32 running_ = 0;
  jmp_buf next_thread_;

  char* stacks_ = nullptr;
  std::vector<Fiber> fibers_;
  ucontext_t scheduler_;
  int votes_ = 0, last_votes_ = 0;
  bool broken_ = false;
};

}  // namespace

void* dynamic_shared() {
  alignas(128) static thread_local char bytes[256 << 10];  // MAX_SHARED_BYTES in devices/cpu.py
  return bytes;
}

void abandon(Outcome why) { Worker::current->abandon(why); }
int barrier(bool vote) { return Worker::current->barrier(vote); }

// `shape` is the grid and then the block. Returns when the grid has run.
extern "C" Outcome __hostcall_launch(const Kernel* kernels, u32 index, void** arguments,
                                     const uint3* shape, u32 id, bool barriers) {
  Launch launch{kernels[index], arguments, {{}, {}, shape[1], shape[0], id, index, 0}, barriers};
  // Never so few that blocks cannot overlap, or a small machine would hide a kernel's races.
  u64 workers = std::min(volume(shape[0]), std::clamp<u64>(usable_cores(), 4, 64));
  std::vector<std::thread> helpers;
  while (helpers.size() + 1 < workers) helpers.emplace_back([&] { Worker(launch).run(); });
  Worker(launch).run();
  for (std::thread& helper : helpers) helper.join();
  fflush(stdout);  // what was printed with no job attached
  return launch.outcome;
}

}  // namespace hostcall::cpu
