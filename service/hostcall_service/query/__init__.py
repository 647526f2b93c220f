"""The way out: clients' requests, and their answers."""
