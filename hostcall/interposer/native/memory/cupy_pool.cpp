// Tracking the blocks in CuPy's pools. These are the methods of a cupy.cuda.MemoryHook, which
// adapters/boot/_hostcall_cupy_pool.py installs. CuPy calls four of them for each array, and in
// Python that would take microseconds.
#include <string_view>

#include "memory/pools.h"

namespace hostcall {
namespace {

constinit std::atomic<bool> watches_cupy = false;
constinit thread_local bool cupys_pool_grows = false;
constinit thread_local bool has_tried_to_grow = false;  // for the array that is being made

struct PyObject;

// The functions of CPython that the methods need.
struct PythonCalls {
  long (*tuple_size)(PyObject*);
  PyObject* (*tuple_item)(PyObject*, long);
  const char* (*text)(PyObject*);
  u64 (*number)(PyObject*);
  void (*clear_error)();
  void (*add_reference)(PyObject*);

  bool find() {
    return find_function(tuple_size, "PyTuple_Size") &&
           find_function(tuple_item, "PyTuple_GetItem") &&
           find_function(text, "PyUnicode_AsUTF8") &&
           find_function(number, "PyLong_AsUnsignedLongLongMask") &&
           find_function(clear_error, "PyErr_Clear") && find_function(add_reference, "Py_IncRef");
  }
};
constinit PythonCalls cpython = {};

// The keyword arguments of a call, in the form of METH_FASTCALL.
struct Keywords {
  PyObject* const* values;
  PyObject* names;

  // Zero if there is no such integer.
  u64 operator[](std::string_view wanted) const {
    for (long at = names ? cpython.tuple_size(names) : 0; at--;) {
      const char* name = cpython.text(cpython.tuple_item(names, at));
      if (name && name != wanted) continue;
      u64 value = name ? cpython.number(values[at]) : ~0ull;
      return value == ~0ull ? (cpython.clear_error(), 0) : value;
    }
    return 0;
  }
};

void ignore(Keywords) {}
void begin_growing(Keywords) {
  cupys_pool_grows = has_tried_to_grow = true;
  driver_was_full = false;
}
void end_growing(Keywords) { cupys_pool_grows = false; }

void track_array_made(Keywords given) {
  static const Owner& pool = owner_named(OwnerKind::user, "CuPy");
  u64 size = given["mem_size"], address = given["mem_ptr"];
  // CuPy gives no address whatever has gone wrong. Unless it has asked the driver, that is its
  // limit.
  bool has_other_error = std::exchange(has_tried_to_grow, false) && !address && !driver_was_full;
  if (size && !has_other_error && pools_are_open())
    track_pooled(pool, CUdevice(given["device_id"]), address, size);
}

void track_array_freed(Keywords given) {
  if (pools_are_open()) track_pooled_free(given["mem_ptr"]);
}

// Each is bound to None, which it returns.
template <void (*work)(Keywords)>
PyObject* method(PyObject* none, PyObject* const* arguments, long count, PyObject* names) {
  if (work != ignore) guarded([&] { work({arguments + count, names}); });
  cpython.add_reference(none);
  return none;
}

// PyMethodDef.
struct MethodDefinition {
  const char* name;
  decltype(&method<ignore>) function;
  int flags = 0x82;  // METH_FASTCALL | METH_KEYWORDS
  const char* documentation = nullptr;
};

// `alloc` is the pool's own call of the driver.
constexpr MethodDefinition hook_methods[] = {
    {"alloc_preprocess", method<begin_growing>},
    {"alloc_postprocess", method<end_growing>},
    {"malloc_preprocess", method<ignore>},
    {"malloc_postprocess", method<track_array_made>},
    {"free_preprocess", method<track_array_freed>},
    {"free_postprocess", method<ignore>},
};

}  // namespace

// CuPy's arrays that have no pool call the driver from the same library as its pools, and a pool
// can take its memory from the user's own allocator.
const Owner& owner_of_call(BlockKind kind) {
  const Owner& owner = calling_owner();
  if (!watches_cupy || kind == BlockKind::pinned) return owner;
  if (cupys_pool_grows && owner.kind == OwnerKind::user)
    return owner_named(OwnerKind::pool, "CuPy");
  return !cupys_pool_grows && owner.name == "CuPy" ? owner_named(OwnerKind::user, "") : owner;
}

// Null past the last, or if Python's functions cannot be found.
EXPORT const void* hostcall_cupy_method(unsigned index) {
  static const bool has_python = cpython.find();
  return has_python && index < std::size(hook_methods) ? &hook_methods[index] : nullptr;
}

EXPORT void hostcall_cupy_watched() { watches_cupy = true; }

}  // namespace hostcall
