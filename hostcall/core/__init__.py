"""The job that every front end builds on: one device's hold on the daemon."""
