"""LaTeX and text output, worked derivations and plots."""
