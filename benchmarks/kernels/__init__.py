"""The other services of a kernel, and what they wait for."""
