"""Least squares: residuals, weights, robust losses and covariance."""
