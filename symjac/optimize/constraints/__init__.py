"""General constraints: their input, derivatives, solver and optimality tests."""
