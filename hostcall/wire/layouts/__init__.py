"""The shared memory that the interposer writes, and the daemon reads."""
