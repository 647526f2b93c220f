"""Asking the hostcall daemon about jobs, from Python or with the `hostcall` command."""

from hostcall.wire.reports import Allocs, Block, ErrorGroup, JobInfo, Leak, Marker, Status
from hostcall_client.client import Client
from hostcall_client.output.lines import Gap, Line

__all__ = [
    "Allocs",
    "Block",
    "Client",
    "ErrorGroup",
    "Gap",
    "JobInfo",
    "Leak",
    "Line",
    "Marker",
    "Status",
]
