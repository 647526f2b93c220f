"""Measuring how the card was filled at a failed allocation. hostcall/diagnosis decides the cause.

moment.py has the blocks as they were then, growth.py and steps.py what has changed from step to
step, and segments.py how they lay in their pools. measures.py puts that together.
"""
