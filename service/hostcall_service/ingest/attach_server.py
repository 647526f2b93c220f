"""The attach socket: hands out segments, and says goodbye when a job's records are all stored."""

import asyncio
import contextlib
import errno
import functools
import os
import select
import socket
from dataclasses import dataclass, field

import msgspec
import structlog

from hostcall import _native as layout
from hostcall.errors import HostcallError
from hostcall.wire import PROTOCOL
from hostcall.wire.homes.home import credentials
from hostcall.wire.jobs import attach
from hostcall_service.ingest.live_jobs import LiveJob, LiveJobs
from hostcall_service.ingest.polling import is_ready
from hostcall_service.system import acceptor
from hostcall_service.system.home_watch import HomeWatch

_MOST_DESCRIPTORS = 2

log = structlog.get_logger()


@dataclass
class _Peer:
    """One connection: a job's, or a client's, which says nothing and only watches for our end."""

    connection: socket.socket
    uid: int
    refusal: str | None  # the answer to whatever it says
    live: LiveJob | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class AttachServer:
    """Answers the messages of the attach socket's connections."""

    def __init__(self, live_jobs: LiveJobs, home_watch: HomeWatch) -> None:
        self._live_jobs = live_jobs
        self._home_watch = home_watch
        self._loop = asyncio.get_running_loop()

    async def serve(self, connection: socket.socket, refusal: str | None) -> None:
        peer = _Peer(connection, credentials(connection)[1], refusal)
        self._loop.add_reader(connection, self._receive, peer)
        try:
            await peer.finished.wait()
        finally:
            self._hang_up(peer)

    def _receive(self, peer: _Peer) -> None:
        descriptors: list[int] = []
        try:
            data, descriptors, flags, _ = socket.recv_fds(
                peer.connection, attach.MAX_MESSAGE_BYTES, _MOST_DESCRIPTORS
            )
            if not data:
                return self._hang_up(peer)
            if peer.refusal:
                return self._answer(peer, attach.Refusal(peer.refusal, PROTOCOL))
            if flags & socket.MSG_CTRUNC and len(descriptors) < _MOST_DESCRIPTORS:
                raise HostcallError(acceptor.out_of_descriptors())
            opening = attach.decode_opening(data)
            if opening.protocol not in (None, PROTOCOL) and opening.uuid is None:
                raise HostcallError(attach.protocols_differ(opening.protocol, PROTOCOL))
            message = attach.decode_request(data)
            if isinstance(message, attach.Hello) and not peer.live:
                self._welcome(peer, message, descriptors)
            elif isinstance(message, attach.Probe) and not peer.live:
                self._answer(peer, attach.Goodbye())
            elif isinstance(message, attach.Share) and peer.live and descriptors:
                stop = functools.partial(_send_stop, peer) if message.stoppable else None
                self._live_jobs.watch(peer.live, message.kind, descriptors[0], stop)
            elif isinstance(message, attach.LastNotes) and peer.live:
                self._live_jobs.stop_awaiting(peer.live)
            elif isinstance(message, attach.Detach) and peer.live:
                self._live_jobs.end(peer.live, detached=True)
            else:
                raise HostcallError(f"{type(message).__name__} is out of turn")
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hang_up(peer)
        except (HostcallError, msgspec.DecodeError, UnicodeError, RuntimeError) as error:
            self._refuse(peer, str(error))
        except OSError as error:
            exhausted = error.errno == errno.EMFILE
            self._refuse(peer, acceptor.out_of_descriptors() if exhausted else str(error))
        except MemoryError:
            self._refuse(peer, "the daemon is out of memory")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _welcome(self, peer: _Peer, hello: attach.Hello, descriptors: list[int]) -> None:
        _check(hello, descriptors)
        self._home_watch.check()
        if hello.uuid is not None:
            live = self._live_jobs.readmit(hello.uuid, peer.uid, *descriptors)
        elif is_ready(peer.connection.fileno(), select.POLLHUP):  # it gave up while it was queued
            return self._hang_up(peer)
        else:
            live = self._live_jobs.admit(hello, _pid_of(descriptors[0]), peer.uid, *descriptors)
        if live is None:
            return self._answer(peer, attach.Goodbye())
        peer.live = live
        live.on_ended = lambda: self._answer(peer, attach.Goodbye())
        welcome = attach.encode(attach.Welcome(live.job.id, live.job.meta.uuid))
        try:
            socket.send_fds(peer.connection, [welcome], [] if hello.uuid else [live.memfd])
        except OSError:
            self._live_jobs.withdraw(live)
            raise
        live.awaits_welcome = False

    def _refuse(self, peer: _Peer, reason: str) -> None:
        log.warning("attach refused", uid=peer.uid, reason=reason[:1000])
        self._answer(peer, attach.Refusal(reason[:1000], PROTOCOL))

    def _answer(self, peer: _Peer, last: attach.Goodbye | attach.Refusal) -> None:
        with contextlib.suppress(OSError):
            peer.connection.send(attach.encode(last))
        self._hang_up(peer)

    def _hang_up(self, peer: _Peer) -> None:
        if not peer.finished.is_set():
            peer.finished.set()
            self._loop.remove_reader(peer.connection)
            if peer.live:
                self._live_jobs.stop_awaiting(peer.live)
            peer.live = None


def _send_stop(peer: _Peer, end: bool) -> None:
    try:
        peer.connection.send(attach.encode(attach.Stop(end)))
    except OSError:
        raise HostcallError("the job no longer listens, and cannot be stopped") from None


def _check(hello: attach.Hello, descriptors: list[int]) -> None:
    if not layout.MIN_SHIFT <= hello.identity.shift <= layout.MAX_SHIFT:
        raise HostcallError("the ring size is out of range")
    if len(descriptors) not in ((1, 2) if hello.uuid is None else (2,)):
        raise HostcallError("the job sent the wrong descriptors")
    if not os.readlink(f"/proc/self/fd/{descriptors[0]}").startswith(
        ("anon_inode:[pidfd", "pidfd")
    ):
        raise HostcallError("the job sent no pidfd")


def _pid_of(pidfd: int) -> int:
    """The job's pid, or zero if it is in a namespace that we cannot see. The socket's peer would
    not do, since it may be a companion."""
    with open(f"/proc/self/fdinfo/{pidfd}") as about:
        return max([0, *(int(line[4:]) for line in about if line.startswith("Pid:"))])
