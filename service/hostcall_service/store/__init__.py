"""The jobs on disk, and what is rebuilt from their logs. catalog.py finds a job, stored_job.py is
one, and contents.py reads its notes and holds its output, failures and ledger."""
