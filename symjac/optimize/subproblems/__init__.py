"""Step computation: trust regions, line search and their tests for rounding error."""
