"""The default backend: Python and NumPy source, compiled by `sympy.lambdify`."""
