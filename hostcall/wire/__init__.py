"""What jobs, the daemon and clients agree on. Private to the three packages."""
