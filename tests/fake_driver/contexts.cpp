// The devices, their contexts, and copies. Their memory is the host's.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <sstream>

#include "fake.h"

namespace {

constexpr int most_devices = 16;

CUctx_st primaries[most_devices];
std::atomic<int> references[most_devices];
std::vector<CUcontext> created;
unsigned long long last_id;

template <class T, class Value>
CUresult give(T* result, Value value, CUresult with = CUDA_SUCCESS) {
  *result = T(value);
  return with;
}

// FAKE_ARCHITECTURES has a number for each device, as in "90 120". The last holds for the rest.
int architecture_of(CUdevice device) {
  std::istringstream numbers(getenv("FAKE_ARCHITECTURES") ?: "90");
  int number = 0;
  for (int at = 0; at <= device; at++) numbers >> number;
  return number;
}

CUresult destroy(CUcontext context) { return give(context, CUctx_st{}); }

CUresult copy(void* to, const void* from, size_t size) {
  if (current && getenv("FAKE_STUCK_POLLS")) current->silent_until = {};  // it gets a fault first
  if (getenv("FAKE_REFUSES_COPIES")) return CUDA_ERROR_INVALID_VALUE;
  if (!status()) std::memcpy(to, from, size);
  return status();
}

}  // namespace

std::vector<CUcontext> live_contexts() {
  std::vector<CUcontext> found = created;
  for (CUctx_st& primary : primaries) found.push_back(&primary);
  std::erase_if(found, [](CUcontext context) { return !context->id; });
  return found;
}

API cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                     CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  auto find = (void* (*)(void*, const char*))dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
  *function = find(self, (name + std::string("_v2")).c_str());
  if (!*function) *function = find(self, name);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_ASSERT            ? "CUDA_ERROR_ASSERT"
                    : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                    : error == CUDA_ERROR_LAUNCH_FAILED   ? "CUDA_ERROR_LAUNCH_FAILED"
                    : error == CUDA_ERROR_NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
                    : error == 810                        ? "CUDA_ERROR_MPS_CLIENT_TERMINATED"
                    : error == 911                        ? "CUDA_ERROR_EXTERNAL_DEVICE"
                                                          : "CUDA_ERROR_UNKNOWN");
}

// NVRTC asks for this, to use the driver's cache.
API cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

API cuInit(unsigned) {
  // With FAKE_EXCLUSIVE, only the processes of a run can have the GPU.
  if (getenv("FAKE_EXCLUSIVE") && !getenv("HOSTCALL_RUN")) return CUDA_ERROR_NO_DEVICE;
  return getenv("FAKE_NO_GPU") ? CUDA_ERROR_NO_DEVICE : refusal_of_fork(true);
}
// It reads as 13.0, and is no real driver's, which must not share its verdict of the self-check.
API cuDriverGetVersion(int* version) { return give(version, atoi(getenv("FAKE_CUDA") ?: "13009")); }
API cuDeviceGetCount(int* count) {
  return give(count, getenv("FAKE_DEVICES") ? atoi(getenv("FAKE_DEVICES")) : 1);
}
API cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
    return give(value, atoi(getenv("FAKE_COMPUTE_MODE") ?: "0"));
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    return give(value, architecture_of(device) / 10);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return give(value, architecture_of(device) % 10);
  return give(value, limit_of_device(which));
}

API cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  references[device]++;
  if (!primaries[device].id) primaries[device] = {++last_id, device};
  return give(context, &primaries[device]);
}
API cuDevicePrimaryCtxRelease(CUdevice device) {
  return --references[device] ? CUDA_SUCCESS : destroy(&primaries[device]);
}
API cuDevicePrimaryCtxReset(CUdevice device) { return destroy(&primaries[device]); }
API cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  return give(active, primaries[device].id != 0);
}
API cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  return give(context, current = created.emplace_back(new CUctx_st{++last_id, device}));
}
API cuCtxDestroy(CUcontext context) { return destroy(context); }
API cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
API cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
API cuCtxGetDevice(CUdevice* device) {
  return give(device, current ? current->device : 0, status());
}
API cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, context->id, context->id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED);
}
API cuCtxGetLimit(size_t* bytes, CUlimit) { return give(bytes, 8 << 20, status()); }

API cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream) {
  std::memset((void*)address, byte, size);
  if (current) current->grid_ids++;
  return status();
}
API cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy((void*)to, (void*)from, size);
}
API cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) { return copy(to, (void*)from, size); }
API cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return copy((void*)to, from, size);
}
API cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream) {
  return copy(to, (void*)from, size);
}
API cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream) {
  return copy((void*)to, from, size);
}
API cuMemHostRegister(void*, size_t, unsigned) { return status(); }
API cuMemHostUnregister(void*) { return status(); }
API cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
  return give(address, host, status());
}
