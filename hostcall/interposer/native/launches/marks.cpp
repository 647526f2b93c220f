#include "launches/marks.h"

#include <cstddef>
#include <cstdlib>

namespace hostcall {

bool is_exact() {
  static const bool is = []() __attribute__((cold, noinline)) {
    return std::getenv("HOSTCALL_EXACT");
  }();
  return is;
}

int MarkWriter::mark(const Stream& stream, u16 slot, u64 progress) const {
  if (!log || slot == no_slot) return CUDA_ERROR_NOT_SUPPORTED;
  CUdeviceptr word =
      log + offsetof(LogMemory, slots) + slot * sizeof(StreamSlot) + offsetof(StreamSlot, marked);
  if (!is_exact()) return DRIVER(cuStreamWriteValue64)(stream.place.handle, word, progress, 0);

  // After a dump the device runs on for a while, which it would not have done. The wait stops it.
  CUstreamBatchMemOpParams steps[2] = {};
  steps[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
  steps[0].writeValue.address = word;
  steps[0].writeValue.value64 = progress;
  steps[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  steps[1].waitValue.address = log + offsetof(LogMemory, barred);
  steps[1].waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  return DRIVER(cuStreamBatchMemOp)(stream.place.handle, 2, steps, 0);
}

void MarkWriter::stamp(const Stream& stream, size_t offset, u64 number) const {
  CUdeviceptr address = log + offset;
  void* arguments[] = {&address, &number};
  if (!log) return;
  DRIVER(cuLaunchKernel)(stamp_kernel, 1, 1, 1, 1, 1, 1, 0, stream.place.handle, arguments,
                         nullptr);
}

}  // namespace hostcall
