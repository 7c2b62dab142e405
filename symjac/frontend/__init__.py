"""Conversion from SymPy to the IR."""
