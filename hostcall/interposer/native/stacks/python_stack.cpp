// Reading the calling thread's Python frames in place. They stand still while it is in a call of
// the driver, so this needs no GIL, and it calls only functions that read.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <optional>

#include "hooks/call.h"
#include "stacks/stacks.h"

namespace hostcall {
namespace {

// Offsets in CPython's structures, which stay the same within a minor version.
struct Layout {
  int minor;
  int top, through;  // the thread's innermost frame, or a structure that has it at `through`
  int previous, code, instruction, owner;         // in a frame
  int file, name, first_line, bytecode, version;  // in a code object
};
constexpr int none = -1;
constexpr long telling_characters = 12;  // at the end of a file's name
constexpr char owned_by_c = 3;           // and above: a frame that stands for native code
constexpr Layout layouts[] = {
    {10, 24, none, 24, 32, 96, none, 104, 112, 40, none, none},
    {11, 56, 8, 48, 32, 56, none, 112, 120, 72, 184, none},
    {12, 56, 0, 8, 0, 56, 70, 112, 120, 68, 192, 92},
    {13, 72, none, 8, 0, 56, 70, 112, 120, 68, 200, 92},
    {14, 72, none, 8, 0, 56, 74, 112, 120, 68, 208, 92},
    {15, 72, none, 8, 0, 56, 74, 112, 120, 68, 208, 92},
};

template <class T = const char*>
T field(const char* structure, int offset) {
  T value;
  std::memcpy(&value, structure + offset, sizeof value);
  return value;
}

// The key of a frame that was seen before. Threads share these with no lock: two words that are not
// of one write fail the check.
struct KnownFrame {
  std::atomic<u64> key, check;
};
constinit KnownFrame known_frames[4096] = {};

// The interpreter of this process.
struct Python {
  Layout layout;
  int (*is_initialized)();
  const char* (*this_thread)();
  int (*line_at)(const char* code, int offset);
  long (*length)(const char* text);
  u32 (*character)(const char* text, long index);

  // Calls `visit(code, offset)` for each frame, innermost first. Returns whether that was all.
  template <class Visit>
  bool walk(Visit visit) const {
    const char* thread = is_initialized() ? this_thread() : nullptr;
    const char* frame = thread ? field(thread, layout.top) : nullptr;
    if (frame && layout.through != none) frame = field(frame, layout.through);
    for (size_t count = 0; frame && count < most_frames; frame = field(frame, layout.previous)) {
      if (layout.owner != none && field<char>(frame, layout.owner) >= owned_by_c) continue;
      auto* code = reinterpret_cast<const char*>(field<u64>(frame, layout.code) & ~7ull);
      visit(code, layout.bytecode == none
                      ? 2 * field<int>(frame, layout.instruction)
                      : int(field(frame, layout.instruction) - code - layout.bytecode));
      count++;
    }
    return !frame;
  }

  // From 3.12 no two code objects have the same version, unless it is zero.
  u64 key(const char* code, int offset) const {
    u32 version = layout.version == none ? 0 : field<u32>(code, layout.version);
    if (!version) return key_from_names(code, offset);
    u64 identity = mixed(mixed(0, u64(code)), u64(version) << 32 | u32(offset));
    KnownFrame& known = known_frames[identity % std::size(known_frames)];
    u64 key = known.key.load(std::memory_order_relaxed);
    if (known.check.load(std::memory_order_relaxed) == (identity ^ key)) return key;
    key = key_from_names(code, offset);
    known.key.store(key, std::memory_order_relaxed);
    known.check.store(identity ^ key, std::memory_order_relaxed);
    return key;
  }

  // Tells a frame from others, also from those of a code object that has had the same address. Code
  // that is compiled again and again keeps its key, as long as it keeps its address.
  u64 key_from_names(const char* code, int offset) const {
    const char* file = field(code, layout.file);
    long end = length(file);
    u64 key = u64(code) + field<u64>(code, layout.name) * 31 + end;
    for (long index = std::max(end - telling_characters, 0l); index < end; index++)
      key = key * 131 + character(file, index);
    // Many pieces of code are named "<string>". For a real file, finding the line takes too long.
    bool is_unnamed = end && character(file, 0) == '<';
    u32 line = is_unnamed ? line_at(code, offset) : field<u32>(code, layout.first_line);
    return mixed(key, u64(line) << 32 | u32(offset));
  }

  // As UTF-8, with the bytes of a file's name that were no text as they were.
  std::string text(const char* object) const {
    std::string bytes;
    for (long index = 0, end = length(object); index < end; index++) {
      u32 c = character(object, index);
      int more = c < 0x80 || c >> 8 == 0xdc ? 0 : c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
      bytes += char(more ? 0xff80 >> more | c >> 6 * more : c);
      while (more--) bytes += char(0x80 | (c >> 6 * more & 0x3f));
    }
    return bytes;
  }
};

std::atomic<bool> python_has_run;

std::optional<Python> find_python() {
  auto find = []<class T>(T& function, const char* name) {
    return function = reinterpret_cast<T>(find_symbol(RTLD_DEFAULT, name));
  };
  const char* (*version)();
  Python found;
  int minor;
  if (find(version, "Py_GetVersion") && std::sscanf(version(), "3.%d", &minor) == 1 &&
      !std::strstr(version(), "free-threading") && find(found.is_initialized, "Py_IsInitialized") &&
      find(found.this_thread, "PyGILState_GetThisThreadState") &&
      find(found.line_at, "PyCode_Addr2Line") && find(found.length, "PyUnicode_GetLength") &&
      find(found.character, "PyUnicode_ReadChar"))
    for (const Layout& layout : layouts)
      if (layout.minor == minor) return found.layout = layout, found;
  return std::nullopt;
}

const std::optional<Python>& python() {
  static const std::optional<Python> found = find_python();
  return found;
}

// A notebook's cells, by the names of their files. Any thread may read the list while one adds.
struct NamedFile {
  std::string file, name;
  const NamedFile* next;
};
std::atomic<const NamedFile*> named_files;

std::string shown(std::string file) {
  for (const NamedFile* each = named_files; each; each = each->next)
    if (each->file == file) return each->name;
  return file;
}

}  // namespace

EXPORT void hostcall_name_file(const char* file, const char* name) {
  guarded([&] { named_files = new NamedFile{file, name, named_files}; });
}

u64 python_key() {
  u64 key = 0;
  if (!python()) return key;
  const Python& in = *python();
  in.walk([&](const char* code, int at) { key = mixed(key, in.key(code, at)); });
  if (key) python_has_run.store(true, std::memory_order_relaxed);
  return key;
}

bool python_is_finalizing() { return python_has_run && !python()->is_initialized(); }

Frames python_frames() {
  Frames frames;
  if (!python()) return frames;
  const Python& in = *python();
  bool is_whole = in.walk([&](const char* code, int offset) {
    if (int line = in.line_at(code, offset); line > 0)  // the interpreter's own have none
      frames.push_back({shown(in.text(field(code, in.layout.file))),
                        in.text(field(code, in.layout.name)), u32(line), false});
  });
  if (!is_whole) frames.push_back(frames_past_limit());
  return frames;
}

}  // namespace hostcall
