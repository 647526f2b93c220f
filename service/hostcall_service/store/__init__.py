"""The jobs on disk, and what is rebuilt from their logs."""
