"""Second processes, which read a failed process's memory, and run its launches again on copies.

plan.py has what such a process is told, and second_process.py starts and ends one. serving.py is
its work, with originals.py for the failed process's memory and copies.py for its own.
"""
