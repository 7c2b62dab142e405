"""Code generation, with one package for each backend."""
