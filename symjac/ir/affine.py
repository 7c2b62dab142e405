"""AffineForm forms of sizes and positions, and range analysis on them."""

from symjac.ir.builder import Graph
from symjac.ir.node import Index, Node
from symjac.ir.ops import ADD, CONST, DIV, FLOOR, LESS_EQUAL, MAX, MIN, MOD, MUL, NEG

# Integer coefficients by atom; the constant term is under None. Zeros are omitted.
type AffineForm = dict[Node | None, int]


def to_affine_form(node: Node) -> AffineForm:
    """Return `node` as a sum of integer multiples of atoms, its non-affine subexpressions."""
    form: AffineForm = {}
    pending = [(node, 1)]
    while pending:
        term, scale = pending.pop()
        if term.op is ADD:
            pending += [(arg, scale) for arg in term.args]
        elif term.op is NEG:
            pending.append((term.args[0], -scale))
        elif term.op is MUL and len(term.args) == 2 and (factor := get_integer_value(term.args[0])):
            pending.append((term.args[1], scale * factor))
        elif (value := get_integer_value(term)) is not None:
            form[None] = form.get(None, 0) + scale * value
        else:
            form[term] = form.get(term, 0) + scale
    return {atom: form[atom] for atom in sorted(form, key=_get_sort_key) if form[atom]}


def _get_sort_key(atom: Node | None) -> float:
    return float("inf") if atom is None else atom.id


def get_integer_value(node: Node) -> int | None:
    """Return the value of `node` if it is an integer constant, otherwise None."""
    if node.op is CONST and node.value % 1 == 0:
        return int(node.value)
    return None


def build_affine_sum(g: Graph, *terms: Node, shift: int = 0) -> Node:
    """Return sum(terms) + shift in canonical form, so equal sizes and positions are one node."""
    form = to_affine_form(g.add((*terms, g.const(shift))))
    return g.add(g.mul_pair(g.const(scale), atom or g.one) for atom, scale in form.items())


def infer_position_bounds(g: Graph, position: Node) -> tuple[Node, Node] | None:
    """Return inclusive, index-free (lower, upper) bounds of `position`, or None if unknown."""
    lower_terms, upper_terms = [], []
    for atom, scale in to_affine_form(position).items():
        atom_bounds = _infer_atom_bounds(g, atom or g.one)
        if atom_bounds is None:
            return None
        lower, upper = atom_bounds if scale > 0 else atom_bounds[::-1]
        lower_terms.append(g.mul_pair(g.const(scale), lower))
        upper_terms.append(g.mul_pair(g.const(scale), upper))
    return build_affine_sum(g, *lower_terms), build_affine_sum(g, *upper_terms)


def _infer_atom_bounds(g: Graph, atom: Node) -> tuple[Node, Node] | None:
    if isinstance(atom, Index):
        return g.zero, build_affine_sum(g, atom.size, shift=-1)
    if not atom.free:
        return atom, atom
    if atom.op is MOD and not atom.args[1].free and is_nonnegative(g, atom.args[1]):
        return g.zero, build_affine_sum(g, atom.args[1], shift=-1)
    # The remaining supported operations are nondecreasing in every operand.
    is_scaled = atom.op in (DIV, MUL) and sum(bool(arg.free) for arg in atom.args) == 1
    if is_scaled and atom.op is DIV and atom.args[1].free:
        return None
    if is_scaled and not all(arg.free or is_nonnegative(g, arg) for arg in atom.args):
        return None
    if not is_scaled and atom.op not in (MAX, MIN, FLOOR):
        return None
    operand_bounds = [interval for arg in atom.args if (interval := infer_position_bounds(g, arg))]
    if len(operand_bounds) < len(atom.args):
        return None
    lower, upper = (
        g.apply_op(atom.op, *endpoints) for endpoints in zip(*operand_bounds, strict=True)
    )
    return lower, upper


def is_nonnegative(g: Graph, node: Node) -> bool:
    """Return True if the index-free `node` is provably at least 0 for all array lengths."""
    if node.op is CONST:
        return bool(node.value >= 0)
    return all(
        scale > 0 and (atom is None or atom in g.length_inputs)
        for atom, scale in to_affine_form(node).items()
    )


def is_in_range(g: Graph, position: Node, size: Node) -> bool:
    """Return True if `position` is provably an integer in range(size) for all array lengths."""
    if position.op is CONST and size.op is CONST:
        return bool(position.value % 1 == 0 and 0 <= position.value < size.value)
    interval = infer_position_bounds(g, position)
    return (
        interval is not None
        and is_integer_valued(g, position)
        and is_nonnegative(g, interval[0])
        and is_nonnegative(g, build_affine_sum(g, size, g.neg(interval[1]), shift=-1))
    )


def build_range_conditions(g: Graph, position: Node, size: Node) -> list[Node]:
    """Return the conditions `0 <= position` and `position < size`."""
    return [g.apply_comparison(LESS_EQUAL, g.zero, position), g.less_than(position, size)]


def is_integer_valued(g: Graph, position: Node) -> bool:
    """Return True if `position` is provably an integer."""
    return all(
        atom is None
        or isinstance(atom, Index)
        or atom in g.length_inputs
        or (atom.op is MOD and all(is_integer_valued(g, arg) for arg in atom.args))
        for atom in to_affine_form(position)
    )
