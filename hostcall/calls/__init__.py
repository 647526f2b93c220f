"""Host functions: the Python and C that kernels call."""
