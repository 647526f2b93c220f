"""`hostcall run`: starting the program, and saying what came of it."""
