"""The daemon and its store."""
