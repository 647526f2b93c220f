"""A job's questions about itself. Each has a connection of its own."""

import contextlib
from typing import Any, TypeVar, cast

from hostcall.facts.run import Fact, Run, joined
from hostcall.wire.homes.home import Home
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection

T = TypeVar("T")

_LEAST_SECONDS = 10.0  # for a reply


def rows(
    home: Home, request: control.Request, kind: type[T], patience: float, seconds: float
) -> list[T]:
    with contextlib.closing(Connection(home, patience, max(patience, seconds))) as connection:
        return connection.rows(request, kind)


def run_of_job(home: Home, job: str, patience: float, of_context: bool = False) -> Run:
    request = control.GetFacts(job=job, of_context=of_context)
    return Run.of(joined(rows(home, request, cast("Any", Fact), patience, _LEAST_SECONDS)))
