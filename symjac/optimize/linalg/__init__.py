"""Linear algebra that is independent of the objective: Hessian operators and factorisations."""
