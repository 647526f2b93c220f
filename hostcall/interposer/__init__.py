"""The interposer, which `hostcall run` preloads into a program, and its companion process.

native/ is the interposer. It hooks the driver's calls, writes the launch log, and tells the
companion, which is the rest of this package, of images, contexts, kernels and waits.
"""
