"""Programs that nvcc builds: the wrapper around it, and what serves them as they run."""
