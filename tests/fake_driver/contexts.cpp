// The device, its contexts, and copies. Its memory is the host's.
#include <dlfcn.h>

#include <cstring>

#include "fake.h"

namespace {

CUctx_st primary;
int references;
unsigned long long last_id;

template <class T, class Value>
CUresult give(T* result, Value value, CUresult with = CUDA_SUCCESS) {
  *result = T(value);
  return with;
}

CUresult destroy(CUcontext context) { return give(context, CUctx_st{}); }

CUresult copy(void* to, const void* from, size_t size) {
  if (!status()) std::memcpy(to, from, size);
  return status();
}

}  // namespace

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
                                                          : "CUDA_ERROR_UNKNOWN");
}

// NVRTC asks for this, to use the driver's cache.
API cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

API cuInit(unsigned) { return getenv("FAKE_NO_GPU") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
API cuDeviceGetCount(int* count) { return give(count, 1); }
API cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0);
}

API cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  references++;
  if (!primary.id) primary.id = ++last_id;
  return give(context, &primary);
}
API cuDevicePrimaryCtxRelease(CUdevice) { return --references ? CUDA_SUCCESS : destroy(&primary); }
API cuDevicePrimaryCtxReset(CUdevice) { return destroy(&primary); }
API cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) {
  return give(active, primary.id != 0);
}
API cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice) {
  return give(context, current = new CUctx_st{++last_id});
}
API cuCtxDestroy(CUcontext context) { return destroy(context); }
API cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
API cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
API cuCtxGetDevice(CUdevice* device) { return give(device, 0, status()); }
API cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, context->id, context->id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED);
}
API cuCtxGetLimit(size_t* bytes, CUlimit) { return give(bytes, 8 << 20, status()); }

API cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream) {
  std::memset((void*)address, byte, size);
  if (current) current->grid_ids++;
  return status();
}
API cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) { return copy(to, (void*)from, size); }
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
