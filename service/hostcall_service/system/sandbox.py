"""The settings that deploy/hostcall.service keeps the system's daemon from using."""

import sys
from collections.abc import Iterator
from pathlib import Path

from hostcall_service.system.config import Config

_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # by ProtectHome= and PrivateTmp=
_FIRST_FREE_PORT = 1024  # a lower one takes a capability, and the unit leaves none


def warnings(config: Config) -> Iterator[str]:
    """Names the settings that the unit would block. They are no errors, since the daemon may run
    under another unit, or none."""
    for name, path in (
        ("tcp_key_file", config.tcp_key_file),
        ("journal_socket", config.journal_socket),
    ):
        if path and (hidden := _hidden_directory(path)):
            yield (
                f"{name} = {path}: the systemd unit hides {hidden} from the daemon: "
                "move it, or add BindReadOnlyPaths= for it to the unit"
            )
    for name, address in (
        ("tcp_address", config.tcp_address),
        ("metrics_address", config.metrics_address),
    ):
        if address and address.port < _FIRST_FREE_PORT:
            yield (
                f"{name} = {address}: the systemd unit allows no port below {_FIRST_FREE_PORT}: "
                "choose a higher one"
            )


def _hidden_directory(path: Path) -> str | None:
    if path.is_relative_to(sys.prefix):  # which the unit shows, wherever it is
        return None
    return next((directory for directory in _HIDDEN if path.is_relative_to(directory)), None)
