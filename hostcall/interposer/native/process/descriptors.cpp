#include "process/descriptors.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "process/threads.h"

namespace hostcall {
namespace {

constexpr int lowest_own_descriptor = 16;

// The companion may answer one thread with what another has done for it. Only this tells the
// compiler and the sanitizers of that order.
constinit std::atomic<unsigned> transfers = 0;

template <class Byte, class Move>
bool move_all(Byte* data, size_t size, Move move) {
  transfers.fetch_add(1, std::memory_order_release);
  for (Byte* end = data + size; data < end;) {
    ssize_t count = move(data, end - data);
    if (count <= 0 && !(count && errno == EINTR)) return false;
    data += std::max<ssize_t>(count, 0);
  }
  transfers.load(std::memory_order_acquire);
  return true;
}

// A message of one byte, with room for one descriptor.
struct Envelope {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{nullptr, 0, &content, 1, control, sizeof control, 0};
};

}  // namespace

OwnDescriptor::OwnDescriptor(int descriptor) {
  if (descriptor < 0) return;
  NoCancellation no_cancellation;
  number_ = fcntl(descriptor, F_DUPFD_CLOEXEC, lowest_own_descriptor);
  close(descriptor);
  if (struct stat about; !fstat(number_, &about)) device_ = about.st_dev, inode_ = about.st_ino;
}

OwnDescriptor& OwnDescriptor::operator=(OwnDescriptor&& other) {
  std::swap(number_, other.number_);
  std::swap(device_, other.device_);
  std::swap(inode_, other.inode_);
  return *this;
}

OwnDescriptor::~OwnDescriptor() {
  NoCancellation no_cancellation;
  if (int number = get(); number >= 0) close(number);
}

int OwnDescriptor::get() const {
  struct stat about;
  bool is_open = number_ >= 0 && !fstat(number_, &about);
  return is_open && about.st_dev == device_ && about.st_ino == inode_ ? number_ : -1;
}

bool send_all(const OwnDescriptor& socket, const void* data, size_t size) {
  return move_all(static_cast<const char*>(data), size, [&](const char* at, size_t left) {
    return send(socket.get(), at, left, MSG_NOSIGNAL);
  });
}

bool receive_all(const OwnDescriptor& socket, void* data, size_t size) {
  return move_all(static_cast<char*>(data), size,
                  [&](char* at, size_t left) { return recv(socket.get(), at, left, 0); });
}

bool send_descriptor(const OwnDescriptor& socket, const OwnDescriptor& sent) {
  Envelope envelope;
  cmsghdr* head = CMSG_FIRSTHDR(&envelope.message);
  int number = sent.get();
  head->cmsg_len = CMSG_LEN(sizeof number);
  head->cmsg_level = SOL_SOCKET;
  head->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(head), &number, sizeof number);
  return TEMP_FAILURE_RETRY(sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL)) == 1;
}

bool receive_descriptor(const OwnDescriptor& socket, OwnDescriptor& received) {
  Envelope envelope;
  if (TEMP_FAILURE_RETRY(recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC)) != 1)
    return false;
  int number = -1;
  if (cmsghdr* head = CMSG_FIRSTHDR(&envelope.message); head && head->cmsg_type == SCM_RIGHTS)
    std::memcpy(&number, CMSG_DATA(head), sizeof number);
  received = OwnDescriptor(number);
  return true;
}

ssize_t write_without_signal(int descriptor, const void* data, size_t size) {
  NoSignals no_signals;
  NoCancellation no_cancellation;
  ssize_t count = write(descriptor, data, size);
  if (count < 0 && (errno == EPIPE || errno == EFBIG)) take_signal_of_write();
  return count;
}

int take_signal_of_write() {
  sigset_t those;
  sigemptyset(&those);
  sigaddset(&those, SIGPIPE);
  sigaddset(&those, SIGXFSZ);
  timespec at_once{};
  return std::max(sigtimedwait(&those, nullptr, &at_once), 0);
}

}  // namespace hostcall
