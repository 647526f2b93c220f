"""`hostcall run` puts this directory first on PYTHONPATH."""
