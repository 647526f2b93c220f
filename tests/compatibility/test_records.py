"""This tree against the records of its releases."""

import json

import pytest

import hostcall
from compatibility import homes
from compatibility.answers import VARIES, ask_again, differences
from compatibility.installs import TODAY
from compatibility.releases import RELEASES
from support import ROOT

# The facts that were given up on purpose, each with what is true now and its upgrade step's words.
BREAKS = {
    "hostcall run -- no-such-program exits 2": (
        "hostcall run -- no-such-program exits 127",
        "127 for a command that is not found",
    ),
}


def test_each_release_has_its_record_and_this_tree_a_version_of_its_own():
    assert {"0.1.0", "0.1.0-dffa202"} <= {*map(str, RELEASES)}
    assert hostcall.__version__ not in {release.version for release in RELEASES}


@pytest.mark.parametrize("release", RELEASES, ids=str)
@pytest.mark.parametrize("queries", ["client", "commands"])
def test_a_released_home_gives_the_same_answers(release, queries, home):
    homes.unpack(release.record / "home.tar.xz", home)
    with TODAY.serving(home):
        changed = ask_again(TODAY, release.record / f"{queries}.jsonl")
    assert not changed, "\n".join(changed)
    assert not list((home / "spool").iterdir())


def test_the_released_surface_is_still_there():
    today, gone = TODAY.exchange("surface"), []
    for release in RELEASES:
        for section, facts in json.loads((release.record / "surface.json").read_text()).items():
            kept = {BREAKS[fact][0] if fact in BREAKS else fact for fact in facts}
            lost = sorted(kept - set(today[section]))
            gone += [f"{release}, {section}: no longer true: {fact}" for fact in lost]
    failed = [f"{name}: {fact}" for name in today for fact in today[name] if "FAILED" in fact]
    assert not gone, "\n".join(failed + gone)


def test_each_break_has_its_upgrade_step():
    steps = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    assert [words for _, words in BREAKS.values() if words not in steps] == []


@pytest.mark.parametrize(
    ("found", "count"),
    [
        ([{"a": 1, "b": [2], "c": 3.5}], 0),
        ([{"a": 1, "b": [2], "c": 9.5, "new": 0}], 0),
        ([{"a": 1, "b": [2]}], 1),
        ([{"a": True, "b": [2], "c": 0}], 1),
        ([{"a": 2, "b": [2, 3], "c": 0}], 2),
        ([], 1),
    ],
)
def test_an_answer_may_only_gain_keys(found, count):
    assert len(list(differences([{"a": 1, "b": [2], "c": VARIES}], found))) == count
