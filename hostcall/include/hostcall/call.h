// Calls of host functions. The lanes of a warp that call together share a port.
//
// The job decides when a function is too late, since only it knows whether one is making progress.
// The device gives up by itself only if the job's dispatcher has stopped.
#pragma once

#include "call_layout.h"
#include "failure.h"

namespace hostcall {

// A word of Context::port_states is the ticket of the port's last call << 32 | its delay << 16 |
// these flags.
constexpr u64 port_taken = 1, port_unanswered = 2;

// A look at the answer crosses the bus twice, so one that comes just too soon costs a microsecond.
// The first therefore waits for a delay, in cycles, after which about nine answers in ten are
// there. Answers that take many looks are not worth that.
HOSTCALL_INLINE u32 next_delay(u32 delay, u32 looks) {
  constexpr u32 step_up = 128, step_down = 16, longest = 5120;
  if (looks > 4) return delay / 2;
  if (looks > 1) return delay < longest ? delay + step_up : delay;
  return delay > step_down ? delay - step_down : 0;
}

// Ends a wait once the dispatcher's heartbeat has stood still for the job's patience.
struct Watchdog {
  Context& context;
  u64 since = 0;
  u64 beat = 0;

  HOSTCALL_INLINE bool expired() {
    if (!since) since = now();
    if (now() - since < context.rings[heap_ring].patience) return false;
    u64 seen = load_host(&context.calls->heartbeat);
    if (seen == beat) return true;
    beat = seen;
    since = now();
    return false;
  }
};

// How many looks it took, up to 200, or zero if there is no answer.
HOSTCALL_INLINE u32 await_answer(Watchdog& watchdog, const Unit* unit, u32 ticket, Unit& answer) {
  u32 looks = 1;
  HOSTCALL_ROLLED
  for (; (answer = load_unit(unit)).tag != ticket; looks += looks < 200) {
    // A quick answer is not kept waiting, and a thousand slow ones do not flood the bus.
    if (looks <= 16) continue;
    if (watchdog.expired()) return 0;
    nap(looks * 250);
  }
  return looks;
}

// The ticket for this call << 32 | the port's delay << 16 | its index. Or `refused`.
HOSTCALL_INLINE u64 take_port(Context& context, Watchdog& watchdog) {
  HOSTCALL_ROLLED
  for (u32 port = warp_slot() * 2654435761u >> 16, pause = 100;; port = port * 5 + 1) {
    u64* word = &context.port_states[port % call_ports];
    u64 state = fetch_or(word, port_taken);
    if (state & port_taken) {
      if (watchdog.expired()) return refused;
      nap_and_grow(pause, 50000);
      continue;
    }
    Unit answer;
    const Unit* last = context.calls->ports[port % call_ports].answers;
    if (state & port_unanswered && !await_answer(watchdog, last, state >> 32, answer)) {
      store(word, state);
      return refused;
    }
    u32 ticket = u32(state >> 32) + 1;
    return u64(ticket ? ticket : 1) << 32 | (state & 0xffff0000) | port % call_ports;
  }
}

HOSTCALL_INLINE CallStatus exchange_call(Context& context, Group group, u32 site, Call& call) {
  u64 name = call.name, signature = call.signature;
  u32 count = call.count, posted = call.posted;
  bool spans = span_bits(signature);
  if (spans) {
    fence_system();  // the function must see what the kernel wrote
    sync_lanes(group.lanes);
  }
  Watchdog watchdog{context};
  Calls& calls = *context.calls;
  u32 rank = group.rank();
  u64 taken = group.from_leader(rank == 0 ? take_port(context, watchdog) : 0);
  if (taken == refused) return CallStatus::timeout;

  u32 index = u16(taken), delay = u16(taken >> 16);
  u32 ticket = taken >> 32;
  CallPort& port = calls.ports[index];
  HOSTCALL_ROLLED
  for (u32 i = 0; i < count; i++) {
    const Block& value = call.arguments[i];
    store_unit(&port.arguments[i * group.size() + rank], value.address_low, value.high,
               value.size_low, ticket);
  }
  Unit answer{};
  bool answered = false;
  if (rank == 0) {
    store_unit(&port.head[0], u32(name), name >> 32, group.size() | posted << 8, ticket);
    store_unit(&port.head[1], u32(signature), signature >> 32, site, ticket);
    store_host(&calls.tickets[index], ticket);
    store_unit(&port.caller, site | warp_in_block() << 16, 0, linear_block(), coarse_time());
    if (!posted) {
      spin(delay);
      u32 looks = await_answer(watchdog, port.answers, ticket, answer);
      answered = looks;
      delay = next_delay(delay, looks);
    }
  }
  // The first answer is written last, so the others seldom wait. But nothing orders their loads
  // after the leader's, so each trusts only the ticket on its own answer.
  answered = group.from_leader(u32(answered));
  if (answered && rank) answered = await_answer(watchdog, &port.answers[rank], ticket, answer);
  if (spans && answered) fence_system();  // and the kernel what the function wrote
  u32 status = posted ? 0 : answered ? answer.words[2] : u32(CallStatus::timeout);
  call.result = u64(answer.words[1]) << 32 | answer.words[0];
  sync_lanes(group.lanes);  // all have their answers before another warp's can come
  u64 state = u64(ticket) << 32 | delay << 16 | (answered ? 0 : port_unanswered);
  if (rank == 0) store(&context.port_states[index], state);
  return CallStatus(status);
}

HOSTCALL_INLINE CallStatus call_host(Context& context, u32 site, const char* name, Call& call) {
  Group group =
      group_by(call.name ^ call.signature * 0x9e3779b97f4a7c15ull ^ u64(site) << 1 ^ call.posted);
  CallStatus status = exchange_call(context, group, site, call);
  if (status != CallStatus::ok)
    report_failure(context, FailureKind::call_failed, site, 0,
                   status == CallStatus::unknown    ? "there is no host function '%s'"
                   : status == CallStatus::mismatch ? "'%s' cannot take this call"
                   : status == CallStatus::raised   ? "'%s' raised"
                                                    : "'%s' did not answer in time",
                   &name);
  return status;
}

}  // namespace hostcall
