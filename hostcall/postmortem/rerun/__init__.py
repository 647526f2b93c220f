"""Running launches again after a fault, in a second process, on copies of the failed one's memory.

plan.py has what the two processes tell each other, and second_process.py starts and ends one.
running.py is the work of that process, and copies.py its memory.
"""
