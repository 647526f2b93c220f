"""What the daemon tells its operator about jobs: metrics, and their errors in its log."""
