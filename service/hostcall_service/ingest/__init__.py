"""The way in: jobs attach, and their rings are drained into the store."""
