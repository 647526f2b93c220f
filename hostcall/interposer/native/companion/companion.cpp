#include "companion/companion.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <memory>

#include "companion/report.h"
#include "faults/dumps.h"
#include "memory/heap_fallback.h"
#include "process/threads.h"

namespace hostcall {
namespace {

// The companion's waits for the daemon end after `patience`. This is for one that is stopped.
constexpr int longest_silence_ms = 120'000;

std::pair<OwnDescriptor, OwnDescriptor> socket_pair() {
  int ends[2] = {-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  return {OwnDescriptor(ends[0]), OwnDescriptor(ends[1])};
}

OwnDescriptor new_companion() {
  auto [ours, theirs] = socket_pair();
  bool has_room = ours.get() >= 0 && theirs.get() >= 0;
  if (!has_room || !spawn_companion(theirs.get(), dump_descriptor())) return {};
  return std::move(ours);
}

bool await_reply(const OwnDescriptor& connection, MessageHead::Kind kind) {
  // The user's `patience` can be longer than that.
  bool awaits_daemon = kind == Message::follow || kind == Message::close || kind == Message::exit;
  pollfd reply{connection.get(), POLLIN, 0};
  return reply.fd >= 0 &&
         TEMP_FAILURE_RETRY(poll(&reply, 1, awaits_daemon ? -1 : longest_silence_ms)) > 0;
}

// Meanwhile this thread makes the companion's calls, since it may hold locks that those need.
bool converse(const OwnDescriptor& connection, const Message& message, Answer& answer) {
  auto& [kind, context, details, text] = message;
  MessageHead head{kind, u64(context.handle), context.id, details, text.size()};
  if (!send_all(connection, &head, sizeof head) || !send_all(connection, text.data(), text.size()))
    return false;
  for (RemoteCall call;
       await_reply(connection, kind) && receive_all(connection, &call, sizeof call);) {
    if (!call.name[0]) return receive_all(connection, &answer, sizeof answer);
    if (!answer_call(connection, call)) break;
  }
  return false;
}

void serve_channel(const OwnDescriptor& channel) {
  RemoteCall call;
  for (bool is_open = send_all(channel, "", 1); is_open;)
    is_open = receive_all(channel, &call, sizeof call) && answer_call(channel, call);
}

}  // namespace

void Companion::start() {
  if (has_started_) return;
  original_named("cuInit");  // the first takes the loader's lock, which another thread may hold
  NoCancellation no_cancellation;
  std::lock_guard lock(starting_);
  if (has_started_) return;
  sockets_ = companion_from_spare();
  if (sockets_.get() < 0) sockets_ = new_companion();
  if (sockets_.get() < 0 || !start_thread("hostcall-listen", [this] { listen(); })) {
    has_gone_ = true;
    sockets_ = {};
    report("Skipped", "a process cannot start its companion, and is not watched");
  }
  has_started_ = true;
}

void Companion::expect_context() {
  NoCancellation no_cancellation;
  if (has_started_ && !has_gone_ && !has_expected_context_.exchange(true))
    send_all(sockets_, &context_is_coming, 1);
}

void Companion::listen() {
  for (OwnDescriptor received; receive_descriptor(sockets_, received);) {
    auto channel = std::make_shared<OwnDescriptor>(std::move(received));
    start_thread("hostcall-calls", [channel] { serve_channel(*channel); });
  }
  give_up();
  take_over_heaps();
}

std::optional<Answer> Companion::tell(const Message& message) {
  start();
  NoCancellation no_cancellation;
  Connection* connection = has_gone_ ? nullptr : take_connection();
  if (!connection) return std::nullopt;
  if (Answer answer; converse(connection->socket, message, answer)) {
    connection->is_busy = false;
    return answer;
  }
  connection->socket = {};
  give_up();
  return std::nullopt;
}

Companion::Connection* Companion::take_connection() {
  for (Connection* connection = connections_; connection; connection = connection->next)
    if (!connection->is_busy.exchange(true)) return connection;
  auto [ours, theirs] = socket_pair();
  if (ours.get() < 0 || theirs.get() < 0) {
    report("Skipped", "work of a process that was at its limit of open files");
    return nullptr;
  }
  std::unique_ptr<Connection> connection(new Connection{std::move(ours), true, connections_});
  if (!send_descriptor(sockets_, theirs)) return give_up(), nullptr;
  while (!connections_.compare_exchange_weak(connection->next, connection.get())) {
  }
  return connection.release();
}

void Companion::give_up() {
  if (has_gone_.exchange(true)) return;
  shutdown(sockets_.get(), SHUT_RDWR);
  report("Skipped", "a process has lost its companion, and is watched no further");
}

}  // namespace hostcall
