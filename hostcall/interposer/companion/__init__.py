"""The companion: the Python process that holds the jobs of a program with the interposer."""
