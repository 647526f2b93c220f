#include "output.h"

#include <hostcall/cpu/cores.h>

#include <future>
#include <unordered_map>

#include "checksum.h"

namespace hostcall {
namespace {

constexpr size_t max_page_batches = 4096, max_page_input = 64 << 20;
// Less is not worth a thread's start.
constexpr size_t bytes_per_thread = 96 << 10, copied_per_thread = 768 << 10;
constexpr size_t most_threads = 12;

// Several turns of every thread of a full GPU, and more warps than it holds.
constexpr u64 look_back_bytes = 64 << 20;
constexpr size_t most_warps = 16384;

bool matches(const std::vector<u32>& wanted, const Index& index) {
  return std::equal(wanted.begin(), wanted.begin() + std::min<size_t>(wanted.size(), 3),
                    index.begin());
}

bool matches(const Filter& filter, const FrameHead& head) {
  if (filter.sites && (head.site() >= filter.sites->size() || !(*filter.sites)[head.site()]))
    return false;
  return head.time() >= filter.since && matches(filter.block, block_of(head));
}

// Runs it on that many threads at once, the caller's among them, as far as there are cores.
template <class Work>
void on_threads(size_t count, Work work) {
  if (count > 1) count = std::min<size_t>({count, most_threads, size_t(usable_cores())});
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < count) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace

void Page::copy_text(char* to) const {
  std::vector<char*> starts{to};
  for (const Part& part : parts) starts.push_back(starts.back() + part.text.size());
  std::atomic<size_t> claimed = 0;
  on_threads((starts.back() - to) / copied_per_thread, [&] {
    for (size_t i; (i = claimed++) < parts.size();)
      std::ranges::copy(parts[i].text.view(), starts[i]);
  });
}

void Output::format_batch(const LogView& view, const Batch& batch, u64 from, const Filter& filter,
                          bool with_records, size_t budget, Part& part) const {
  std::vector<u32> words, scratch;
  part.next = {batch.end(), batch.head.totals.sequence()};
  part.intact = view.read(batch, words);
  if (!part.intact) return;
  part.text.room(std::min<size_t>(batch.head.bytes * growth_ * 1.1, budget));

  BatchFormats batch_formats(formats);
  u64 sequence = batch.head.first_sequence();
  for_each_frame(batch.head.position, words, [&](StoredFrame& frame) {
    const FrameHead& head = frame.head;
    if (sequence + frame.count() <= from || !matches(filter, head)) {
      sequence += frame.count();
      return true;
    }
    const Format& format = batch_formats.take(frame);

    u32& problems = part.sites[head.site()];
    u32 width = frame.row_width();
    u32 rank = 0;
    for (u32 lanes = head.lanes; lanes; lanes &= lanes - 1, rank++, sequence++) {
      Index thread = thread_of(head, std::countr_zero(lanes));
      if (sequence < from || !matches(filter.thread, thread)) continue;
      if (part.size() >= budget) {
        part.next = {batch.offset, sequence};
        part.whole = false;
        return false;
      }
      problems |= format.render(frame.row(rank, width, scratch), part.text);
      if (with_records)
        part.records.push_back({head.time(),
                                u32(part.text.size()),
                                head.launch,
                                head.block_x,
                                u16(head.block_yz),
                                u16(head.block_yz >> 16),
                                {u16(thread[0]), u16(thread[1]), u16(thread[2])},
                                u16(head.site())});
    }
    return true;
  });
}

Page Output::read(Cursor from, u64 end, const Filter& filter, bool with_records, size_t budget) {
  LogView view = log_->view();
  Page page{0, {}, from};

  // Choose about as many batches as will fit, up to the next gap.
  std::vector<Batch> batches;
  size_t input = 0;
  size_t wanted = std::min<double>(budget / growth_ * 0.9, max_page_input);
  u64 expected = from.sequence;
  auto batch = view.batch_from(from.offset);
  for (; batch && batch->offset < end; batch = view.batch_from(batch->end())) {
    if (u64 first = batch->head.first_sequence(); first > expected) {
      if (input) break;
      page.lost += first - expected;
    }
    expected = std::max(expected, batch->head.totals.sequence());
    batches.push_back(*batch);
    input += batch->head.bytes;
    if (input >= wanted || batches.size() == max_page_batches) break;
  }
  if (!batch && batches.empty() && view.state().totals.sequence() > expected) {
    page.lost = view.state().totals.sequence() - expected;  // the end of the log is damaged
    page.next = {view.state().end, view.state().totals.sequence()};
  }

  std::vector<Part> parts(batches.size());
  std::atomic<size_t> claimed = 0, made = 0;
  on_threads(input / bytes_per_thread, [&] {
    for (size_t i; made < budget && (i = claimed++) < batches.size(); made += parts[i].size())
      format_batch(view, batches[i], from.sequence, filter, with_records, budget, parts[i]);
  });

  size_t size = 0, used = 0;
  for (size_t i = 0; i < std::min<size_t>(claimed, parts.size()); i++) {
    Part& part = parts[i];
    if (used && (!part.intact || size + part.size() > budget)) break;
    if (!part.intact)
      page.lost +=
          part.next.sequence -
          std::min(part.next.sequence, std::max(from.sequence, batches[i].head.first_sequence()));
    page.next = {part.next.offset, std::max(part.next.sequence, from.sequence)};
    size += part.size();
    used += batches[i].head.bytes;
    bool last = !part.whole || !part.intact;
    page.parts.push_back(std::move(part));
    if (last) break;
  }
  if (used >= bytes_per_thread) growth_ = std::max(double(size) / used, 0.01);
  return page;
}

Cursor Output::seek_sequence(u64 sequence) const {
  auto batch = log_->view().last_batch(
      [&](const BatchHead& head) { return head.first_sequence() <= sequence; });
  return {batch ? batch->offset : 0, sequence};
}

Cursor Output::seek_position(u64 position) const {
  LogView view = log_->view();
  auto batch = view.last_batch([&](const BatchHead& head) {
    return head.position < position || (head.position == position && !head.bytes);
  });
  if (!batch) return {};
  Cursor cursor{batch->offset, batch->head.first_sequence()};
  if (std::vector<u32> words; view.read(*batch, words))
    for_each_frame(batch->head.position, words, [&](StoredFrame& frame) {
      if (frame.position < position) cursor.sequence += frame.count();
      return frame.position < position;
    });
  return cursor;
}

std::vector<Warp> Output::unfinished(Cursor at) const {
  // Of a warp, less its lanes.
  struct Hash {
    size_t operator()(const Warp& w) const { return checksum(w.data(), 16, 0); }
  };
  std::unordered_map<Warp, u32, Hash> open;  // lanes, by a warp with none
  LogView view = log_->view();
  const auto& chunks = view.state().chunks;
  auto first = std::ranges::lower_bound(chunks, at.offset - std::min(at.offset, look_back_bytes));
  if (first == chunks.end()) return {};

  std::vector<u32> words, scratch;
  Text text;
  u64 sequence = 0;
  for (auto b = view.batch_from(*first); b && b->head.first_sequence() < at.sequence;
       b = view.batch_from(b->end())) {
    if (b->head.first_sequence() != sequence) open.clear();  // as a reader does at a gap
    if (!view.read(*b, words)) continue;
    sequence = b->head.first_sequence();
    BatchFormats batch_formats(formats);
    for_each_frame(b->head.position, words, [&](StoredFrame& frame) {
      const FrameHead& head = frame.head;
      const Format& format = batch_formats.take(frame);

      u32 printed = head.lanes;
      u32 going_on = 0;
      u32 rank = 0;
      while (std::popcount(printed) + sequence > at.sequence) printed ^= std::bit_floor(printed);
      sequence += std::popcount(printed);
      if (format.ending() == Format::mid_line) going_on = printed;
      for (u32 rest = format.ending() == Format::either ? printed : 0; rest; rest &= rest - 1) {
        text.truncate(0);
        format.render(frame.row(rank++, frame.row_width(), scratch), text);
        if (!text.size())
          printed ^= rest & -rest;
        else if (!text.view().ends_with('\n'))
          going_on |= rest & -rest;
      }
      if (going_on || !open.empty()) {
        auto found = open.try_emplace({head.launch, head.block_x, head.block_yz, head.warp}).first;
        found->second = (found->second & ~printed) | going_on;
        if (!found->second || open.size() > most_warps) open.erase(found);
      }
      return sequence < at.sequence;
    });
  }
  std::vector<Warp> warps;
  if (sequence == at.sequence)
    for (auto [warp, lanes] : open) warps.push_back({warp[0], warp[1], warp[2], warp[3], lanes});
  return warps;
}

}  // namespace hostcall
