"""An assert of torch's has failed on an index, a label or a probability that hostcall has read."""

from hostcall.diagnosis import contents, failures
from hostcall.diagnosis.finding import Finding
from hostcall.facts.contents import Contents, Outliers
from hostcall.facts.failures import KernelFailure
from hostcall.facts.run import Run
from hostcall.wording.text import counted

# For each use: what the elements are called, the verdict, and the advice.
_WORDS = {
    "embedding": (
        "indices",
        "index {value} is out of range for an embedding table of {rows}",
        "compare the table's size with the tokenizer's, or for positions with the longest sequence",
    ),
    "index": (
        "indices",
        "index {value} is out of range for a dimension of size {size:,}",
        "check where that index comes from, and which dimension it is meant for",
    ),
    "label": (
        "labels",
        "label {value} is out of range for {classes}",
        "labels count from 0, and only {ignored} is ignored: compare them with the model's outputs",
    ),
    "probability": (
        "inputs",
        "binary cross entropy was given {value} as a probability, which must be from 0 to 1",
        "pass it through a sigmoid, or use binary_cross_entropy_with_logits",
    ),
    "target": (
        "targets",
        "binary cross entropy was given {value} as a target, which must be from 0 to 1",
        "scale the targets to that range, and leave out any that stand for a missing one",
    ),
}


def rule(run: Run) -> Finding | None:
    if not (failure := failures.kernel_failure(run, "assert")):
        return None
    held = (each.contents for each in failure.arguments if each.contents)
    if not (checked := next((each for each in held if each.outliers), None)):
        return None
    assert checked.outliers
    bounds, value = checked.outliers.bounds, checked.outliers.value
    is_embedding = bounds.role == "index" and _is_embedding(failure)
    noun, verdict, advice = _WORDS["embedding" if is_embedding else bounds.role]
    if isinstance(value, str):
        advice = "find the operation that first makes a NaN or an Inf, before this line"
    size = bounds.greatest + 1
    finding = failures.of_assert(run, failure, advice.format(ignored=bounds.ignored))
    finding.private.verdict = verdict.format(
        value=contents.number(value),
        size=size,
        rows=counted(size, "row"),
        classes=counted(size, "class"),
    )
    finding.private.evidence = [f"the {noun} are {_described(checked, checked.outliers)}"]
    return finding


def _is_embedding(failure: KernelFailure) -> bool:
    called = failure.launch.stack[:1]
    return any(each.function == "embedding" and "/torch/" in each.file for each in called)


def _described(checked: Contents, outliers: Outliers) -> str:
    text = f"{contents.typed(checked)}: {contents.number(outliers.value)} at {outliers.at}"
    if outliers.count > 1:
        text += f" is the first of {outliers.count:,} such"
    if outliers.others:
        text += f", and the others are from {outliers.others[0]} to {outliers.others[1]}"
    return text
