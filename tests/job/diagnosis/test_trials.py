"""Choosing among a fault's candidates by how they ended when run again, and saying so."""

import pytest
from invented import failure, finding_of, job, line

from hostcall.facts import reruns
from hostcall.facts.failures import LaunchMatch
from hostcall.facts.launches import Candidate
from hostcall.facts.reruns import Trial


def trials(outcomes):
    return [
        Trial(n, each, "why" * (each == "not_run")) for n, each in enumerate(outcomes.split(), 1)
    ]


@pytest.mark.parametrize(
    ("outcomes", "chosen"),
    [
        ("clean same_fault clean", 2),
        ("same_fault clean clean", 1),
        ("same_fault same_fault clean", None),
        ("same_fault other_fault clean", None),
        ("same_fault not_run clean", None),
        ("clean other_fault clean", None),
        ("clean not_run clean", None),
        ("clean clean clean", None),
        ("clean same_fault", None),  # of other candidates than these
        ("clean same_fault clean clean", None),
    ],
)
def test_one_is_chosen_only_if_all_the_others_ran_to_their_end(outcomes, chosen):
    found = reruns.chosen(trials(outcomes), [1, 2, 3])
    assert (found and found.number) == chosen


@pytest.mark.parametrize(
    ("outcomes", "said"),
    [
        ("clean clean", ["launches 1 and 2 gave no fault"]),
        ("clean same_fault other_fault", ["launch 2 gave the same fault, and launch 3 gave a different fault"]),
        ("same_fault not_run", ["launch 1 gave the same fault", "launch 2 could not be run again: why"]),
        ("not_run " * 20, ["launches 1, 2, 3 and 17 more could not be run again: why"]),
    ],
)  # fmt: skip
def test_why_there_was_no_choice(outcomes, said):
    candidates = [Candidate(each.number, "k", line(3)) for each in trials(outcomes)]
    launch = LaunchMatch(candidates=candidates, is_among_candidates=True, trials=trials(outcomes))
    evidence = finding_of(job(failures=[failure("fault", launch=launch)])).evidence
    lines = [each for each in map(str, evidence) if "run again" in each]
    assert all(part in each for part, each in zip(said, lines, strict=True))
