"""Running a saved launch: `python -m hostcall.postmortem.rerun.replaying FILE`. This is the process
that `hostcall replay` starts, by itself or under a tool."""

import sys

from hostcall import _native
from hostcall.driver import LOCAL
from hostcall.driver.faults import DeviceFault
from hostcall.errors import HostcallError
from hostcall.postmortem.rerun import launching
from hostcall.postmortem.rerun.copies import AddressesInUse, Copies
from hostcall.postmortem.rerun.launch_file import LaunchFile
from hostcall.wording.kernel_names import short_name, without_parameters
from hostcall.wording.text import decode, remark

ADDRESSES_IN_USE = 3  # an exit status. Another process has its own memory elsewhere.


def replay(saved: LaunchFile) -> int:
    """Returns 1 if the launch has failed, and else 0. Raises HostcallError."""
    launch, kernel = saved.launch, saved.launch.kernel
    try:
        LOCAL.call("cuInit", 0)
    except OSError:
        raise HostcallError("this machine has no NVIDIA driver") from None
    copies = Copies(0, launch.mapped)
    copies.open_context(launch.stack_limit)
    try:
        module = LOCAL.get("cuModuleLoadData", saved.code)
    except HostcallError as error:
        own = LOCAL.architecture(0)
        raise HostcallError(
            f"{error}: it ran on sm_{launch.architecture}, and this is sm_{own}"
        ) from None
    function = LOCAL.get("cuModuleGetFunction", module, kernel.symbol)
    name = short_name(without_parameters(_native.demangle(decode(kernel.symbol))))
    try:
        with copies.room_for(launch.mapped):
            for address, piece in saved.memory():
                if not any(each.holds(address) for each in launch.mapped):
                    raise HostcallError("the file has memory outside its own allocations")
                LOCAL.call("cuMemcpyHtoD_v2", address, piece, len(piece))
            launching.launch(kernel, function)
            LOCAL.call("cuCtxSynchronize")
    except DeviceFault as error:
        how = "as it had" if error.fault.cause == launch.cause else f"and not with {launch.cause}"
        remark(f"{name} has failed with {error.fault.description}, {how} in the program")
        return 1
    remark(f"{name} has run to its end, though it had failed with {launch.cause} in the program")
    return 0


def main(path: str) -> int:
    try:
        with open(path, "rb") as file:
            return replay(LaunchFile(file, path))
    except AddressesInUse:
        remark("this process has the launch's addresses in use, and another may not")
        return ADDRESSES_IN_USE
    except (HostcallError, OSError) as error:
        remark(str(error))
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
