"""The iterates of a run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symjac.errors import import_extra
from symjac.optimize.immutable import make_fields_read_only
from symjac.optimize.validation import Array, IndexArray, Mask
lazy from symjac.storage import format_1


@dataclass(frozen=True, eq=False)
class History:
    """One row for the start, then one for each step, or each epoch of mini-batches.

    `x` and `fun` are the point and value after the step, so a rejected step repeats the last row.
    `trial` is the point that was tried: it differs from `x` only where `accepted` is false.
    `nit` counts the steps taken so far, and `names` label the components of the flattened point.
    The arrays are read-only.
    """

    x: Array
    fun: Array
    accepted: Mask
    trial: Array
    nit: IndexArray
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        make_fields_read_only(self, "x", "fun", "accepted", "trial", "nit")

    def __setstate__(self, state: dict[str, Any]) -> None:
        format_1.set_history_state(self, state)

    def __len__(self) -> int:
        return len(self.fun)

    def __repr__(self) -> str:
        rejected_count = np.count_nonzero(~self.accepted)
        return (
            f"History({len(self)} rows, {rejected_count} rejected, "
            f"fun from {self.fun[0]:.6g} to {self.fun[-1]:.6g})"
        )

    def to_frame(self) -> Any:
        """Return a pandas DataFrame indexed by step, with each variable, `fun` and `accepted`."""
        pandas = import_extra("pandas", "pandas", "History.to_frame")
        index = pandas.Index(self.nit, name="step")
        points = pandas.DataFrame(self.x.reshape(len(self), -1), index, list(self.names))
        statistics = pandas.DataFrame({"fun": self.fun, "accepted": self.accepted}, index)
        return pandas.concat([points, statistics], axis=1)
