// Reading the calling thread's Python frames in place. They stand still while it is in a call of
// the driver, so this needs no GIL, and it calls only functions that read.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <optional>

#include "hooks/call.h"
#include "process/per_thread.h"
#include "stacks/code_changes.h"
#include "stacks/stacks.h"

namespace hostcall {
namespace {

using Layout = PythonLayout;
constexpr int none = Layout::none;
constexpr int interpreter_of_thread = 16;
constexpr long telling_characters = 12;  // at the end of a file's name
constexpr Layout layouts[] = {
    {10, 24, none, 24, 32, 96, none, 104, 112, 40, none, none, 120, none, 48, 72, 32, 8},
    {11, 56, 8, 48, 32, 56, none, 112, 120, 72, 184, none, 136, 160, 48, 72, 40, 16},
    {12, 56, 0, 8, 0, 56, 70, 112, 120, 68, 192, version_in_code, 136, 144, 40, 56, 40, 72},
    {13, 72, none, 8, 0, 56, 70, 112, 120, 68, 200, version_in_code, 136, 160, 40, 56, 40, 72},
    {14, 72, none, 8, 0, 56, 74, 112, 120, 68, 208, version_in_code, 136, 160, 40, 56, 40, 72},
    {15, 72, none, 8, 0, 56, 74, 112, 120, 68, 208, version_in_code, 136, 184, 40, 56, 40, 72},
};

// All Pythons whose code has versions agree in these, which the fastest loop takes as constants.
constexpr Layout versioned = layouts[2];
static_assert(std::ranges::all_of(layouts, [](Layout each) {
  return each.version == none ||
         (each.version == versioned.version && each.previous == versioned.previous &&
          each.code == versioned.code && each.instruction == versioned.instruction);
}));

template <class T = const char*>
T field(const char* structure, int offset) {
  T value;
  std::memcpy(&value, structure + offset, sizeof value);
  return value;
}

const char* code_in(const char* frame, const Layout& layout) {
  return reinterpret_cast<const char*>(field<u64>(frame, layout.code) & ~7ull);
}

// The key of a frame that was seen before. Threads share these with no lock: two words that are not
// of one write fail the check.
struct KnownFrame {
  std::atomic<u64> key, check;
};
constinit KnownFrame known_frames[4096] = {};

// A thread's last stack, outermost frame first, after a step that stands for no frame. Most of the
// next stack is the same. Checking that reads all frames at once, where a walk waits for each.
struct LastStack {
  static constexpr size_t most_steps = 512;
  struct Step {
    const char* frame;
    u64 instruction;  // its address
  };
  // Apart from the steps, since only a few of these are read each time.
  struct Detail {
    u64 key;      // of the stack up to here
    u32 version;  // of its code. For a native frame it means nothing.
  };

  // From that step outward, the first whose frame has changed, or else zero. It reads a frame only
  // when another has been seen to lead to it, since the rest may have gone.
  template <bool code_may_differ>
  size_t first_changed(size_t from) const {
    const Step* step = &steps[from];
    for (const char* frame = step->frame; frame; frame = (--step)->frame) {
      // The next frame's address must come from the steps, or it would wait for this one's.
      const char* expected = step[-1].frame;
      asm("" : "+r"(expected));
      if (field(frame, versioned.previous) != expected ||
          field<u64>(frame, versioned.instruction) != step->instruction ||
          (code_may_differ && field<u32>(code_in(frame, versioned), versioned.version) !=
                                  details[step - steps].version)) [[unlikely]]
        break;
    }
    return step - steps;
  }

  // As it is for an operation's launch, after its tensor.
  bool is_present(const char* top) const {
    return steps[size - 1].frame == top && !first_changed<false>(size - 1);
  }

  LastStack() { steps[0] = {}, details[0] = {}; }
  u16& place_of(const char* frame) { return places[u64(frame) / 16 % std::size(places)]; }

  // Room for the frames that have changed. It fills from its end, which lies beside
  // the other members.
  const char* inner[most_steps];
  u64 code_changes = 0;  // as they were counted then
  size_t size = 1;
  u16 places[1024] = {};  // where among the steps a frame may be
  Step steps[most_steps];
  Detail details[most_steps];
};

// The interpreter of this process.
struct Python {
  Layout layout;
  int (*is_initialized)();
  const char* (*this_thread)();
  int (*line_at)(const char* code, int offset);
  long (*length)(const char* text);
  u32 (*character)(const char* text, long index);
  // Code up to this version was made before the first stack was taken, so there is only so much.
  u32 last_early_version = code_changes.newest_version;

  const char* calling_thread() const { return is_initialized() ? this_thread() : nullptr; }
  const char* innermost_frame(const char* thread) const {
    const char* frame = thread ? field(thread, layout.top) : nullptr;
    return frame && layout.through != none ? field(frame, layout.through) : frame;
  }
  bool is_native(const char* frame) const {
    return layout.owner != none && field<char>(frame, layout.owner) >= Layout::owned_by_c;
  }
  const char* code_of(const char* frame) const { return code_in(frame, layout); }
  int offset_in(const char* frame) const {
    if (layout.bytecode == none) return 2 * field<int>(frame, layout.instruction);
    return int(field(frame, layout.instruction) - code_of(frame) - layout.bytecode);
  }

  // Calls `visit(frame)` for each frame, innermost first. Returns whether that was all.
  template <class Visit>
  bool walk(const char* frame, Visit visit) const {
    for (size_t count = 0; frame && count < most_frames; frame = field(frame, layout.previous))
      if (!is_native(frame)) visit(frame), count++;
    return !frame;
  }

  __attribute__((noinline)) u64 key_by_walking(const char* top) const {
    u64 key = 0;
    walk(top, [&](const char* frame) { key = mixed(key, key_of(frame)); });
    return key;
  }

  u64 key_after(LastStack& last, const char* thread, const char* top) const {
    u64 changes = code_changes.in(field(thread, interpreter_of_thread));
    bool code_may_differ = !changes || changes != last.code_changes;
    if (!code_may_differ && last.is_present(top)) return last.details[last.size - 1].key;
    auto inner = std::rbegin(last.inner);
    size_t kept = 0, changed = 0;
    for (const char* frame = top; frame; frame = field(frame, layout.previous)) {
      size_t from = last.place_of(frame), at = from;
      if (from < last.size && last.steps[from].frame == frame) {
        at = code_may_differ ? last.first_changed<true>(from) : last.first_changed<false>(from);
        if (!at) {
          kept = from;
          break;
        }
        frame = last.steps[at].frame;
      }
      if (changed + (from - at) >= LastStack::most_steps) return key_by_walking(top);
      while (from > at) inner[changed++] = last.steps[from--].frame;
      inner[changed++] = frame;
    }
    if (kept + changed >= LastStack::most_steps) return key_by_walking(top);

    u64 key = last.details[kept].key;
    while (changed) {
      const char* frame = inner[--changed];
      if (!is_native(frame)) key = mixed(key, key_of(frame));
      u32 version = code_of(frame) ? version_of(frame) : 0;
      u64 instruction = field<u64>(frame, versioned.instruction);
      // Code with no version could be other code next time.
      if (!code_of(frame) || (!version && !is_native(frame))) instruction = ~0ull;
      last.place_of(frame) = u16(++kept);
      last.steps[kept] = {frame, instruction};
      last.details[kept] = {key, version};
    }
    last.size = kept + 1;
    last.code_changes = changes;
    return key;
  }

  // From 3.12 no two code objects have the same version, unless it is zero.
  u32 version_of(const char* frame) const {
    return layout.version == none ? 0 : field<u32>(code_of(frame), layout.version);
  }

  u64 key_of(const char* frame) const {
    u32 version = version_of(frame);
    u64 identity = mixed(mixed(0, field<u64>(frame, versioned.instruction)), version);
    return version && version <= last_early_version ? identity : lasting_key(frame, identity);
  }

  // For code that may be one of an endless series, as from `eval` in a loop.
  [[gnu::hot, gnu::noinline]] u64 lasting_key(const char* frame, u64 identity) const {
    if (!version_of(frame)) return key_from_names(code_of(frame), offset_in(frame));
    KnownFrame& known = known_frames[identity % std::size(known_frames)];
    u64 key = known.key.load(std::memory_order_relaxed);
    if (known.check.load(std::memory_order_relaxed) == (identity ^ key)) return key;
    key = key_from_names(code_of(frame), offset_in(frame));
    known.key.store(key, std::memory_order_relaxed);
    known.check.store(identity ^ key, std::memory_order_relaxed);
    return key;
  }

  // Tells a frame from others, also from those of a code object that has had the same address. Code
  // that is compiled again and again keeps its key, as long as it keeps its address.
  __attribute__((noinline)) u64 key_from_names(const char* code, int offset) const {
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

[[gnu::cold, gnu::noinline]] std::optional<Python> find_python() {
  const char* (*version)();
  Python found;
  int minor;
  if (find_function(version, "Py_GetVersion") && std::sscanf(version(), "3.%d", &minor) == 1 &&
      !std::strstr(version(), "free-threading") &&
      find_function(found.is_initialized, "Py_IsInitialized") &&
      find_function(found.this_thread, "PyGILState_GetThisThreadState") &&
      find_function(found.line_at, "PyCode_Addr2Line") &&
      find_function(found.length, "PyUnicode_GetLength") &&
      find_function(found.character, "PyUnicode_ReadChar"))
    for (const Layout& layout : layouts)
      if (layout.minor == minor) return found.layout = layout, found;
  return std::nullopt;
}

const std::optional<Python>& python() {
  // The alignment puts it among the small variables.
  alignas(8) static const std::optional<Python> found = find_python();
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

[[gnu::hot, gnu::flatten, gnu::noinline]] u64 python_key() {
  const std::optional<Python>& in = python();
  if (!in) return 0;
  const char *thread = in->calling_thread(), *top = in->innermost_frame(thread);
  if (!top) return 0;
  u64 key = in->layout.version == none ? in->key_by_walking(top)
                                       : in->key_after(per_thread<LastStack>(), thread, top);
  if (key && !python_has_run) python_has_run = true;
  return key;
}

u64 describe_python(PythonLayout& layout) {
  if (!python()) return 0;
  layout = python()->layout;
  return u64(find_symbol(nullptr, "_PyRuntime"));
}

bool python_is_finalizing() { return python_has_run && !python()->is_initialized(); }

Frames python_frames() {
  Frames frames;
  if (!python()) return frames;
  const Python& in = *python();
  bool is_whole = in.walk(in.innermost_frame(in.calling_thread()), [&](const char* frame) {
    const char* code = in.code_of(frame);
    if (int line = in.line_at(code, in.offset_in(frame));
        line > 0)  // the interpreter's own have none
      frames.push_back({shown(in.text(field(code, in.layout.file))),
                        in.text(field(code, in.layout.name)), u32(line), false});
  });
  if (!is_whole) frames.push_back(frames_past_limit());
  return frames;
}

}  // namespace hostcall
