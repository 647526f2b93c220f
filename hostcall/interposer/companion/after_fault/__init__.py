"""From the interposer's report of a fault to notes of what was behind it.

inquiry.py finds the address and the launch's arguments. second_look.py then has second processes
choose among candidates, read the arguments' contents and find the kernel's line. The program waits
meanwhile, and none of this is imported before then.
"""
