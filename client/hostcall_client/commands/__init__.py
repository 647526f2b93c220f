"""The commands, which are thin. cli.py puts them together."""
