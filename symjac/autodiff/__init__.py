"""Automatic differentiation, from IR to IR.

`jacobian` has the entry points, including `jvp` and `vjp`. `forward` propagates tangents and their
sparsity, and `reverse` propagates adjoints by transposing the same JVP rules, which are defined
with the operations in `symjac.ir`. Both sweeps build their nodes through `context`.
"""
