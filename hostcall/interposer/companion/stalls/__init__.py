"""Noticing that the program stands still, and reading where its threads are, from outside it.

watch.py is the thread that does so. Nothing here stops or signals the program, or needs its GIL.
"""
