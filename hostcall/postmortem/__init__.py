"""Reading the driver's core dumps: which warps failed or stand where, and at which source lines."""
