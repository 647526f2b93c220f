"""What the daemon tells its operator: its log, the journal and metrics."""
