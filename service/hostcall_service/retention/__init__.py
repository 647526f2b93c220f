"""Keeping the store within its limits, and getting it to the disk."""
