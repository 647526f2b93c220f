"""The echo of a companion's job, which runs in the program: see native/companion/output.h."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from hostcall.errors import HostcallError
from hostcall.interposer.companion.remote_device import RemoteDevice
from hostcall.wire.jobs.options import Options

_PROBLEM = struct.Struct("<2I")
_MOST_PROBLEMS = 256


class RemoteEcho:
    """As Echo in core/echo.py."""

    def __init__(self, device: RemoteDevice, options: Options) -> None:
        self._invoke = device.remote.within(0).invoke
        self._job = device.header
        settings = (options.shift, int(options.patience * 1e9), options.echo_to == "stderr")
        if not self._invoke("start_echo", self._job, *settings):
            raise HostcallError("the program is at its limit of threads")

    def set_format(self, site: int, format: bytes) -> None:
        self._invoke("set_echo_format", self._job, site, format, len(format))

    def catch_up(self, deadline: float) -> None:
        self._invoke("show_echo", self._job)

    def problems(self) -> Mapping[int, int]:
        pairs = bytearray(_MOST_PROBLEMS * _PROBLEM.size)
        count = self._invoke("read_echo_problems", self._job, pairs, _MOST_PROBLEMS)
        return dict(_PROBLEM.iter_unpack(pairs[: count * _PROBLEM.size]))

    def left_out(self) -> int:
        return self._invoke("count_unechoed", self._job)

    def stop(self, timeout: float) -> None:
        self._invoke("show_echo", self._job)
        self._invoke("stop_echo", self._job)
