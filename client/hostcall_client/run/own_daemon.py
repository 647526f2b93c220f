"""A daemon of the run's own, where the usual one speaks another protocol."""

import contextlib
import os
import shlex
import socket

from hostcall.wire import PROTOCOL
from hostcall.wire.homes import home
from hostcall.wire.jobs import attach
from hostcall.wording.text import remark

_ANSWER_SECONDS = 1.0  # after which the program starts, and its jobs find out for themselves


def choose_if_needed(name: str) -> None:
    """Sets HOSTCALL_HOME, for the program and for `run` itself. `name` is the run's."""
    with contextlib.suppress(Exception):  # whoever needs the daemon reports a failure
        usual = home.find()
        if (theirs := _protocol_at(usual)) != PROTOCOL:
            own = str(home.own_homes() / f"{socket.gethostname()}-protocol-{PROTOCOL}")
            os.environ["HOSTCALL_HOME"] = own
            remark(
                f"the daemon at {usual} is {'older' if theirs < PROTOCOL else 'newer'} than this "
                f"hostcall (protocol {theirs}, not {PROTOCOL}), so until the older one is upgraded "
                "`run` uses a daemon of its own: ask about this run with "
                f"`HOSTCALL_HOME={shlex.quote(own)} hostcall why {shlex.quote(name)}`"
            )


def _protocol_at(place: home.Home) -> int:
    """Ours if no daemon runs there, since one of ours will be started."""
    if not (connection := home.connect(place, _ANSWER_SECONDS)):
        return PROTOCOL
    with connection:
        connection.send(attach.encode(attach.Probe(protocol=PROTOCOL)))
        answer = attach.decode_answer(connection.recv(attach.MAX_MESSAGE_BYTES))
    return answer.protocol if isinstance(answer, attach.Refusal) else PROTOCOL
