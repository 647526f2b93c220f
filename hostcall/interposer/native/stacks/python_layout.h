// Offsets in CPython's structures, which stay the same within a minor version. The interposer reads
// the calling thread's frames by them, and the companion those of every thread.
#pragma once

namespace hostcall {

struct PythonLayout {
  static constexpr int none = -1;
  static constexpr int owned_by_c = 3;  // and above: a frame that stands for native code

  int minor;
  int top, through;  // the thread's innermost frame, or a structure that has it at `through`
  int previous, code, instruction, owner;                // in a frame
  int file, name, first_line, bytecode, version, lines;  // in a code object
  int thread_id;                                         // the system's, in a thread
  int ascii, wide;                                       // where the characters of a string begin
  // The first interpreter in the runtime, and the first thread in that. From 3.13, these two say
  // where in the runtime those offsets are found.
  int interpreters, threads;
};

}  // namespace hostcall
