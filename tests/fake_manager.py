"""Stands in for systemd, which cannot run in CI: its sockets, its notify socket, its store."""

import fcntl
import os
import signal
import socket
import threading

from hostcall.wire.homes import launcher
from support import eventually


class FakeManager:
    def __init__(self, home, **environment):
        home.mkdir()
        self.messages, self.store, self.pid = [], {}, None
        self._sockets = []
        for name, kind in (("attach", socket.SOCK_SEQPACKET), ("control", socket.SOCK_STREAM)):
            self._sockets.append(socket.socket(socket.AF_UNIX, kind))
            self._sockets[-1].bind(str(home / f"{name}.sock"))
            self._sockets[-1].listen()
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind("")  # an abstract name of its own
        address = "@" + self._notify.getsockname()[1:].decode()
        self._environment = {**os.environ, "NOTIFY_SOCKET": address, **environment}
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.pid:
            self.stop(signal.SIGKILL)
        self._notify.sendto(b"", self._notify.getsockname())
        self._listener.join()
        for descriptor in self.store.values():
            os.close(descriptor)
        for each in (*self._sockets, self._notify):
            each.close()

    def start(self, command=None):
        passed = [("hostcall.socket", s.fileno()) for s in self._sockets] + [*self.store.items()]
        copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 500) for _, descriptor in passed]
        actions = [(os.POSIX_SPAWN_DUP2, copy, 3 + index) for index, copy in enumerate(copies)]
        names = {"LISTEN_FDS": str(len(passed)), "LISTEN_FDNAMES": ":".join(n for n, _ in passed)}
        command = [
            "sh",
            "-c",
            'LISTEN_PID=$$ exec "$@"',
            "sh",
            *(command or launcher.daemon_command()),
        ]
        ready = self.messages.count("READY=1")
        self.pid = os.posix_spawnp("sh", command, self._environment | names, file_actions=actions)
        for copy in copies:
            os.close(copy)
        eventually(lambda: self.messages.count("READY=1") > ready)

    def stop(self, number):
        os.kill(self.pid, number)
        status, self.pid = os.waitpid(self.pid, 0)[1], None
        return os.waitstatus_to_exitcode(status)

    def _listen(self):
        while (received := socket.recv_fds(self._notify, 4096, 8))[0]:
            message = received[0].decode()
            fields = dict(line.split("=", 1) for line in message.splitlines())
            if "FDSTORE" in fields:
                assert fields["FDPOLL"] == "0" and fields["FDNAME"] not in self.store
                [self.store[fields["FDNAME"]]] = received[1]
            elif "FDSTOREREMOVE" in fields and fields["FDNAME"] in self.store:
                os.close(self.store.pop(fields["FDNAME"]))
            self.messages.append(message)
