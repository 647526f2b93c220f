// Asking the program's Python after a fault: for the types and shapes of its tensors, and for its
// kernels with line tables. adapters/boot/_hostcall_answers.py gives the functions, which take the
// GIL.
#include <chrono>
#include <thread>

#include "process/process.h"

namespace hostcall {
namespace {

// Writes the answer, and returns its size.
using Answerer = size_t (*)(const char* question, char* out, size_t room);

// Each subject has a lock of its own.
struct Offer {
  Answerer answer = nullptr;
};
struct Tensors : Offer {};
struct Kernels : Offer {};

// On a busy host, Python can come to its exit before the companion has asked.
struct Expected {
  std::atomic<bool> are_coming = false;
};

void await_questions() {
  using namespace std::chrono_literals;
  std::atomic<bool>& are_coming = per_process<Expected>().are_coming;
  auto deadline = std::chrono::steady_clock::now() + 3s;
  while (are_coming && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(2ms);
  are_coming = false;
}

// It waits for a call that is under way, so the caller must not hold the GIL.
template <class Subject>
void set(Answerer answer) {
  guarded([&] {
    if (!answer) await_questions();
    Locked<Subject>()->answer = answer;
  });
}

// For the companion, on a thread that can wait for as long as the program keeps the GIL.
template <class Subject>
size_t ask(const char* question, char* out, size_t room) {
  Locked<Subject> subject;
  return subject->answer ? subject->answer(question, out, room) : 0;
}

}  // namespace

EXPORT void hostcall_expect_questions(int are_coming) {
  per_process<Expected>().are_coming = are_coming;
}

EXPORT void hostcall_set_tensor_lister(Answerer answer) { set<Tensors>(answer); }
EXPORT size_t hostcall_list_tensors(char* out, size_t room) { return ask<Tensors>("", out, room); }

EXPORT void hostcall_set_recompiler(Answerer answer) { set<Kernels>(answer); }
EXPORT size_t hostcall_recompile(const char* kernels, char* out, size_t room) {
  return ask<Kernels>(kernels, out, room);
}

}  // namespace hostcall
