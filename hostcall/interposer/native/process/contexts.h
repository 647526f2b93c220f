// Finding out from the driver which context a call is for.
#pragma once

#include "hooks/driver.h"

namespace hostcall {

// A context that can have a job. A green context is part of its device's primary one, whose
// modules, memory and faults it shares.
struct ContextKey {
  CUcontext handle = nullptr;
  u64 id = 0;  // a handle is used again after a reset

  explicit operator bool() const { return handle; }
  bool operator==(const ContextKey&) const = default;
};

// Where the work of a stream runs. That need not be the calling thread's context.
struct StreamPlace {
  ContextKey context;
  u64 id = 0;                 // which tells it from the context's other streams
  CUstream handle = nullptr;  // never null, which means different streams to different callers
  CUgreenCtx green = nullptr;
  bool is_elsewhere = false;  // in a context that is not current

  // The context to make current for our own calls about it, if any.
  CUcontext to_enter() const { return is_elsewhere ? context.handle : nullptr; }
};

// What null means to the caller.
inline CUstream handle_of(CUstream stream, bool per_thread) {
  return stream ? stream : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

// Each is empty if there is none.
StreamPlace place_of(CUstream stream, bool per_thread);
inline ContextKey current_context() { return place_of(nullptr, false).context; }

// Makes a context current for a while. With null it does nothing.
class InContext {
 public:
  explicit InContext(CUcontext context) {
    if (context) enter(context);
  }
  ~InContext() {
    if (has_changed_) leave();
  }
  InContext(const InContext&) = delete;

 private:
  [[gnu::cold, gnu::noinline]] void enter(CUcontext context) {
    DRIVER(cuCtxGetCurrent)(&before_);
    has_changed_ = context != before_ && !DRIVER(cuCtxSetCurrent)(context);
  }
  [[gnu::cold, gnu::noinline]] void leave() { DRIVER(cuCtxSetCurrent)(before_); }

  CUcontext before_ = nullptr;
  bool has_changed_ = false;
};

// Keeps our calls from spoiling a capture that the program has begun.
class RelaxedCapture {
 public:
  RelaxedCapture() { DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }
  ~RelaxedCapture() { DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace hostcall
