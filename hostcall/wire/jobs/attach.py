"""The messages of the attach socket, which carries descriptors as ZeroMQ cannot.

Opening and Refusal are the same in every protocol, so that any two sides can tell that they differ.
"""

from typing import Annotated, Literal

import msgspec

MAX_MESSAGE_BYTES = 64 << 10

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Labels = Annotated[
    dict[Name, Annotated[str, msgspec.Meta(max_length=256)]], msgspec.Meta(max_length=24)
]
SharedKind = Literal["launches", "allocations", "stalls"]


class Identity(msgspec.Struct):
    """What a job says of itself."""

    name: Name
    run: Name  # the same for all the jobs of one run
    process: Name  # and of one process
    labels: Labels
    backend: Name
    device: Annotated[int, msgspec.Meta(ge=0)]
    shift: int  # the size of the print and heap rings, as in layout.h
    # Nanoseconds from the device's clock to Unix time.
    clock_offset: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    under: Annotated[list[Name], msgspec.Meta(max_length=8)] = []  # the tokens of `hostcall run`
    checks: Annotated[list[Name], msgspec.Meta(max_length=8)] = []  # its flags, such as "--guard"


class Opening(msgspec.Struct, kw_only=True):
    """What the daemon reads of a message first. A job that has a `uuid` is running already, and may
    finish with an upgraded daemon whatever its protocol."""

    protocol: int | None = msgspec.field(default=None, name="layout")
    uuid: str | None = None


class Hello(Opening, tag=True):
    """A job's first message, sent with a pidfd. To resume after the daemon's restart, it also
    sends the segment and its UUID. A new job may offer blank memory for its segment."""

    identity: Identity
    token: Name  # the same in every hello of one job


class Probe(Opening, tag=True):
    """Asks whether the daemon speaks this protocol. One that does says Goodbye."""


class Welcome(msgspec.Struct, tag=True):
    """The daemon takes the job. It is sent with the segment's descriptor."""

    id: str
    uuid: str


class Share(msgspec.Struct, tag=True, frozen=True):
    """Sent with the descriptor of the job's launch log, allocation table or stall file. It has no
    answer. If the job's process dies, the daemon then waits a moment for LastNotes."""

    kind: SharedKind
    stoppable: bool = False  # whether the job obeys Stop


class LastNotes(msgspec.Struct, tag=True):
    """The companion has written the lines of all stacks, and leaves. It has no answer."""


class Stop(msgspec.Struct, tag=True):
    """The daemon asks a stoppable job to note where its warps stand. With `end`, it asks for the
    end of the process, which comes only then so that no rank ends another before its note."""

    end: bool


class Detach(msgspec.Struct, tag=True):
    """The job has ended. The daemon stores the rest, and says Goodbye."""


class Goodbye(msgspec.Struct, tag=True):
    """The daemon's last message. A connection that ends without it was to a daemon that died."""


class Refusal(msgspec.Struct, tag=True):
    """The daemon does not take the job, and says why."""

    reason: str
    protocol: int = 1  # the daemon's, which the first protocol leaves out


def protocols_differ(job: int, daemon: int) -> str:
    older, newer = ("job", "daemon") if job < daemon else ("daemon", "job")
    return (
        f"the {older}'s hostcall is older than the {newer}'s (protocol {min(job, daemon)}, not "
        f"{max(job, daemon)}): upgrade it, or give the job a HOSTCALL_HOME of its own"
    )


def check_name(what: str, name: str) -> None:
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise ValueError(f"{what} must be a string of 1 to 256 characters") from None


encode = msgspec.msgpack.encode
decode_opening = msgspec.msgpack.Decoder(Opening).decode
decode_request = msgspec.msgpack.Decoder(Hello | Probe | Share | LastNotes | Detach).decode
decode_answer = msgspec.msgpack.Decoder(Welcome | Stop | Goodbye | Refusal).decode
