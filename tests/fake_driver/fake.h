// A libcuda.so.1 for tests with no GPU.
//
// It loads real cubins and applies their relocations, but runs none of their code. A kernel's one
// argument is a script, such as "print hello;malloc 64", which each thread follows. Every call in
// it goes where the module's slot points: to CUDA's own service, or through a trampoline to
// precompiled.cu, which is compiled for the host.
//
// It has FAKE_DEVICES devices, or one. As on a real GPU, a fault ends every context of the process,
// unless FAKE_FAULTS_STAY is set.
//
// Other arguments can come before the script, and FAKE_PARAMETERS then has their sizes, as in
// "8 8 4". The step "stray PAGE ACCESS" faults at a page, and "violate ERROR ADDRESS OFFSET" with
// an error of a multiprocessor, in the GPU's own numbers, in hexadecimal.
//
// With FAKE_SCRIPT_IS_PARAMETER, the last of those is the script, so that hostcall keeps it.
//
// Before it reports a fault it asks the kernel driver, as libcuda does, unless FAKE_OTHER_DRIVER is
// set. That is kernel_driver.cpp. An assert has no such call, and takes a while.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define API extern "C" CUresult

struct CUfunc_st {
  CUmodule module;  // null in a library's kernel, which serves every context
  CUlibrary library;
  std::string name;
  char unused[56];
  const char* code;  // where driver 580 has it
};
static_assert(offsetof(CUfunc_st, code) == 0x68);

// A cubin in one context. Any other image has every function, and no slot or variable.
struct CUmod_st {
  explicit CUmod_st(const void* image);

  struct Symbol {
    char* address;
    size_t size;
  };
  std::map<std::string, Symbol> symbols;
  std::map<std::string, const uint64_t*> slots;  // by the service that each was meant for
  const char* bank = nullptr;                    // that holds them
  std::map<std::string, CUfunc_st> functions;
};

// A kernel. Or else it allocates a block, or with no size frees it.
struct CUgraphNode_st {
  CUfunction function;
  unsigned blocks, threads;
  std::string script;
  unsigned grid_id = 0;
  CUdeviceptr block = 0;
  size_t size = 0;
  std::vector<std::string> arguments;
};

struct CUgraph_st {
  std::vector<CUgraphNode_st> nodes;
  bool is_spoiled = false;  // by a call that its capture does not allow
};

struct CUstream_st {
  CUcontext context = nullptr;
  CUgraph capture = nullptr;
  bool stuck = false, is_for_graphics = false;
};

struct CUevent_st {
  CUcontext context;
  bool is_done = true;
};

struct CUctx_st {
  unsigned long long id = 0;  // zero if it is destroyed
  CUdevice device = 0;
  CUresult fault = CUDA_SUCCESS;
  CUmodule runtime = nullptr;  // precompiled.cu
  std::map<CUlibrary, CUmodule> libraries;
  std::vector<void*> blocks;  // that scripts have allocated and not freed
  CUstream_st legacy;
  unsigned grid_ids = 0;
  bool is_stuck = false, is_barred = false;
  bool has_stray_store = false;  // its kernel has ended, and the next wait finds the fault
  std::chrono::steady_clock::time_point silent_until;  // of its fault, after a dump
};

inline thread_local CUcontext current;
inline thread_local CUstream capturing;  // from the beginning of a capture to its end

// These three are in limits.cpp.
CUresult refusal_of_fork(bool starts);
CUresult refusal_of_launch(CUfunction, unsigned x, unsigned y, unsigned threads, unsigned shared);
int limit_of_device(CUdevice_attribute);

// What the step that has faulted leaves for the kernel driver to tell.
struct FaultDetails {
  bool is_page_fault = false, has_page = false;
  uint64_t address = 0, instruction = 0;
  uint32_t access = 0, warp_error = 0;
};
inline thread_local FaultDetails fault_details;
void ask_kernel_driver();
inline std::mutex querying;  // with FAKE_LATE_POLLS, it is held from well before a fault

std::vector<size_t> parameter_sizes();

inline CUresult status() {
  if (CUresult refusal = refusal_of_fork(false)) return refusal;
  if (!current || !current->id) return CUDA_ERROR_INVALID_CONTEXT;
  return std::chrono::steady_clock::now() < current->silent_until ? CUDA_SUCCESS : current->fault;
}

// For as long as it lasts, the current context is the stream's.
struct InContextOf {
  explicit InContextOf(CUstream stream) {
    if (stream > CU_STREAM_PER_THREAD) current = stream->context;
  }
  ~InContextOf() { current = before; }

  CUcontext before = current;
};

std::vector<CUcontext> live_contexts();

// Ends the current context, with a dump if those are on.
void fail(CUresult fault);
void write_stamp(void* stamp, unsigned number, unsigned grid_id);

// What an LDC instruction reads.
inline uint64_t bank_offset(const void* load) { return *(const uint64_t*)load >> 38 & 0xffff; }

// The address that the driver gives an imported function, or zero.
uint64_t service_address(const std::string& name);

// Returns when all threads have run.
void run(CUfunction function, unsigned blocks, unsigned threads, const std::string& script,
         unsigned grid_id);
