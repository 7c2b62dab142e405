"""An independent LaTeX parser evaluates the output, which must equal the function's values."""

import math
import random
import re

import pytest
import sympy as sp

import symjac as sj

VARIABLES = sp.symbols("x1:5")
FUNCTIONS = {r"\sin": math.sin, r"\cos": math.cos, r"\exp": math.exp, r"\arctan": math.atan}


class LatexEvaluator:
    def __init__(self, tex, values):
        tex = re.sub(r"\\\\\s*&\\quad \{\}", "", tex)
        self.equations = dict(re.findall(r"^&?(.*?) &?= (.*?)(?: \\\\)?$", tex, re.MULTILINE))
        self.values = values

    def evaluate_name(self, name):
        if name not in self.values:
            text = re.sub(r"\\left|\\right|\\cdot|\\,", " ", self.equations[name])
            tokens = re.findall(r"[a-z](?:_\{\d+\})?|\\[a-z]+|\\\||\d+|\S", text)[::-1]
            self.values[name] = self.parse_sum(tokens)
            assert not tokens
        return self.values[name]

    def parse_sum(self, tokens):
        total = 0
        while tokens and tokens[-1] not in (")", "}", ","):
            term = 1
            if tokens[-1] in "+-":
                term = -1 if tokens.pop() == "-" else 1
            while tokens and tokens[-1] not in (")", "}", ",", "+", "-"):
                term *= self.parse_atom(tokens) ** self.parse_exponent(tokens)
            total += term
        return total

    def parse_exponent(self, tokens):
        if not tokens or tokens[-1] != "^":
            return 1
        tokens.pop()
        if tokens[-3] == "/":
            _, numerator, _, denominator, _ = (tokens.pop() for _ in range(5))
            return int(numerator) / int(denominator)
        return self.parse_atom(tokens)

    def parse_atom(self, tokens):
        token = tokens.pop()
        if token in "({":
            value = self.parse_sum(tokens)
            tokens.pop()
            return value
        if token == r"\frac":
            return self.parse_atom(tokens) / self.parse_atom(tokens)
        if token == r"\sqrt":
            return math.sqrt(self.parse_atom(tokens))
        if token == r"\|":
            entries = []
            while tokens.pop() != ")":
                entries.append(self.parse_sum(tokens))
            tokens.pop()
            return math.hypot(*entries)
        if token in FUNCTIONS:
            power = self.parse_exponent(tokens)
            return FUNCTIONS[token](self.parse_atom(tokens)) ** power
        return int(token) if token.isdigit() else self.evaluate_name(token)


def generate_expression(rng, depth):
    if not depth:
        return rng.choice(VARIABLES) * sp.Rational(
            rng.choice([-3, -1, 1, 2]), rng.choice([1, 1, 4])
        )
    p, q = (generate_expression(rng, rng.randint(max(depth - 2, 0), depth - 1)) for _ in range(2))
    return rng.choice(
        [
            lambda: p + q - 2,
            lambda: (p - q) * (q + 1) * p,
            lambda: p / (2 + q**2) ** rng.randint(1, 2),
            lambda: sp.sqrt(p**2 + (q + 3) ** 2) ** rng.choice([1, -1, 3]),
            lambda: sp.sin(p) ** 2 - sp.cos(q),
            lambda: sp.exp(-sp.atan(p)) * q,
        ]
    )()


@pytest.mark.parametrize("width", [150, 325])
@pytest.mark.parametrize("seed", range(20))
def test_latex_evaluates_to_function_value(seed, width):
    rng = random.Random(seed)
    f = sj.Function(generate_expression(rng, 4), VARIABLES)
    point = [rng.uniform(-1, 1) for _ in VARIABLES]
    values = {"e": math.e, **{f"x_{{{k}}}": value for k, value in enumerate(point, 1)}}
    for g in (f, f.partial(VARIABLES[0]), f.partial(VARIABLES[1]).partial(VARIABLES[2])):
        evaluator = LatexEvaluator(
            g.latex(width=width).replace("\\\\\n &=", "=").replace("\\\\\n&=", "&="), dict(values)
        )
        assert evaluator.evaluate_name(next(iter(evaluator.equations))) == pytest.approx(
            g(point), rel=1e-9
        )


def test_hessian_entries_match_sympy():
    v = sp.symbols("x1:9")
    inner = sum(k * v[k - 1] * v[k] for k in range(1, 8))
    expr = (inner - v[0] ** 3) ** 4 * (v[2] + 7 * inner) + sp.Mul(*(p - 2 for p in v))
    tex = sj.Function(expr, v).hessian().latex()
    assert "where" in tex and "symmetric" in tex
    values = {p: (k + 2) / 7 for k, p in enumerate(v)}
    evaluator = LatexEvaluator(tex, {sp.latex(p): value for p, value in values.items()})
    entries = [left for left in evaluator.equations if "partial" in left]
    assert len(entries) == 36
    for left in entries:
        wrt = [v[int(k) - 1] for k in re.findall(r"x_\{(\d)\}", left)]
        assert evaluator.evaluate_name(left) == pytest.approx(
            expr.diff(*(wrt * 2)[:2]).xreplace(values)
        )
