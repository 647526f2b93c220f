// The structures, enums and constants that Python shares with C++, as their headers define them.
// hostcall/wire/layouts/headers.py makes formats of the structures.
#include <hostcall/cpu/outcome.h>
#include <hostcall/frame.h>
#include <hostcall/instrument_layout.h>
#include <hostcall/page_layout.h>
#include <hostcall/request_layout.h>
#include <nanobind/nanobind.h>

#include "companion/message_layout.h"
#include "failed_calls/event_limits.h"
#include "faults/fault_report_layout.h"
#include "hangs/host_state_layout.h"
#include "launches/launch_log_layout.h"
#include "memory/allocation_table_layout.h"
#include "reading/formatter.h"
#include "stacks/texts.h"

namespace nb = nanobind;

namespace hostcall {
namespace {

// The size of an array's element, or else of the type.
template <class T>
constexpr size_t item_bytes() {
  if constexpr (requires(T array) { array[0]; }) return sizeof(std::declval<T&>()[0]);
  return sizeof(T);
}

// The compiler names an enumerator in this function's signature. Empty for any other value.
template <auto value>
constexpr auto enumerator_name() {
  std::string_view text = __PRETTY_FUNCTION__;
  text = text.substr(0, text.find_first_of(";]"));
  text.remove_prefix(text.find_last_of(":) ") + 1);
  return text[0] >= 'A' ? text : std::string_view();
}

template <auto value>
void add_if_named(nb::dict& names) {
  if constexpr (constexpr auto name = enumerator_name<value>(); !name.empty())
    names[nb::str(name.data(), name.size())] = u64(value);
}

// Those below 32, and single bits up to 2^15.
template <class Enum, int... n>
nb::dict enumerators(std::integer_sequence<int, n...>) {
  nb::dict names;
  (add_if_named<Enum(n < 32 ? n : 32 << (n & 31))>(names), ...);
  return names;
}

}  // namespace

#pragma GCC diagnostic ignored "-Winvalid-offsetof"  // it works for any base that is not virtual
#define F(name)   \
  fields[#name] = \
      nb::make_tuple(offsetof(T, name), sizeof(T::name), item_bytes<decltype(T::name)>())
#define STRUCT(name, ...)                               \
  {                                                     \
    using T = name;                                     \
    nb::dict fields;                                    \
    __VA_ARGS__;                                        \
    structs[#name] = nb::make_tuple(sizeof(T), fields); \
  }
#define ENUM(name) enums[#name] = enumerators<name>(std::make_integer_sequence<int, 43>())
#define CONSTANT(name) constants[#name] = name

void bind_layouts(nb::module_& m) {
  nb::dict structs, enums, constants;
  m.attr("STRUCTS") = structs, m.attr("ENUMS") = enums, m.attr("CONSTANTS") = constants;
  m.attr("TOO_DEEP") = too_deep;

  STRUCT(TableMemory, F(text_end), F(site_count), F(slot_count), F(misuse_count), F(flags),
         F(launches), F(allocations), F(own_bytes), F(start), F(shift), F(free_counts), F(failure),
         F(misuses), F(freed), F(sites), F(blocks), F(text), F(old_frees));
  STRUCT(OldFreeList, F(count), F(blocks));
  STRUCT(AllocationSite, F(mallocs), F(frees), F(live_bytes), F(peak_bytes), F(sizes), F(stack),
         F(owner_name), F(kind), F(owner), F(points_used), F(enlargements), F(last_size),
         F(most_blocks), F(last_rise), F(first_tick), F(rise_tick), F(enlarged_tick),
         F(blocks_at_failure), F(bytes_at_failure), F(points));
  STRUCT(TrackedBlock, F(address), F(size), F(time), F(site), F(freed_by));
  STRUCT(FreedBlock, F(address), F(size), F(time), F(site), F(freed_by), F(freed_at));
  STRUCT(Misuse, F(site), F(kind), F(count), F(address), F(time), F(block));
  STRUCT(FailedAllocation, F(time), F(site), F(size), F(tick), F(free_bytes), F(total_bytes),
         F(own_bytes), F(is_recovered));
  ENUM(TableMemory::Flags), ENUM(BlockKind), ENUM(OwnerKind), CONSTANT(freed_by_stack);
  CONSTANT(made_in_capture), ENUM(Misuse::Kind);

  STRUCT(LogMemory, F(records), F(text_end), F(stamp_count), F(flags), F(busy_with_no_slot),
         F(saved_at), F(copy_stack), F(slots), F(stamps), F(ring), F(text));
  STRUCT(StreamSlot, F(last), F(marked), F(waited), F(frozen), F(moved_at), F(lost), F(kept_count),
         F(kept));
  STRUCT(LogRecord, F(number), F(time), F(stream), F(kind), F(flags), F(slot), F(kernel), F(stack),
         F(kernels), F(shape));
  STRUCT(Stamp, F(check), F(grid_id), F(time), F(number), F(stream), F(graph), F(kernel), F(flags));
  STRUCT(Shape, F(grid), F(block));
  ENUM(LogMemory::Flags), ENUM(LogRecord::Kind), ENUM(LogRecord::Flags), ENUM(Stamp::Flags);
  CONSTANT(no_slot), CONSTANT(kept_ahead);

  STRUCT(DriverFault, F(is_read), F(warp_error), F(address_error), F(instruction), F(address),
         F(has_page), F(access), F(page));
  CONSTANT(from_library);
  STRUCT(FaultHead, F(fault), F(stack_limit), F(may_read_memory));
  STRUCT(UnfinishedKernel, F(number), F(defined_at), F(function), F(image), F(shape), F(cluster),
         F(is_cooperative), F(has_arguments), F(static_shared), F(dynamic_shared), F(symbol_bytes),
         F(parameters), F(argument_bytes));
  STRUCT(ExportedBlock, F(address), F(size), F(handle));

  STRUCT(FrameInText, F(file), F(function), F(line), F(native));
  STRUCT(GridInText, F(name), F(shape));
  ENUM(Texts::Kind), CONSTANT(Texts::longest_name), CONSTANT(Texts::most_for_a_stack);
  CONSTANT(text_size_bits), CONSTANT(most_frames), CONSTANT(most_listed);

  STRUCT(HostState, F(python), F(python_runtime), F(collectives), F(gloo_begun), F(gloo_finished),
         F(gloo_failed_at), F(python_ended_at), F(is_aborted_by_thread), F(text_end), F(kernels),
         F(stacks), F(exception), F(text));
  STRUCT(PythonLayout, F(minor), F(top), F(through), F(previous), F(code), F(instruction), F(owner),
         F(file), F(name), F(first_line), F(bytecode), F(lines), F(thread_id), F(ascii), F(wide),
         F(interpreters), F(threads));
  CONSTANT(PythonLayout::owned_by_c);
  m.attr("COLLECTIVE_KERNELS") = collective_kernels;

  STRUCT(SpareRequest, F(pid), F(environment_size));
  STRUCT(MessageHead, F(kind), F(handle), F(id), F(details), F(text_size));
  STRUCT(Details, F(address), F(refusal), F(frees), F(device), F(intercepting), F(with_table),
         F(module), F(function), F(anchor), F(layout), F(version), F(has_gone));
  STRUCT(Answer, F(image), F(frees), F(line_table), F(header), F(shift), F(activity), F(table),
         F(log), F(log_on_device), F(stamp_kernel), F(own_stream), F(writes_records), F(goes_on),
         F(fault), F(fault_without_dump));
  STRUCT(RemoteCall, F(name), F(context), F(words), F(sent), F(results));
  ENUM(MessageHead::Kind), ENUM(Descriptor), ENUM(DumpState);
  CONSTANT(most_counted_failures), CONSTANT(followed_launches), CONSTANT(context_is_coming);

  STRUCT(Tag, F(magic), F(place), F(control));
  ENUM(Trampoline), ENUM(FatalFlags), ENUM(Service), CONSTANT(tag_magic), CONSTANT(running_slots);
  CONSTANT(requests_are_served), CONSTANT(spans_are_unchecked), CONSTANT(site_signature);
  m.attr("SITE_FUNCTION") = site_function;

  ENUM(Type), CONSTANT(code_bits), CONSTANT(span_code), ENUM(cpu::Outcome);
  m.def("name_hash", name_hash);

  STRUCT(Record, F(time), F(end), F(launch), F(block_x), F(block_y), F(block_z), F(thread),
         F(site));
  ENUM(Problem), ENUM(FailureKind), CONSTANT(other_message), CONSTANT(coarse_time_shift);
}

#undef F

}  // namespace hostcall
