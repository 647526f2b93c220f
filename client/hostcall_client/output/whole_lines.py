"""The lines of a page that needs no joining, which can be shown without an object for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hostcall.facts.jobs import JobInfo
from hostcall.wire.layouts.launch_numbers import LaunchNumbers
from hostcall.wire.queries.pages import Page
from hostcall_client.output.lines import Item


@dataclass
class WholeLines:
    """A page in which each call's lines are whole. Use the page, or else iterate for its lines."""

    job: JobInfo
    page: Page
    numbers: LaunchNumbers | None
    lines: Iterator[Item]  # made only as they are asked for

    def __iter__(self) -> Iterator[Item]:
        return self.lines
