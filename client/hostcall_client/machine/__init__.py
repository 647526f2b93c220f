"""Setting this machine up and trying it: `install`, `doctor` and `demo`."""
