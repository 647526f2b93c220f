#include "memory/owners.h"

#include <map>
#include <unordered_map>

#include "process/per_process.h"
#include "stacks/stacks.h"

namespace hostcall {
namespace {

// The first that is part of the caller's path decides. One with no name passes calls on.
struct KnownCaller {
  const char* path;
  OwnerKind kind;
  const char* name;
};
constexpr KnownCaller known_callers[] = {
    {"/libcudart", OwnerKind::user, nullptr},
    {"/cupy_backends/", OwnerKind::user, nullptr},
    {"/libc10_cuda", OwnerKind::pool, "PyTorch"},
    {"/libtorch_c", OwnerKind::pool, "PyTorch"},
    {"/cupy/cuda/memory.", OwnerKind::pool, "CuPy"},
    {"/cupy/cuda/pinned_memory.", OwnerKind::pool, "CuPy"},
    {"/xla_cuda_plugin.", OwnerKind::pool, "JAX"},
    {"/jaxlib/", OwnerKind::pool, "JAX"},
    {"/libtensorflow", OwnerKind::pool, "TensorFlow"},
    {"/libonnxruntime", OwnerKind::pool, "ONNX Runtime"},
    {"/librmm.", OwnerKind::pool, "RMM"},
    {"/libcublas", OwnerKind::library, "cuBLAS"},
    {"/libcudnn", OwnerKind::library, "cuDNN"},
    {"/libcudss", OwnerKind::library, "cuDSS"},
    {"/libcufft", OwnerKind::library, "cuFFT"},
    {"/libcufile", OwnerKind::library, "cuFile"},
    {"/libcupti", OwnerKind::library, "CUPTI"},
    {"/libcurand", OwnerKind::library, "cuRAND"},
    {"/libcusolver", OwnerKind::library, "cuSOLVER"},
    {"/libcusparse", OwnerKind::library, "cuSPARSE"},
    {"/libcutensor", OwnerKind::library, "cuTENSOR"},
    {"/libnccl", OwnerKind::library, "NCCL"},
    {"/libnpp", OwnerKind::library, "NPP"},
    {"/libnvcuvid", OwnerKind::library, "NVDEC"},
    {"/libnvinfer", OwnerKind::library, "TensorRT"},
    {"/libnvjpeg", OwnerKind::library, "nvJPEG"},
    {"/libnvoptix", OwnerKind::library, "OptiX"},
    {"/libnvshmem", OwnerKind::library, "NVSHMEM"},
};
constexpr size_t most_callers = 64;  // frames
constexpr size_t most_remembered = 1 << 16;

using Owners = Locked<std::map<std::pair<OwnerKind, std::string>, Owner>>;
using OwnersByStack = Locked<std::unordered_map<u64, const Owner*>>;

const Owner& owner_of(const Frames& frames) {
  for (const NamedFrame& frame : frames) {
    auto* known = std::ranges::find_if(known_callers, [&](auto& caller) {
      return frame.file.find(caller.path) != frame.file.npos;
    });
    if (known == std::end(known_callers)) break;
    if (known->name) return owner_named(known->kind, known->name);
  }
  return owner_named(OwnerKind::user, "");
}

}  // namespace

[[gnu::noinline]] const Owner& owner_named(OwnerKind kind, const std::string& name) {
  return Owners()->try_emplace({kind, name}, Owner{kind, name}).first->second;
}

const Owner& calling_owner() {
  u64 key = native_key();
  OwnersByStack known;
  if (auto found = known->find(key); found != known->end()) return *found->second;
  known.unlock();
  const Owner& owner = owner_of(native_frames(key, most_callers));
  known.lock();
  if (known->size() == most_remembered) known->clear();
  return *((*known)[key] = &owner);
}

}  // namespace hostcall
