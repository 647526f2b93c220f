"""Saying what it has shown to run a fault's candidates again."""

from collections.abc import Sequence

from hostcall.facts.failures import LaunchMatch
from hostcall.facts.reruns import Outcome, Trial
from hostcall.wording.text import listed

_MOST_REASONS = 3
_WORDS: dict[Outcome, str] = {
    "same_fault": "gave the same fault",
    "other_fault": "gave a different fault",
    "clean": "gave no fault",
}
_RETRIED: dict[Outcome, str] = {
    "same_fault": "it gave the same fault",
    "other_fault": "it gave a different fault, or the same at another address",
    "clean": "it gave no fault, so it may be a race, memory that was reused or that the kernel had "
    "overwritten, or the hardware",
}


def evidence(launch: LaunchMatch) -> list[str]:
    lines = _of_candidates(launch)
    if retrial := launch.retrial:
        if retrial.outcome == "not_run":
            lines.append(f"it could not be run again for its line: {retrial.reason}")
        elif retrial.outcome != "same_fault" or not lines:
            lines.append(f"run again on copies of its memory, {_RETRIED[retrial.outcome]}")
    return lines


def _of_candidates(launch: LaunchMatch) -> list[str]:
    trials = launch.trials
    if trials and not launch.is_among_candidates:
        if len(trials) == 1 and launch.number is None:
            return ["run again on copies of its memory, the graph gave the same fault"]
        rivals = f"{len(trials):,} launches" if len(trials) > 1 else "any kernel of the graph"
        return [
            f"{rivals} could have been the one: run again on copies of their memory, only this one "
            "gave the same fault"
        ]
    results = [
        f"{_launches(alike)} {words}"
        for outcome, words in _WORDS.items()
        if (alike := [each for each in trials if each.outcome == outcome])
    ]
    lines = [f"run again on copies of their memory, {', and '.join(results)}"] * bool(results)
    not_run = [each for each in trials if each.outcome == "not_run"]
    for reason in [*dict.fromkeys(each.reason for each in not_run)][:_MOST_REASONS]:
        alike = [each for each in not_run if each.reason == reason]
        lines.append(f"{_launches(alike)} could not be run again: {reason}")
    return lines


def _launches(trials: Sequence[Trial]) -> str:
    noun = "launches" if len(trials) > 1 else "launch"
    return f"{noun} {listed([f'{each.number:,}' for each in trials])}"
