"""torch.multinomial has failed on a flag, and the tensor that it has come from explains that."""

from hostcall.diagnosis import accesses, contents, failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.contents import ITEM_BYTES, Contents
from hostcall.facts.run import Run

_MIB = 1 << 20


def rule(run: Run) -> Finding | None:
    failure = failures.kernel_failure(run, "assert")
    if not failure or not failure.message.startswith("probability tensor contains"):
        return None
    read = next((each for each in failure.inputs if each.is_reduced), None)
    if not (read and (flaw := _flaw(read.contents))):
        return None
    advice = (
        "check the logits there: dividing by a tiny temperature can overflow, above all in "
        "float16, and a row that is all masked gives NaN too"
        if read.contents.nan or read.contents.inf
        else "pass probabilities or weights, and not logits"
    )
    finding = failures.of_assert(run, failure, advice)
    finding.private.verdict = f"the probabilities to sample from have {flaw}"
    finding.private.evidence = [f"they are {contents.described(read.contents)}"]
    accesses.add_lines_of(finding, run.job_of(failure), read.block)
    return finding


def _flaw(held: Contents) -> str | None:
    if held.nan or held.inf:
        what, at = ("NaN", held.nan_at) if held.nan else ("Inf", held.inf_at)
    elif isinstance(held.min, float) and held.min < 0:
        what, at = f"a negative value, {held.min},", held.min_at
    else:
        return None
    if held.extent == "block" and at and _may_be_padding(held, at[0]):
        return None
    return f"{what} in row {at[0]:,}, at {at}" if at and len(at) == 2 else f"{what} at {at}"


def _may_be_padding(held: Contents, index: int) -> bool:
    """torch rounds a small block up to 512 bytes, and may give a large one 1 MiB more."""
    size = ITEM_BYTES.get(held.dtype, 1)
    return (held.count - index) * size < (512 if held.count * size <= _MIB else _MIB + 512)
