"""A kernel has done what the GPU does not allow, such as a stray access."""

from hostcall.diagnosis import failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.failures import KernelFailure
from hostcall.facts.run import JobFacts, Run

_WORDS: dict[str | None, str] = {
    "illegal_address": "an illegal address",
    "misaligned_address": "a misaligned address",
    "illegal_instruction": "an illegal instruction",
    "launch_failed": "a trap, or another failure that CUDA does not name,",
    "hardware_stack_error": "an error of the stack",
}


def rule(run: Run) -> Finding | None:
    if not (fault := failures.kernel_failure(run, "fault")):
        return None
    dump = fault.dump
    what = (dump and dump.exception) or _WORDS.get(fault.cause, "a fault")
    finding = failures.of_kernel(run, fault, what, _advice(run.job_of(fault), fault))
    if fault.cause in ("illegal_address", "misaligned_address"):
        finding.cause = fault.cause
    if dump:
        finding.evidence += sorted(dump.parameters, key=lambda each: not each.block.freed)[:4]
        if len(dump.stack) > 1:
            finding.evidence.append(f"on the device: {', from '.join(map(str, dump.stack[:4]))}")
        finding.evidence += filter(None, [dump.trouble])
    return finding


def _advice(job: JobFacts, fault: KernelFailure) -> str:
    dump = fault.dump
    if dump and any(each.block.freed for each in dump.parameters):
        return "the launch was given a block that had been freed: keep that until the launch"
    if fault.line:
        return "check the indices and pointers on that line; compute-sanitizer names the address"
    if dump and dump.stack:
        return "build the kernel with -lineinfo, for its line"
    if dump or job.exact or fault.launch.trouble:
        return "run it under compute-sanitizer, which can name the line"
    launch = "the one launch and " * (fault.launch.number is None)
    return f"run it again with `hostcall run --exact`, for {launch}the kernel's line"
