// A program that links the driver, and does what only native code can: `habits IMAGE HABIT`.
#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

static const char* image;

static CUfunction begin(int device = 0) {
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxSetCurrent(context);
  if (cuModuleLoad(&module, image) || cuModuleGetFunction(&kernel, module, "first")) abort();
  return kernel;
}

static int launch(CUfunction kernel, const char* script, CUstream stream = nullptr) {
  void* arguments[] = {&script};
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

// The handler is likely to interrupt a hook.
static int exit_in_handler() {
  CUfunction kernel = begin();
  launch(kernel, "print begun"), cuCtxSynchronize();
  signal(SIGALRM, [](int) { exit(3); });
  itimerval soon{{}, {0, 2000}};
  setitimer(ITIMER_REAL, &soon, nullptr);
  while (true) launch(kernel, ""), cuStreamQuery(nullptr);
}

// Threads that start, load, launch, allocate and fail at once, on two devices.
static int crowd() {
  cuDevicePrimaryCtxRetain(new CUcontext, 0), cuDevicePrimaryCtxRetain(new CUcontext, 1);
  std::vector<std::thread> threads;
  for (int index = 0; index < 4; index++)
    threads.emplace_back([=] {
      CUfunction kernel = begin(index % 2);
      CUstream stream;
      CUdeviceptr block;
      CUgraph graph;
      CUgraphExec replay;
      cuStreamCreate(&stream, 0);
      cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), launch(kernel, "", stream);
      cuStreamEndCapture(stream, &graph), cuGraphInstantiateWithFlags(&replay, graph, 0);
      for (int turn = 0; turn < 50; turn++) {
        cuMemAlloc(&block, 256), launch(kernel, "print x;malloc 64;free", stream);
        cuGraphLaunch(replay, stream), cuStreamSynchronize(stream), cuMemFree(block);
      }
      cuStreamDestroy(stream);
    });
  for (auto& thread : threads) thread.join();
  cuDevicePrimaryCtxReset(1);
  launch(begin(), "stray");
  while (!cuCtxSynchronize()) usleep(1000);
  return 7;
}

// Threads launch into one stream while modules are unloaded, and one is after the launch that
// fails.
static int share_stream() {
  CUfunction kernel = begin();
  CUcontext context;
  CUstream stream;
  cuCtxGetCurrent(&context), cuStreamCreate(&stream, 0), launch(kernel, "", stream);
  auto unload = [] {
    CUmodule module;
    cuModuleLoad(&module, image), cuModuleUnload(module);
  };
  std::vector<std::thread> threads;
  for (int index = 0; index < 4; index++)
    threads.emplace_back([=] {
      cuCtxSetCurrent(context);
      for (int turn = 0; turn < 2000; turn++) {
        launch(kernel, "", stream);
        if (turn % 100 == 0) cuStreamSynchronize(stream);
        if (!index && turn % 200 == 0) unload();
      }
    });
  for (auto& thread : threads) thread.join();
  cuStreamSynchronize(stream);
  for (const char* script : {"", "stray"}) launch(kernel, script, stream);  // from a known site
  unload();
  while (!cuCtxSynchronize()) usleep(1000);
  return 7;
}

// Its handler runs after hostcall's, and the module that frees has not launched before.
static int free_at_exit() {
  static CUfunction frees;
  atexit([] { puts(launch(frees, "free") || cuCtxSynchronize() ? "failed" : "freed"); });
  frees = begin();
  return launch(begin(), "malloc 64") || cuCtxSynchronize();
}

static int close_at_exit() {
  atexit([] {
    for (int descriptor = 3; descriptor < 256; descriptor++) close(descriptor);
    usleep(300'000), puts("closed");
  });
  return launch(begin(), "malloc 8;free") || cuCtxSynchronize();
}

// The library's constructor writes to descriptor 99, and a little later allocates.
static int launch_during_load() {
  CUfunction kernel = begin();
  int ends[2];
  if (pipe(ends) || dup2(ends[1], 99) < 0) return 1;
  std::thread loading([] { dlopen("./allocates.so", RTLD_NOW); });
  if (char begun; read(ends[0], &begun, 1) != 1) abort();
  launch(kernel, "print x"), cuCtxSynchronize(), loading.join();
  return puts("loaded"), 0;
}

static int fork_while_printing() {
  CUfunction kernel = begin();
  for (int turn = 0; turn < 300; turn++) {
    for (int line = 0; line < 50; line++) launch(kernel, "print a line of a length that is usual");
    fflush(nullptr);
    if (!fork()) exit(0);
    wait(nullptr);
  }
  return cuCtxSynchronize();
}

#ifndef SANITIZED

// While this is above zero, the interposer gets one in so many blocks refused.
static std::atomic<int> period, count;
extern "C" void* __libc_malloc(size_t);
extern "C" void* malloc(size_t size) {
  Dl_info caller;
  bool refuses = period && dladdr(__builtin_return_address(0), &caller) &&
                 strstr(caller.dli_fname, "hostcall") && ++count % period == 0;
  return refuses ? nullptr : __libc_malloc(size);
}

static int no_memory() {
  CUfunction kernel = begin();
  launch(kernel, "print before"), cuCtxSynchronize();
  int errors = 0;
  for (int turn = 1; turn <= 40; turn++) {
    CUstream stream;
    CUdeviceptr block;
    period = 41 - turn;
    errors |= cuStreamCreate(&stream, 0) | cuMemAlloc(&block, 64) | launch(kernel, "", stream) |
              cuStreamSynchronize(stream) | cuMemFree(block) | cuStreamDestroy(stream);
  }
  period = 0;
  launch(kernel, "print after"), cuCtxSynchronize();
  return errors;
}

#endif

int main(int, char** given) {
  image = given[1];
  std::string habit = given[2];
#ifndef SANITIZED
  if (habit == "no_memory") return no_memory();
#endif
  if (habit == "share_stream") return share_stream();
  if (habit == "free_at_exit") return free_at_exit();
  if (habit == "close_at_exit") return close_at_exit();
  if (habit == "launch_during_load") return launch_during_load();
  if (habit == "fork_while_printing") return fork_while_printing();
  return habit == "crowd" ? crowd() : exit_in_handler();
}
