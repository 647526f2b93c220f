"""What runs kernels: a GPU, or the CPU backend. selection.py chooses one."""
