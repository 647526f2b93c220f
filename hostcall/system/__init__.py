"""What Linux tells of processes, and what hostcall's own inherit."""
