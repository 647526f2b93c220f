"""Keeping the store within its limits, and getting it to the disk. quotas.py runs rounds, in which
eviction.py chooses what goes and chunks.py deletes it."""
