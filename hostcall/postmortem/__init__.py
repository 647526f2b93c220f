"""After a fault or a stop: reading the driver's core dumps, and running launches again."""
