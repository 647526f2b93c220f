"""What the daemon needs of its machine: settings, sockets, users, threads, its log and systemd."""
