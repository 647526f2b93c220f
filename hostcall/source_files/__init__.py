"""The user's source files: which version ran, and quoting from it."""
