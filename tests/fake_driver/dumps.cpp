// Core dumps. Each is a copy of the file that FAKE_DUMP names, with the current context's
// handle in place of the bytes "context?". As the real driver does, it then lets the device run on
// for a while, and says that an assert was a failed launch. With FAKE_LATE_DUMP the error comes
// first, and with FAKE_DUMP_CRASHES the process dies in the middle.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "fake.h"

namespace {

std::map<int, std::string> settings{{CU_COREDUMP_TRIGGER_HOST, "\1"}};

bool is_on(int name) { return settings[name].c_str()[0]; }

void write_dump(CUcontext context) {
  std::ifstream file(getenv("FAKE_DUMP") ? getenv("FAKE_DUMP") : "");
  std::string content(std::istreambuf_iterator<char>(file), {});
  for (size_t at; (at = content.find("context?")) != content.npos;)
    std::memcpy(&content[at], &context, sizeof context);
  // More than a pipe holds, as a real one is.
  std::ofstream pipe(settings[CU_COREDUMP_FILE].c_str());
  pipe << content << std::string(1 << 17, '\0');
  if (getenv("FAKE_DUMP_CRASHES")) kill(getpid(), SIGSEGV), pause();
}

}  // namespace

void fail(CUresult fault) {
  if (current->fault) return;
  std::unique_lock no_query(querying, std::defer_lock);
  if (getenv("FAKE_LATE_POLLS")) no_query.lock(), usleep(20'000);
  if (fault != CUDA_ERROR_ASSERT)
    ask_kernel_driver();
  else if (!getenv("FAKE_OTHER_DRIVER"))
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::chrono::steady_clock::time_point silent_until;
  if (is_on(CU_COREDUMP_ENABLE_ON_EXCEPTION)) {
    if (getenv("FAKE_CUDA_12_4") &&
        (is_on(CU_COREDUMP_TRIGGER_HOST) || !is_on(CU_COREDUMP_LIGHTWEIGHT)))
      abort();
    if (getenv("FAKE_LATE_DUMP")) {
      std::thread([context = current] { usleep(700'000), write_dump(context); }).detach();
    } else {
      write_dump(current);
      silent_until = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
    }
    if (fault == CUDA_ERROR_ASSERT) fault = CUDA_ERROR_LAUNCH_FAILED;
  }
  for (CUcontext context : getenv("FAKE_FAULTS_STAY") ? std::vector{current} : live_contexts()) {
    context->silent_until = silent_until;
    context->fault = fault;
  }
}

API cuCoredumpGetAttributeGlobal(CUcoredumpSettings name, void* value, size_t* size) {
  if (getenv("FAKE_CUDA_12_4") && name == CU_COREDUMP_GENERATION_FLAGS)
    return CUDA_ERROR_INVALID_VALUE;
  std::memset(value, 0, *size);
  settings[name].copy(static_cast<char*>(value), *size);
  return CUDA_SUCCESS;
}

API cuCoredumpSetAttributeGlobal(CUcoredumpSettings name, void* value, size_t* size) {
  if (getenv("FAKE_REFUSES_DUMPS")) return CUDA_ERROR_NOT_SUPPORTED;
  settings[name].assign(static_cast<char*>(value), *size);
  if (name != CU_COREDUMP_ENABLE_USER_TRIGGER || !is_on(name)) return CUDA_SUCCESS;
  mkfifo(settings[CU_COREDUMP_PIPE].c_str(), 0600);
  std::thread([pipe = open(settings[CU_COREDUMP_PIPE].c_str(), O_RDWR)] {
    for (char request; read(pipe, &request, 1) == 1;) write_dump(current);
  }).detach();
  return CUDA_SUCCESS;
}
