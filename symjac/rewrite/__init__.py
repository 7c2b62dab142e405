"""Passes from IR to IR: numerically stable forms and the analysis of array reads."""
