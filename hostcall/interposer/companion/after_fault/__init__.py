"""From the interposer's report of a fault to notes of its address and its launch's arguments.

inquiry.py has the steps, and rerunning.py runs the candidates again if several are left. The
program waits meanwhile, and none of this is imported before then.
"""
