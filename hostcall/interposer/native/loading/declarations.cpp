// Keeps what the adapters know of kernels, until the companion asks after a fault. In
// hostcall/source_files, declarations.py and copies.py say what the texts hold.
#include <map>
#include <set>
#include <string>

#include "process/process.h"

namespace hostcall {
namespace {

constexpr size_t most_declared_bytes = 16 << 20;

struct Declarations {
  std::map<std::string, std::set<std::string>, std::less<>> by_kernel;
  size_t bytes = 0;

  // With one missing, a kernel could be given the names of another that is called the same.
  bool are_whole() const { return bytes <= most_declared_bytes; }
};

}  // namespace

EXPORT void hostcall_declare(const char* kernel, const char* text) {
  guarded([&] {
    Locked<Declarations> known;
    if (!known->are_whole()) return;
    auto [kept, is_new] = known->by_kernel[kernel].emplace(text);
    if (is_new) known->bytes += kept->size();
  });
}

// Writes a line for each kernel of that name, and returns their size, or zero if they do not fit.
EXPORT size_t hostcall_declarations(const char* kernel, char* out, size_t room) {
  Locked<Declarations> known;
  auto found = known->by_kernel.find(kernel);
  if (found == known->by_kernel.end() || !known->are_whole()) return 0;
  size_t size = 0;
  for (const std::string& text : found->second) {
    if (text.size() >= room - size) return 0;
    size += text.copy(out + size, text.size());
    out[size++] = '\n';
  }
  return size;
}

}  // namespace hostcall
