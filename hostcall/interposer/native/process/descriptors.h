// The interposer's descriptors and writes, among those of a program that does not know of them.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace hostcall {

// A descriptor of ours. The program may close it, and open a file that gets the same number.
class OwnDescriptor {
 public:
  OwnDescriptor() = default;
  // Takes it over, and moves it clear of the standard streams, which may be closed.
  explicit OwnDescriptor(int descriptor);
  OwnDescriptor(OwnDescriptor&& other) { *this = static_cast<OwnDescriptor&&>(other); }
  OwnDescriptor& operator=(OwnDescriptor&& other);
  ~OwnDescriptor();

  // Negative if it is no longer ours. Ask before each use.
  int get() const;

 private:
  int number_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

// Each returns whether all the bytes went, or came.
bool send_all(const OwnDescriptor& socket, const void* data, size_t size);
bool receive_all(const OwnDescriptor& socket, void* data, size_t size);

bool send_descriptor(const OwnDescriptor& socket, const OwnDescriptor& sent);
// False at the socket's end. With no room for another descriptor, `received` is left empty.
bool receive_descriptor(const OwnDescriptor& socket, OwnDescriptor& received);

// As write(2), but a closed pipe or `ulimit -f` sends the program no signal.
ssize_t write_without_signal(int descriptor, const void* data, size_t size);

// The signal that a failed write has left for this thread, which blocks it. Zero if there is none.
int take_signal_of_write();

}  // namespace hostcall
