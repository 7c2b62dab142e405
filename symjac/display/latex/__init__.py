"""Typesetting in LaTeX."""
