"""What a Python program uses: `attach`, and the jobs, modules and kernels that it gives."""
