"""The inner loop of an equation rule, in Python and in machine code."""
