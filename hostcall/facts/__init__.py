"""What was seen of a job, as small typed records. The daemon makes them, and clients read them."""
