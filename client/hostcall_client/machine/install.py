"""`hostcall install`: the files of deploy/, made to fit where this package is installed."""

import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

import hostcall
from hostcall.errors import HostcallError
from hostcall.wire.homes import home

_DEPLOY = Path(__file__).parent.with_name("deploy")
_SAMPLE_PREFIX = "/opt/hostcall"
_SAMPLE_HOMES = "%h/.local/state/hostcall"
_UNITS = ("hostcall.service", "hostcall.socket")
_ADDRESS_BYTES = 107

SYSTEM_STEPS = "systemd-sysusers && systemctl daemon-reload && systemctl enable --now hostcall"
USER_STEPS = "systemctl --user daemon-reload && systemctl --user enable --now hostcall"


def write(user: bool, root: Path) -> Iterator[str]:
    """Yields what it has done. Units are replaced, and settings are kept."""
    for path, text in (_user_files() if user else _system_files()).items():
        target = root / path.relative_to("/")
        if target.suffix == ".toml" and target.exists():
            yield f"kept {target}"
            continue
        try:
            missing = [parent for parent in target.parents if not parent.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            if not user:  # whatever the umask, the daemon's user must be able to read them
                for made in (target, *missing):
                    made.chmod(0o755 if made.is_dir() else 0o644)
        except PermissionError:
            raise HostcallError(f"cannot write {target}: run it as root, or add --user") from None
        yield f"wrote {target}"


def _system_files() -> dict[Path, str]:
    # Home directories and /tmp are hidden from the daemon, and it may be installed in one.
    python = Path(sys.executable)
    needed = {Path(sys.prefix), Path(sys.base_prefix), python.resolve().parent}
    needed.add(Path(hostcall.__file__).parent.parent)
    outermost = sorted(path for path in needed if not needed & set(path.parents))
    binds = [_word(path) for path in outermost if not path.is_relative_to("/usr")]
    files = {}
    for name in _UNITS:
        text = _unit(_DEPLOY / name).replace(f"Paths={_SAMPLE_PREFIX}", f"Paths={' '.join(binds)}")
        files[Path("/etc/systemd/system", name)] = text
    files[Path("/etc/sysusers.d/hostcall.conf")] = (_DEPLOY / "sysusers.conf").read_text()
    files[Path("/etc/hostcall/hostcall.toml")] = (_DEPLOY / "hostcall.toml").read_text()
    return files


def _user_files() -> dict[Path, str]:
    homes = home.own_homes()
    if len(bytes(homes / socket.gethostname() / home.CONTROL_SOCKET)) > _ADDRESS_BYTES:
        raise HostcallError(f"{homes} is too long for a socket's path: set XDG_STATE_HOME")
    settings = platformdirs.user_config_path()
    escaped = _escaped(homes)
    files = {}
    for name in _UNITS:
        text = _unit(_DEPLOY / "user" / name)
        text = text.replace(f"--home={_SAMPLE_HOMES}/%H", f'"--home={escaped}/%H"')
        files[settings / "systemd" / "user" / name] = text.replace(_SAMPLE_HOMES, escaped)
    sample = (_DEPLOY / "hostcall.toml").read_text()
    sample = sample.replace(" --system", "").replace("systemctl", "systemctl --user")
    return files | {settings / "hostcall" / "hostcall.toml": sample}


def _unit(sample: Path) -> str:
    return sample.read_text().replace(f"{_SAMPLE_PREFIX}/bin/python", _word(Path(sys.executable)))


def _word(path: Path) -> str:
    return f'"{_escaped(path)}"'


def _escaped(path: Path) -> str:
    if found := re.search(r"""["'\\:$\x00-\x1f\x7f]""", str(path)):
        raise HostcallError(f"a unit cannot name {path}, which has {found[0]!r} in it: move it")
    return str(path).replace("%", "%%")
