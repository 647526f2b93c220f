"""printf, from the kernel to `hostcall tail`."""
