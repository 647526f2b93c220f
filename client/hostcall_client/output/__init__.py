"""Reading a job's printed output, and making lines of it."""
