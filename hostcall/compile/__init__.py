"""Compilers, and the cache of what they make. Nothing here runs a kernel."""
