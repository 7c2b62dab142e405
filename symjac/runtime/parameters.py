"""Reads parameters by label, for `bind` and for an optimiser's `data`."""

from typing import Any

from symjac.containers.labelled import LabelledContainer, strip_label
from symjac.containers.matching import get_matcher
from symjac.runtime.kernel_cache import KernelCache


def read_parameters(
    cache: KernelCache,
    container: LabelledContainer,
    name: str,
    accepted: tuple[Any, ...] | None = None,
) -> tuple[dict[Any, Any], list[Any]]:
    """Return the values of `container` by parameter, and its other labels.

    If `accepted` is None, every label must name a parameter or a size. Otherwise only the symbols
    in `accepted` are read.
    """
    matcher = get_matcher(tuple(cache.signature.inputs) if accepted is None else accepted)
    positions, unmatched = matcher.match_labels(container.labels, name)
    if unmatched and accepted is None:
        cache.resolve_parameter(strip_label(unmatched[0]))  # raises, with the reason
    values = container.read_values(list(positions.values())) if positions else []
    return {target.symbol: x for target, x in zip(positions, values, strict=True)}, unmatched
