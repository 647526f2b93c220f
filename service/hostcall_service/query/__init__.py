"""The way out: clients' requests, and their answers.

A request comes in through zmtp.py or tcp.py. control_server.py decodes it, and handlers.py calls
the function that answers it.

To add a query, follow `GetLeaks` through these files:

1. hostcall/wire/queries/control.py: a struct for the request, which also goes in `AnyRequest`.
2. hostcall/facts/reports.py: a subclass of `Row` for its answer.
3. job_reports.py or heap_reports.py, here: a function from a `StoredJob` to a list of rows. Sites
   come from `job.contents_with_notes()`.
4. handlers.py, here: a `case` that runs it. Permissions, threads and paging come with that.
5. client/hostcall_client/: a method in client.py, and the row's name in __init__.py. A command goes
   in commands/queries.py, its table in render/show.py, and its name in cli.py.
6. docs/commands.md and docs/python.md; tests in tests/service/query and tests/client/commands.

A new query changes neither `control.VERSION` nor the records in tests/compatibility.
"""
