"""The private names through which surface.py reads what no public one shows, as `module:name`.

When one of them moves or is renamed, change it here. The records do not have these names.
"""

COMMANDS = "hostcall_client.cli:app"

# What is stored, and what --json prints, by the record's name for it.
MESSAGES = {
    "note": ["hostcall.wire.jobs.notes:Note"],
    "job": ["hostcall_client:JobInfo"],
    "error": ["hostcall_client:ErrorGroup"],
    "allocs": ["hostcall_client:Allocs"],
    "leak": ["hostcall_client:Leak"],
    "block": ["hostcall_client:Block"],
    "launch": ["hostcall_client:Launch"],
    "holding": ["hostcall_client:Holding"],
    "marker": ["hostcall_client:Marker"],
    "status": ["hostcall_client:Status"],
}
