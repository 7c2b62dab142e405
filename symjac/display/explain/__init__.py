"""Worked derivations."""

from symjac.display.explain.derivation import Derivation, Step, explain

__all__ = ["Derivation", "Step", "explain"]
