"""Programs that nvcc builds: the wrapper around it, and their jobs as they run."""
