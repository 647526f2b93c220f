// hostcall_service._native. Whatever can take long runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checksum.h"
#include "ledger.h"
#include "output.h"
#include "owners.h"
#include "poller.h"

namespace nb = nanobind;
using namespace hostcall;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

namespace {

nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Python objects are many times the size of their frames, so these take a slice of the log.
constexpr u64 slice_bytes = 64 << 10;

std::vector<nb::bytes> next_notes(Replay& replay) {
  std::vector<nb::bytes> notes;
  replay.run(
      [&](StoredFrame& frame) {
        notes.push_back(to_bytes(frame.body.bytes(frame.body.read<u32>())));
      },
      replay.offset + slice_bytes);
  return notes;
}

using IndexTuple = std::tuple<u32, u32, u32>;
using Messages = std::vector<std::pair<IndexTuple, nb::bytes>>;  // by thread

// (site, cause, count, time, launch, block, messages) for each frame, with up to 8 messages.
auto next_failures(Replay& replay) {
  std::vector<std::tuple<u32, u32, u64, u64, u32, IndexTuple, Messages>> failures;
  Format format;
  std::vector<u32> scratch;
  replay.run(
      [&](StoredFrame& frame) {
        const FrameHead& head = frame.head;
        auto failure = frame.body.read<Failure>();
        if (head.lanes) take_inline_format(frame, format);
        Messages threads;
        for (u32 lanes = head.lanes, rank = 0; lanes && rank < 8; lanes &= lanes - 1, rank++) {
          Text text;
          format.render(frame.row(rank, frame.row_width(), scratch), text);
          threads.emplace_back(std::tuple_cat(thread_of(head, std::countr_zero(lanes))),
                               to_bytes(text.view()));
        }
        u64 count = u64(failure.count_high) << 32 | failure.count_low;
        failures.emplace_back(head.site(), failure.cause, count, head.time(), head.launch,
                              std::tuple_cat(block_of(head)), std::move(threads));
      },
      replay.offset + slice_bytes);
  return failures;
}

using Pair = std::pair<u64, u64>;
Pair to_pair(Cursor cursor) { return {cursor.offset, cursor.sequence}; }

// (lost, text, records, {site: problems}, next cursor, whether every record ends its line)
auto read_page(Output& output, Pair from, u64 end, const Filter& filter, bool with_records,
               size_t budget) {
  Page page;
  size_t text_size = 0, record_count = 0;
  {
    nb::gil_scoped_release released;
    page = output.read({from.first, from.second}, end, filter, with_records, budget);
    for (Part& part : page.parts) {
      text_size += part.text.size();
      record_count += part.records.size();
    }
  }
  nb::bytes text(nullptr, text_size);
  nb::bytes records(nullptr, record_count * sizeof(Record));
  char* text_start = const_cast<char*>(text.c_str());
  char* record_at = const_cast<char*>(records.c_str());
  std::map<u32, u32> sites;
  bool whole_lines = true;
  {
    nb::gil_scoped_release released;
    page.copy_text(text_start);
    u32 before = 0;
    for (Part& part : page.parts) {
      for (Record record : part.records) {
        whole_lines &= !record.end || part.text.view()[record.end - 1] == '\n';
        record.end += before;
        std::memcpy(record_at, &record, sizeof record);
        record_at += sizeof record;
      }
      before += part.text.size();
      for (auto [site, problems] : part.sites) sites[site] |= problems;
    }
    page.parts.clear();
  }
  return std::tuple(page.lost, text, records, sites, to_pair(page.next), whole_lines);
}

void bind_store(nb::module_& m) {
  nb::class_<Totals>(m, "Totals")
      .def_ro("records", &Totals::records)
      .def_prop_ro("sequence", &Totals::sequence)
      .def_prop_ro("lost", [](const Totals& t) { return t.sequence() - t.records; })
      .def_ro("torn", &Totals::torn);

  nb::class_<Log>(m, "Log")
      .def(nb::init<std::filesystem::path, u64>(), NoGil())
      .def("totals", &Log::totals)
      .def("end", &Log::end)
      .def("evict", &Log::evict, NoGil())
      .def("evicted", &Log::evicted, NoGil())
      .def("position", [](const Log& log) { return log.state().position; });

  nb::class_<Replay>(m, "Replay")
      .def(nb::init<std::shared_ptr<Log>, u64, u64, u64>(), nb::arg(), nb::arg("offset") = 0,
           nb::arg("sequence") = 0, nb::arg("missing") = 0)
      .def_ro("offset", &Replay::offset)
      .def_ro("sequence", &Replay::sequence)
      .def_ro("missing", &Replay::missing)
      .def("behind", &Replay::behind)
      .def("notes", next_notes)
      .def("failures", next_failures)
      .def(
          "against",
          [](Replay& replay, Ledger& ledger) {
            replay.run([&](StoredFrame& frame) { ledger.apply_later(frame); });
          },
          NoGil())
      .def(
          "into",
          [](Replay& replay, Ledger& ledger, const std::vector<u32>& kernels, u64 end) {
            replay.run([&](StoredFrame& frame) { ledger.apply(frame, kernels); }, end);
          },
          NoGil());

  nb::class_<Filter>(m, "Filter")
      .def(nb::init<std::optional<std::vector<bool>>, std::vector<u32>, std::vector<u32>, u64>(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::arg());

  nb::class_<Output>(m, "Output")
      .def(nb::init<std::shared_ptr<Log>>())
      .def("set_format",
           [](Output& o, u32 site, nb::bytes f) { o.formats.set(site, {f.c_str(), f.size()}); })
      .def("read", read_page)
      .def(
          "seek_sequence", [](Output& o, u64 n) { return to_pair(o.seek_sequence(n)); }, NoGil())
      .def(
          "seek_position", [](Output& o, u64 n) { return to_pair(o.seek_position(n)); }, NoGil())
      .def(
          "unfinished", [](Output& o, Pair at) { return o.unfinished({at.first, at.second}); },
          NoGil());
}

void bind_ledger(nb::module_& m) {
  nb::class_<Account>(m, "Account")
      .def_ro("mallocs", &Account::mallocs)
      .def_ro("frees", &Account::frees)
      .def_ro("live_bytes", &Account::live_bytes)
      .def_ro("peak_bytes", &Account::peak_bytes);
  nb::class_<KernelAccount, Account>(m, "KernelAccount").def_ro("sizes", &KernelAccount::sizes);
  nb::class_<LaunchAccount, Account>(m, "LaunchAccount")
      .def_ro("kernel", &LaunchAccount::kernel)
      .def_ro("launch", &LaunchAccount::launch);
  nb::class_<Caller>(m, "Caller")
      .def_ro("site", &Caller::site)
      .def_ro("launch", &Caller::launch)
      .def_ro("time", &Caller::time)
      .def_prop_ro("block", [](const Caller& c) { return std::tuple_cat(c.block); })
      .def_prop_ro("thread", [](const Caller& c) { return std::tuple_cat(c.thread); });
  nb::class_<Leak>(m, "Leak")
      .def_ro("site", &Leak::site)
      .def_ro("blocks", &Leak::blocks)
      .def_ro("bytes", &Leak::bytes)
      .def_ro("smallest", &Leak::smallest)
      .def_ro("largest", &Leak::largest)
      .def_ro("oldest", &Leak::oldest)
      .def_ro("newest", &Leak::newest)
      .def_ro("launches", &Leak::launches)
      .def_ro("first_launches", &Leak::first_launches)
      .def_ro("callers", &Leak::callers)
      .def_ro("site_launches", &Leak::site_launches)
      .def_ro("last_rise", &Leak::last_rise)
      .def_ro("accumulates", &Leak::accumulates);
  nb::class_<FoundBlock>(m, "FoundBlock")
      .def_ro("address", &FoundBlock::address)
      .def_ro("size", &FoundBlock::size)
      .def_ro("caller", &FoundBlock::caller);
  nb::class_<Ledger>(m, "Ledger")
      .def(nb::init<size_t>())
      .def("save", &Ledger::save, NoGil())
      .def("load", &Ledger::load, NoGil())
      .def("saved_bytes", &Ledger::saved_bytes)
      .def("overfull", &Ledger::overfull)
      .def("live_blocks", &Ledger::live_blocks)
      .def("kernels", &Ledger::kernels)
      .def("history",
           [](const Ledger& ledger, size_t kernel) {
             std::vector<std::tuple<u64, u64, u64>> points;
             for (auto [time, live, peak] : ledger.histories().at(kernel).points)
               points.emplace_back(time, live, peak);
             return points;
           })
      .def("launches", &Ledger::launches)
      .def("leaks", &Ledger::leaks, NoGil())
      .def("block_holding", &Ledger::block_holding, NoGil())
      .def("exact", &Ledger::exact);
  nb::class_<LaterFrees>(m, "LaterFrees").def("against", &LaterFrees::against, NoGil());
  nb::class_<Owners>(m, "Owners")
      .def(nb::init<>())
      .def("live_blocks", &Owners::live_blocks)
      .def("add", &Owners::add, NoGil())
      .def("read", &Owners::read, NoGil());
}

void bind_draining(nb::module_& m) {
  using Logs = std::array<std::shared_ptr<Log>, ring_count>;
  m.attr("OVER_STORE_BYTES") = over_store_bytes;
  nb::class_<JobLimits>(m, "JobLimits").def(nb::init<u32, u32, u32>());
  nb::class_<WriteQuota>(m, "WriteQuota")
      .def(nb::init<int, u64, u64>())
      .def("written", &WriteQuota::written)
      .def("take_disk_error", &WriteQuota::take_disk_error)
      .def("grant", &WriteQuota::grant);
  nb::class_<Segment>(m, "Segment")
      .def(nb::init<int, u32, JobLimits, const Logs&, std::shared_ptr<WriteQuota>>())
      .def("catch_up", &Segment::catch_up, NoGil())
      .def("start_chunk", &Segment::start_chunk, NoGil())
      .def("corrupt", &Segment::corrupt)
      .def("fill", &Segment::fill)
      .def("catch_up_notes", &Segment::catch_up_notes, NoGil())
      .def("finish", &Segment::finish, NoGil())
      .def("markers", &Segment::markers, NoGil())
      .def("waiting_calls", &Segment::waiting_calls, NoGil())
      .def("closed", &Segment::closed)
      .def("context_dead", &Segment::context_dead)
      .def("is_idle", &Segment::is_idle)
      .def("heap_reserved", &Segment::heap_reserved)
      .def("overflowed", &Segment::overflowed)
      .def("problems", &Segment::problems);
  nb::class_<Poller>(m, "Poller")
      .def(nb::init<u32, int>())
      .def("add", &Poller::add, NoGil())
      .def("remove", &Poller::remove, NoGil())
      .def("working", &Poller::working)
      .def("arm", &Poller::arm)
      .def("stop", &Poller::stop, NoGil());
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("STORE_FORMAT") = store_format;
  m.attr("MAX_CHUNK_BYTES") = max_chunk_bytes;
  m.def("set_checksum", [](uintptr_t address) { checksum = decltype(checksum)(address); });
  m.def("limit_call_text", [](size_t bytes) { call_text_limit = std::min(bytes, max_call_text); });
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), message).ptr());
    }
  });
  bind_store(m);
  bind_ledger(m);
  bind_draining(m);
}
