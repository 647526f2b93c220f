"""Redirects the printf, assert, malloc and free calls of compiled code to the runtime."""
