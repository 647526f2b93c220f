"""The program has ended on some other failed call of the driver."""

from hostcall.diagnosis import misfits
from hostcall.diagnosis.driver_findings import driver_error, finding_for
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run
from hostcall.facts.stacks import origin

# By the first of these that is part of the error's name.
_ADVICE = {
    "NO_DEVICE": "see that nvidia-smi lists a GPU here, and what CUDA_VISIBLE_DEVICES is",
    "INVALID_DEVICE": "count the GPUs from 0, and only those in CUDA_VISIBLE_DEVICES",
    "DEVICE_UNAVAILABLE": "see in nvidia-smi whether another process has the GPU to itself",
    "DRIVER_MISMATCH": "the driver's library and its kernel module differ: ask for a restart",
    "STUB_LIBRARY": "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
    "OUT_OF_MEMORY": "see in nvidia-smi who holds the GPU's memory",
    "NOT_INITIALIZED": "call cuInit first",
    "CONTEXT": "give the thread a context that still exists, as cudaSetDevice does",
    "CAPTURE": "while a graph is captured, do not wait for the GPU or use the default stream",
    "INVALID_HANDLE": "see that the stream, event or module still exists, and is of this GPU",
    "INVALID_PTX": "see what ptxas says of that PTX, and that it is not for a newer GPU",
    "INVALID_IMAGE": "see that it is a whole cubin, fatbin or PTX, and for this GPU",
    "NOT_FOUND": 'check the name, which C++ mangles unless it is extern "C"',
}


def rule(run: Run) -> Finding | None:
    if not (error := driver_error(run, "driver_error")):
        return None
    fitting = (advice for part, advice in _ADVICE.items() if part in error.error)
    advice = next(fitting, "check the pointers, sizes and flags that this line gives to CUDA")
    what = f"{error.function} failed at {origin(error.stack)}"
    finding = finding_for(run, error, what, "called at", advice)
    if misfit := error.misfit:
        finding.next = misfits.ADVICE[misfit.flaw]
        finding.evidence.insert(0, f"{misfits.asked(misfit)}, and got {error.error}")
        role = "the block was allocated at"
        finding.places += place_in(misfit.allocated_at, role, run.job_of(error))
    return finding
