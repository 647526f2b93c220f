"""What a job is told by `hostcall run`, and what it tells the daemon."""
