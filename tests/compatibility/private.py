"""The private names through which surface.py reads what no public one shows, as `module:name`.

When one of them moves or is renamed, change it here. The records do not have these names.
"""

COMMANDS = "hostcall_client.cli:app"

# What goes between processes that may be of different versions, by the record's name for it.
MESSAGES = {
    "attach": [
        "hostcall.wire.jobs.attach:Hello",
        "hostcall.wire.jobs.attach:Detach",
        "hostcall.wire.jobs.attach:LaunchLog",
        "hostcall.wire.jobs.attach:AllocationTable",
        "hostcall.wire.jobs.attach:LastNotes",
        "hostcall.wire.jobs.attach:Stop",
        "hostcall.wire.jobs.attach:Welcome",
        "hostcall.wire.jobs.attach:Goodbye",
        "hostcall.wire.jobs.attach:Refusal",
    ],
    "note": ["hostcall.wire.jobs.notes:Note"],
    "envelope": ["hostcall.wire.queries.control:Envelope"],
    "request": ["hostcall.wire.queries.control:AnyRequest"],
    "reply": ["hostcall.wire.queries.control:Reply"],
    "rows": ["hostcall.wire.queries.control:Rows"],
    "page": ["hostcall.wire.queries.control:PageHead"],
    "sought": ["hostcall.wire.queries.control:Sought"],
    "file": ["hostcall.wire.queries.control:File"],
    "activity": ["hostcall.facts.reports:Activity"],
    "history": ["hostcall.facts.reports:HeapHistory"],
    "mark": ["hostcall.facts.reports:Moment"],
    "job": ["hostcall_client:JobInfo"],
    "error": ["hostcall_client:ErrorGroup"],
    "allocs": ["hostcall_client:Allocs"],
    "leak": ["hostcall_client:Leak"],
    "block": ["hostcall_client:Block"],
    "launch": ["hostcall_client:Launch"],
    "holding": ["hostcall_client:Holding"],
    "marker": ["hostcall_client:Marker"],
    "status": ["hostcall_client:Status"],
    "run": ["hostcall.wire.jobs.runs:Settings"],
    "report": ["hostcall.wire.jobs.runs:Event"],
}
