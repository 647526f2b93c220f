"""The way out: clients' requests, and their answers.

A request comes in through zmtp.py or tcp.py. control_server.py decodes it, and handlers.py calls
the function that answers it.

To add a query, follow `GetLeaks` through these files:

1. hostcall/wire/control.py: a struct for the request, which also goes in `AnyRequest`.
2. hostcall/wire/reports.py: a struct for the rows of its answer.
3. job_reports.py or heap_reports.py, here: a function from a `StoredJob` to a list of rows.
4. handlers.py, here: a `case` that runs it. Permissions, threads and paging come with that.
5. client/hostcall_client/client.py: a method of `Client`, and for a command, commands/ beside it.
"""
