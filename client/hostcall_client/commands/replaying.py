"""The command that runs a saved launch."""

import os
import subprocess
import sys

import click

_ATTEMPTS = 3


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
@click.argument("tool", nargs=-1, metavar="[-- TOOL...]")
def replay(file: str, tool: tuple[str, ...]) -> None:
    """Run a failed launch again, from a file of `hostcall run --save-launch`.

    It runs the GPU code that is in FILE, so use only a file that you trust. It needs the same kind
    of GPU, and neither the program nor its data. After `--`, a tool and its options run the launch
    under that tool. Otherwise the status is 1 if the launch fails, and 0 if it runs to its end.

    \b
    Examples:
      hostcall replay crash.launch
      hostcall replay crash.launch -- compute-sanitizer
      hostcall replay crash.launch -- cuda-gdb --args
    """
    from hostcall.postmortem.rerun import replaying
    from hostcall.postmortem.rerun.launch_file import LaunchFile

    with open(file, "rb") as opened:
        LaunchFile(opened, file)  # a tool would bury the message
    command = [*tool, sys.executable, "-P", "-m", replaying.__name__, file]
    if tool:
        try:
            os.execvp(tool[0], command)
        except OSError as error:
            raise ValueError(f"cannot run {tool[0]}: {error.strerror}") from None
    for _ in range(_ATTEMPTS):
        if (status := subprocess.call(command)) != replaying.ADDRESSES_IN_USE:
            break
    sys.exit(status if status in (0, 1) else 2)
