"""The way out: clients' requests, and their answers.

A request comes in through zmtp.py or tcp.py. control_server.py decodes it, and handlers.py calls
the function that answers it.

To add a query, follow `GetLaunches` through these files:

1. hostcall/wire/queries/control.py: a struct for the request, which also goes in `AnyRequest`.
   Raise PROTOCOL in hostcall/wire/__init__.py, unless that has been done since the last release.
2. hostcall/facts/: a subclass of `Row` for its answer.
3. One of the *_reports.py here: a function from a `StoredJob` to a list of rows.
4. handlers.py, here: a `case` that runs it. Permissions, threads and paging come with that.
5. client/hostcall_client/: a method in client.py, and the row's name in __init__.py. A command goes
   in commands/queries.py, its table in render/show.py, and its name in cli.py.
6. commands.md, json.md and python.md in docs/reference; tests in tests/service/query and
   tests/client/commands.
"""
