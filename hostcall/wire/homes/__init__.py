"""Finding a daemon, and starting one."""
