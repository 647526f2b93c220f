// NVML, for the fake driver's first GPU. FAKE_NVML has its uncorrected ECC errors, whether a row
// waits to be remapped, and its recovery action. A negative one is that call's error instead.
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

int setting(int index) {
  int values[3] = {};
  sscanf(getenv("FAKE_NVML"), "%d %d %d", values, values + 1, values + 2);
  return values[index];
}

int give(int index, auto* out) {
  if (setting(index) < 0) return -setting(index);
  *out = setting(index);
  return 0;
}

struct Field {
  unsigned id, scope;
  long long time, latency;
  int type, status;
  unsigned value;
};
constexpr int invalid_argument = 2, not_found = 6, recovery_action = 230;

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void**) {
  return strcmp(id, "FA4E:00:00.0") ? not_found : 0;
}

int nvmlDeviceGetTotalEccErrors(void*, int is_uncorrected, int is_aggregate, long long* count) {
  return is_uncorrected && !is_aggregate ? give(0, count) : invalid_argument;
}

int nvmlDeviceGetRemappedRows(void*, unsigned*, unsigned*, unsigned* is_pending, unsigned*) {
  return give(1, is_pending);
}

int nvmlDeviceGetFieldValues(void*, int, Field* field) {
  field->status = field->id == recovery_action ? give(2, &field->value) : invalid_argument;
  return 0;
}
}
