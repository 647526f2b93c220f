// `hostcall nvcc` puts this before the host code of each translation unit. It passes the CUDA
// runtime's launches and synchronizes by the interposer, which is loaded only under `hostcall run`.
//
// The code that follows has been preprocessed already, so no system header can be included here.
// It may be as old as C++03.
#pragma once
#pragma GCC system_header

#include "unit.h"

#define HOSTCALL_REAL(name) __asm__(#name) __attribute__((weak, visibility("default")))
#define HOSTCALL_PRAGMA(text) _Pragma(#text)

extern "C" {
char* __hostcall_getenv(const char*) HOSTCALL_REAL(secure_getenv);  // none for a setuid program
void* __hostcall_dlopen(const char*, int) HOSTCALL_REAL(dlopen);
void* __hostcall_dlsym(void*, const char*) HOSTCALL_REAL(dlsym);
int __hostcall_get_device(int*) HOSTCALL_REAL(cudaGetDevice);
int __hostcall_get_address(void**, const void*) HOSTCALL_REAL(cudaGetSymbolAddress);
int __hostcall_peek_error() HOSTCALL_REAL(cudaPeekAtLastError);
int __hostcall_take_error() HOSTCALL_REAL(cudaGetLastError);
}

#pragma GCC visibility push(hidden)
namespace __hostcall {

// The interposer's functions, which are null when it is not loaded.
struct Stub {
  void (*add)(const HostcallUnit*);
  void (*remove)(const HostcallUnit*);
  void (*launching)();
  void (*synchronized)(int failed);
  void (*resetting)();

  Stub() : add(), remove(), launching(), synchronized(), resetting() {
    const char* path = __hostcall_getenv("HOSTCALL_STUB");
    void* library = path && __hostcall_dlopen ? __hostcall_dlopen(path, 2) : 0;
    if (!library) return;
    *(void**)&add = __hostcall_dlsym(library, "hostcall_add");
    *(void**)&remove = __hostcall_dlsym(library, "hostcall_remove");
    *(void**)&launching = __hostcall_dlsym(library, "hostcall_launching");
    *(void**)&synchronized = __hostcall_dlsym(library, "hostcall_synchronized");
    *(void**)&resetting = __hostcall_dlsym(library, "hostcall_resetting");
  }
};

inline const Stub& stub() {
  static const Stub loaded;
  return loaded;
}

// A failure of ours must not become the program's last error.
inline int locate(void** address, const void* anchor) {
  int before = __hostcall_peek_error();
  int status = __hostcall_get_address(address, anchor);
  if (status && !before) __hostcall_take_error();
  return status;
}

// Tells the interposer of a translation unit, for as long as the unit is loaded.
struct Registration : HostcallUnit {
  Registration(unsigned its_layout, const void* its_anchor) {
    layout = its_layout;
    anchor = its_anchor;
    current_device = __hostcall_get_device;
    locate = __hostcall::locate;
    if (stub().add) stub().add(this);
  }
  ~Registration() {
    if (stub().remove) stub().remove(this);
  }
};

}  // namespace __hostcall
#pragma GCC visibility pop

// No argument of these functions is floating, so words forward them all: six fit in registers, and
// a launch has eight. The real one is weak because not every CUDA has every one.
#define HOSTCALL_SIX(t) t a, t b, t c, t d, t e, t f
#define HOSTCALL_EIGHT(t) HOSTCALL_SIX(t), t g, t h
#define HOSTCALL_WRAP(name, WORDS, before, after)                                                  \
  extern "C" int __hostcall_real_##name(WORDS(long)) HOSTCALL_REAL(name);                          \
  extern "C" __attribute__((weak, visibility("hidden"))) int __hostcall_wrap_##name(WORDS(long)) { \
    const __hostcall::Stub& stub = __hostcall::stub();                                             \
    before;                                                                                        \
    int status = __hostcall_real_##name(WORDS());                                                  \
    after;                                                                                         \
    return status;                                                                                 \
  }                                                                                                \
  HOSTCALL_PRAGMA(redefine_extname name __hostcall_wrap_##name)

#define HOSTCALL_LAUNCH(name, WORDS)                                 \
  HOSTCALL_WRAP(name, WORDS, if (stub.launching) stub.launching(), ) \
  HOSTCALL_WRAP(name##_ptsz, WORDS, if (stub.launching) stub.launching(), )
#define HOSTCALL_WAIT(name) \
  HOSTCALL_WRAP(name, HOSTCALL_SIX, , if (stub.synchronized) stub.synchronized(status))

HOSTCALL_LAUNCH(__cudaLaunchKernel, HOSTCALL_EIGHT)
HOSTCALL_LAUNCH(cudaLaunchKernel, HOSTCALL_EIGHT)
HOSTCALL_LAUNCH(cudaLaunchCooperativeKernel, HOSTCALL_EIGHT)
HOSTCALL_LAUNCH(cudaLaunchKernelExC, HOSTCALL_SIX)
HOSTCALL_LAUNCH(cudaGraphLaunch, HOSTCALL_SIX)
HOSTCALL_LAUNCH(cudaStreamBeginCapture, HOSTCALL_SIX)  // since attaching could break a capture

HOSTCALL_WAIT(cudaDeviceSynchronize)
HOSTCALL_WAIT(cudaEventSynchronize)
HOSTCALL_WAIT(cudaStreamSynchronize)
HOSTCALL_WAIT(cudaStreamSynchronize_ptsz)
HOSTCALL_WAIT(cudaMemcpy)
HOSTCALL_WAIT(cudaMemcpy_ptds)

HOSTCALL_WRAP(cudaDeviceReset, HOSTCALL_SIX, if (stub.resetting) stub.resetting(), )
