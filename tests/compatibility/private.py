"""The private names through which surface.py reads what no public one shows, as `module:name`.

When one of them moves or is renamed, change it here. The records do not have these names.
"""

COMMANDS = "hostcall_client.cli:app"

# What goes between processes that may be of different versions, by the record's name for it.
MESSAGES = {
    "attach": [
        "hostcall.wire.attach:Hello",
        "hostcall.wire.attach:Detach",
        "hostcall.wire.attach:LaunchLog",
        "hostcall.wire.attach:Books",
        "hostcall.wire.attach:LastNotes",
        "hostcall.wire.attach:Stop",
        "hostcall.wire.attach:Welcome",
        "hostcall.wire.attach:Goodbye",
        "hostcall.wire.attach:Refusal",
    ],
    "note": ["hostcall.wire.notes:Note"],
    "envelope": ["hostcall.wire.control:Envelope"],
    "request": ["hostcall.wire.control:AnyRequest"],
    "reply": ["hostcall.wire.control:Reply"],
    "rows": ["hostcall.wire.control:Rows"],
    "page": ["hostcall.wire.control:PageHead"],
    "sought": ["hostcall.wire.control:Sought"],
    "file": ["hostcall.wire.control:File"],
    "activity": ["hostcall.wire.reports:Activity"],
    "history": ["hostcall.wire.reports:HeapHistory"],
    "mark": ["hostcall.wire.reports:Moment"],
    "job": ["hostcall_client:JobInfo"],
    "error": ["hostcall_client:ErrorGroup"],
    "allocs": ["hostcall_client:Allocs"],
    "leak": ["hostcall_client:Leak"],
    "block": ["hostcall_client:Block"],
    "launch": ["hostcall_client:Launch"],
    "holding": ["hostcall_client:Holding"],
    "marker": ["hostcall_client:Marker"],
    "status": ["hostcall_client:Status"],
    "run": ["hostcall.wire.runs:Settings"],
    "report": ["hostcall.wire.runs:Event"],
}
