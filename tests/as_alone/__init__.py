"""The programs of client/run/test_as_alone.py."""
