"""Plots, drawn with matplotlib."""

from symjac.display.plots.fit import plot_fit
from symjac.display.plots.optimization import plot_convergence, plot_paths
from symjac.display.plots.sparsity import plot_sparsity

__all__ = ["plot_convergence", "plot_fit", "plot_paths", "plot_sparsity"]
