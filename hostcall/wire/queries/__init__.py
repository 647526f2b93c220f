"""How a client asks the daemon."""
