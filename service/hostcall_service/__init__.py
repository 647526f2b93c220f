"""The daemon. It is run as a process, by `hostcall serve` or on demand, and has no Python API."""
