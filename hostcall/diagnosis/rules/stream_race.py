"""A block was freed and used again on another stream while the failed launch still needed it."""

from hostcall.diagnosis import accesses, failures
from hostcall.diagnosis.finding import Finding, place_in
from hostcall.facts.run import Run

_ADVICE = (
    "call `tensor.record_stream(stream)` with the stream that reads it, or keep it until its own "
    "stream has waited for that one"
)


def rule(run: Run) -> Finding | None:
    failure = failures.kernel_failure(run, "fault", "assert")
    if not (failure and (race := failure.race)):
        return None
    argument = next((each for each in failure.arguments if each.position == race.position), None)
    if failure.kind == "assert":
        finding = failures.of_assert(run, failure, _ADVICE)
    else:
        finding = failures.of_fault(run, failure, failures.kind_of(failure), _ADVICE)
        finding.cause = "illegal_address" if failure.cause == "illegal_address" else None
    subject = accesses.named(argument) if argument else "an argument"
    finding.private.verdict = (
        f"{subject} was freed and reused on another stream while the launch still needed it"
    )
    finding.private.evidence.insert(
        0,
        f"a later launch on stream {race.stream:#x} was given that memory, and finished first: "
        f"{race.launch}",
    )
    job = run.job_of(failure)
    accesses.add_lines_of(finding, job, race.block)
    finding.places += place_in(race.successor.stack, "its memory then went to a block from", job)[
        :1
    ]
    return finding
