"""The result of `minimize`, and the iterates passed to its callback."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import sympy as sp

from symjac.optimize.history import History
from symjac.optimize.immutable import CopiedField, copy_state, make_fields_read_only, make_read_only
from symjac.optimize.validation import Array, inf_norm
lazy from symjac.display.latex.tables import format_result_html, format_result_latex
lazy from symjac.storage import format_1

type Status = Literal[
    "converged", "completed", "budget", "stalled", "diverged", "infeasible", "stopped"
]

MAX_DISPLAYED_VARIABLES = 20


@dataclass(frozen=True, eq=False)
class Iterate:
    """The state of a run after `nit` steps and `epoch` passes over the data."""

    x: Array
    fun: float
    jac: Array
    values: dict[Any, Any]
    nit: int
    epoch: int
    accepted: bool


def _copy_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = {name: copy_state(value) for name, value in checkpoint["iteration_state"].items()}
    monitor = copy.deepcopy(checkpoint["convergence_monitor"])
    return {**checkpoint, "iteration_state": state, "convergence_monitor": monitor}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """The final state of a run.

    `x` and the gradient `jac` have the variables' shape, and `values` holds `x` by variable.
    `nit` counts steps, rejected ones too; `nfev` and `njev` count evaluations of f and of its
    first derivative. `rule` is the rule's name, and `checkpoint` is the plain data that `resume`
    continues from. A result is immutable: its arrays are read-only, and its dicts are copies.

    `multipliers` has one entry for each constraint, in its shape, for the Lagrangian
    f + Σ λ·(lhs − rhs). `constraint_violation` is the largest violation.
    """

    x: Array
    fun: float
    jac: Array
    values: CopiedField[dict[Any, Any]] = CopiedField(dict.copy)
    nit: int
    nfev: int
    njev: int
    status: Status
    message: str
    rule: str
    history: History | None
    checkpoint: CopiedField[dict[str, Any]] = CopiedField(_copy_checkpoint)
    multipliers: tuple[Any, ...] = ()
    constraint_violation: float = 0.0

    def __post_init__(self) -> None:
        make_fields_read_only(self, "x", "jac", "values")
        vars(self)["multipliers"] = tuple(map(make_read_only, self.multipliers))

    @property
    def success(self) -> bool:
        return self.status == "converged"

    @property
    def symbols(self) -> tuple[sp.Expr, ...]:
        """One SymPy object for each component of the flattened `x`."""
        return flatten_symbols(self.values)

    @property
    def names(self) -> tuple[str, ...]:
        """`symbols` as text."""
        return flatten_names(self.values)

    def __repr__(self) -> str:
        rows = [
            ("status", self.status),
            ("message", self.message),
            ("fun", f"{self.fun:.12g}"),
            # The gradient does not vanish at a constrained minimum.
            ("violation", f"{self.constraint_violation:.3g}")
            if self.multipliers or self.constraint_violation
            else ("max |jac|", f"{inf_norm(self.jac):.3g}"),
            ("steps", f"{self.nit} ({self.nfev} evaluations)"),
        ]
        rows += _format_rows(self.values, "variables")
        labelled = {f"multipliers[{k}]": value for k, value in enumerate(self.multipliers)}
        rows += _format_rows(labelled, "multipliers")
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:>{width}}: {text}" for label, text in rows)

    def latex(self) -> str:
        """Return the variables' values, with a fit's standard errors, as a math-mode table."""
        return format_result_latex(self)

    def _repr_html_(self) -> str:
        return format_result_html(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        format_1.set_result_state(self, state)


def _format_rows(values: dict[Any, Any], noun: str) -> list[tuple[str, str]]:
    """Return the label and the abbreviated text of the first few `values`."""
    rows = []
    for label, value in list(values.items())[:MAX_DISPLAYED_VARIABLES]:
        text = np.array2string(np.asarray(value), precision=10, threshold=8, edgeitems=3)
        rows.append((str(label), " ".join(text.split())))
    if len(values) > MAX_DISPLAYED_VARIABLES:
        rows.append(("...", f"{len(values) - MAX_DISPLAYED_VARIABLES} more {noun}"))
    return rows


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. `result` is the run so far, and can be resumed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"interrupted after {self.result.nit} steps; this exception's .result has the run"


def flatten_symbols(values: dict[Any, Any]) -> tuple[sp.Expr, ...]:
    """Return one SymPy object for each component of `values`, with arrays in C order."""
    entries = []
    for variable, value in values.items():
        for index in np.ndindex(np.shape(value)):
            if isinstance(variable, sp.MatrixExpr):
                entries.append(variable[(*index, 0, 0)[:2]])
            else:
                entries.append(variable[index] if index else variable)
    return tuple(entries)


def flatten_names(values: dict[Any, Any]) -> tuple[str, ...]:
    """Return the names of `flatten_symbols(values)`, without building the symbols."""
    names = []
    for variable, value in values.items():
        name = str(variable)
        names += [f"{name}{list(i)}" if i else name for i in np.ndindex(np.shape(value))]
    return tuple(names)
