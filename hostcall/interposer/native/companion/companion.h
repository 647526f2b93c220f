// The companion: a Python process, hostcall.interposer.companion, that holds the program's jobs. A
// hook can wait for it, as it cannot for a thread that needs the program's GIL. It works on the
// program's contexts by asking the thread that waits, or one of ours, to make its calls.
//
// Hold no lock while you wait for it. Two threads may then tell it the same thing, and each gets
// the same answer.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "companion/message_layout.h"
#include "process/contexts.h"
#include "process/descriptors.h"

namespace hostcall {

// What the companion is told.
struct Message {
  using enum MessageHead::Kind;

  MessageHead::Kind kind;
  ContextKey context = {};
  Details details = {};
  std::string text = {};
};

// Our end of it. Any thread may use it.
//
// One socket mostly carries others: a *connection* for each thread that tells it something at the
// same time, and from its side a *channel* for each thread of its own that makes calls.
class Companion {
 public:
  // Does not wait for a new Python, which thus starts while the driver does.
  void start();

  // Returns at once, so that it gets ready for a job while the driver makes the first context.
  void expect_context();

  // Nothing if the companion has gone, or if there is no room for a connection.
  std::optional<Answer> tell(const Message& message);

 private:
  struct Connection {
    OwnDescriptor socket;
    std::atomic<bool> is_busy;
    Connection* next;
  };

  void listen();
  Connection* take_connection();
  void give_up();

  std::mutex starting_;
  std::atomic<bool> has_started_ = false, has_gone_ = false, has_expected_context_ = false;
  OwnDescriptor sockets_;
  std::atomic<Connection*> connections_ = nullptr;
};

// Starts the process, with each as its Descriptor. The second may be negative.
bool spawn_companion(int socket, int dumps);

// A socket to a fork of the run's spare companion, or none if this process must start its own.
OwnDescriptor companion_from_spare();

// Makes one of its calls. False if the socket is of no more use.
bool answer_call(const OwnDescriptor& socket, RemoteCall& call) noexcept;

}  // namespace hostcall
