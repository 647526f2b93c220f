"""The service manager's side of things. With no manager, all of it does nothing."""

import array
import os
import socket

import structlog

_FIRST_DESCRIPTOR = 3

log = structlog.get_logger()


class ServiceManager:
    """The descriptors that systemd has passed in, and the messages that it is sent."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self.watchdog_seconds: float | None = None
        if _is_ours("WATCHDOG_PID", default=True) and "WATCHDOG_USEC" in os.environ:
            self.watchdog_seconds = int(os.environ["WATCHDOG_USEC"]) / 1e6
        # Descriptors by name: the sockets that it listens on for us, and what we gave it to keep.
        self.inherited: dict[int, str] = {}
        if _is_ours("LISTEN_PID", default=False):
            names = os.environ.get("LISTEN_FDNAMES", "").split(":")
            for index in range(int(os.environ["LISTEN_FDS"])):
                os.set_inheritable(_FIRST_DESCRIPTOR + index, False)
                self.inherited[_FIRST_DESCRIPTOR + index] = "".join(names[index : index + 1])

    def notify(self, message: str, *descriptors: int) -> None:
        if not self._address:
            return
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(5.0)
                sender.sendmsg([message.encode()], rights if descriptors else [], 0, self._address)
        except OSError as error:
            log.warning("cannot reach the service manager", reason=str(error))

    def store_descriptor(self, name: str, descriptor: int) -> None:
        # Without FDPOLL=0 it would drop a pidfd whose process has ended.
        self.notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", descriptor)

    def remove_descriptor(self, name: str) -> None:
        self.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")


def _is_ours(variable: str, default: bool) -> bool:
    return os.environ[variable] == str(os.getpid()) if variable in os.environ else default
