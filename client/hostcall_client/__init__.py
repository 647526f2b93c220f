"""Asking the hostcall daemon about jobs, from Python or with the `hostcall` command."""

from hostcall.stacks import Frame
from hostcall.wire.reports import (
    Allocs,
    Block,
    Candidate,
    ErrorGroup,
    JobInfo,
    Launch,
    Leak,
    Marker,
    Status,
)
from hostcall_client.client import Client
from hostcall_client.diagnosis.answer import Diagnosis
from hostcall_client.output.lines import Gap, Line

__all__ = [
    "Allocs",
    "Block",
    "Candidate",
    "Client",
    "Diagnosis",
    "ErrorGroup",
    "Frame",
    "Gap",
    "JobInfo",
    "Launch",
    "Leak",
    "Line",
    "Marker",
    "Status",
]
