#include "failed_calls/events.h"

#include <unistd.h>

#include <cstdio>
#include <span>

#include "demangle.h"
#include "hooks/driver.h"
#include "process/clock.h"

namespace hostcall {
namespace {

constexpr size_t longest_event_name = 1000;  // bytes

bool is_cooperative(const Call& call) {
  std::string_view name = call.name;
  return name.starts_with("cuLaunchCooperativeKernel") && name.find("MultiDevice") == name.npos;
}

// Any launch, as one of cuLaunchKernelEx. The oldest ways to launch give no function.
std::pair<CUfunction, CUlaunchConfig> as_configured(const Call& call) {
  std::string_view name = call.name;
  if (name.starts_with("cuLaunchKernelEx")) {
    auto [config, function, arguments, extra] = ARGUMENTS(call, cuLaunchKernelEx);
    if (config) return {function, *config};
  } else if (name.starts_with("cuLaunchKernel") || is_cooperative(call)) {
    auto [function, gx, gy, gz, bx, by, bz, shared, stream, _] =
        ARGUMENTS(call, cuLaunchCooperativeKernel);
    return {function, {gx, gy, gz, bx, by, bz, shared, stream, nullptr, 0}};
  }
  return {};
}

// A kernel of a library has a name even where it has no code.
std::string name_of_launched(CUfunction function) {
  const char* symbol = nullptr;
  if (CUmodule module; DRIVER(cuFuncGetModule)(&module, function))
    DRIVER(cuKernelGetName)(&symbol, reinterpret_cast<CUkernel>(function));
  else
    DRIVER(cuFuncGetName)(&symbol, function);
  return symbol ? demangle(symbol) : "";
}

std::string json_of_index(u32 x, u32 y, u32 z) {
  char text[40];
  std::snprintf(text, sizeof text, "[%u,%u,%u]", x, y, z);
  return text;
}

}  // namespace

CallEvent::CallEvent(const char* type) : text_(std::string("{\"type\":\"") + type + "\"") {
  add("pid", getpid()).add("time", unix_now());
}

CallEvent& CallEvent::add(const char* key, const std::string& value) {
  text_ += std::string(",\"") + key + "\":" + value;
  return *this;
}

std::string json_of_bytes(std::string_view bytes) {
  constexpr char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  bytes = bytes.substr(0, longest_event_name);
  std::string text = "\"";
  for (size_t at = 0; at < bytes.size(); at += 3) {
    size_t count = std::min<size_t>(bytes.size() - at, 3);
    u32 group = 0;
    for (size_t i = 0; i < count; i++) group |= u32(u8(bytes[at + i])) << (16 - 8 * i);
    for (size_t i = 0; i < 4; i++) text += i <= count ? digits[group >> (18 - 6 * i) & 63] : '=';
  }
  return text + "\"";
}

std::string json_of_stack(const Frames& frames, size_t most_bytes) {
  std::string text;
  for (const NamedFrame& each : frames) {
    bool is_cut = text.size() > most_bytes;
    auto [file, function, line, native] = is_cut ? frames_past_limit() : each;
    text += (text.empty() ? "[" : ",[") + json_of_bytes(file) + "," + json_of_bytes(function) +
            "," + std::to_string(line) + (native ? ",true]" : ",false]");
    if (is_cut) break;
  }
  return "[" + text + "]";
}

LaunchTarget target_of(const Call& call) {
  auto [function, config] = as_configured(call);
  return {function, config.hStream};
}

std::string json_of_launch(const Call& call) {
  auto [function, c] = as_configured(call);
  if (!function) return "null";
  std::string cluster = "null";
  bool cooperates = is_cooperative(call);
  for (auto& [id, _, value] : std::span(c.attrs, c.attrs ? c.numAttrs : 0)) {
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      cluster = json_of_index(value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
    cooperates |= id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && value.cooperative;
  }
  return "{\"signature\":" + json_of_bytes(name_of_launched(function)) +
         ",\"grid\":" + json_of_index(c.gridDimX, c.gridDimY, c.gridDimZ) +
         ",\"block\":" + json_of_index(c.blockDimX, c.blockDimY, c.blockDimZ) +
         ",\"shared_bytes\":" + std::to_string(c.sharedMemBytes) + ",\"cluster\":" + cluster +
         ",\"is_cooperative\":" + (cooperates ? "true" : "false") + "}";
}

std::string json_of_spans(const Call& call) {
  auto span = [&](int word, u64 item_bytes, bool must_be_on_gpu) {
    return std::string("{\"role\":") + (word ? "\"source\"" : "\"destination\"") +
           ",\"address\":" + std::to_string(call.words[word]) +
           ",\"size\":" + std::to_string(std::int64_t(call.words[2] * item_bytes)) +
           ",\"must_be_on_gpu\":" + (must_be_on_gpu ? "true" : "false") + "}";
  };
  std::string_view name = call.name;
  name = name.substr(0, std::min(name.find('_'), name.find("Async")));
  for (u64 item_bytes : {1, 2, 4})
    if (name == "cuMemsetD" + std::to_string(8 * item_bytes))
      return "[" + span(0, item_bytes, true) + "]";
  for (std::string way : {"", "HtoD", "DtoH", "DtoD"})
    if (name == "cuMemcpy" + way)
      return "[" + span(0, 1, way.ends_with('D')) + "," + span(1, 1, way.starts_with('D')) + "]";
  return "[]";
}

}  // namespace hostcall
