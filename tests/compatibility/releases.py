"""The releases that have a record."""

from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RECORDS = Path(__file__).resolve().parent / "records"


@dataclass(frozen=True)
class Release:
    """A release, whose record is a folder of its name. That is its version, with a dash and its
    commit if an earlier release has the same version."""

    name: str

    def __str__(self):
        return self.name

    @property
    def version(self):
        return self.name.partition("-")[0]

    @property
    def record(self):
        return RECORDS / self.name


RELEASES = [Release(path.name) for path in sorted(RECORDS.iterdir())]
