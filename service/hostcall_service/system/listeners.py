"""The daemon's listening sockets. The two Unix ones may come from the service manager."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import Home, SocketDirectory
from hostcall.wire.queries.remote import Address
from hostcall_service.system.systemd import ServiceManager

_BACKLOG = 1024


def on_tcp(setting: str, address: Address, family: int = socket.AF_UNSPEC) -> socket.socket:
    """Listens at the first address that the host has in `family`."""
    try:
        found = socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
        family, _, _, _, place = found[0]
        listener = socket.create_server(
            place, family=family, backlog=_BACKLOG, dualstack_ipv6=family == socket.AF_INET6
        )
    except (OSError, ValueError) as error:
        raise HostcallError(f"cannot listen on {setting} {address}: {error}") from None
    listener.setblocking(False)
    return listener


@contextlib.contextmanager
def listening(home: Home, manager: ServiceManager, name: str, kind: int) -> Iterator[socket.socket]:
    """Yields systemd's socket of that kind, or else a new one. The daemon's two differ in kind."""
    for descriptor in manager.inherited:
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with socket.socket(fileno=os.dup(descriptor)) as inherited:
                if (inherited.family, inherited.type) == (socket.AF_UNIX, kind):
                    inherited.setblocking(False)
                    yield inherited
                    return

    with (
        contextlib.closing(SocketDirectory(home)) as directory,
        socket.socket(socket.AF_UNIX, kind) as listener,
    ):
        address = directory.address(name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
        os.chmod(address, 0o666 if home.system else 0o600)
        bound = os.stat(address)
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        try:
            yield listener
        finally:
            # A socket unit that has started since has put its own there.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(bound, os.stat(address)):
                    os.unlink(address)
