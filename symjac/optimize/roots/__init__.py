"""Roots of systems of equations, on top of the least-squares machinery."""
