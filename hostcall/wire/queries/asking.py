"""A job's question about its own facts."""

from typing import Any, cast

from hostcall.facts.run import Fact, Run, joined
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection


def run_of_job(connection: Connection, job: str, of_context: bool = False) -> Run:
    request = control.GetFacts(job=job, of_context=of_context)
    return Run.of(joined(connection.rows(request, cast("Any", Fact))))
