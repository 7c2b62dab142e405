"""Conversion from the IR to closed forms in SymPy."""
