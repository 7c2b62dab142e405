import subprocess
import sys
from functools import cache

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import symjac as sj
from tests.mpmath_oracle import get_function

x, y, n = sp.symbols("x y n")
R = sp.Rational
POINTS = [-2.5, -1.0, -0.3, 0.0, 1e-7, 0.4, 1.0, 3.3, 30.5]
POSITIVE_POINTS = [1e-3, 0.4, 1.0, 3.3, 30.5]


def make_spherical_bessel(bessel, order, parity):
    def evaluate_positive(x):
        return mp.sqrt(mp.pi / (2 * x)) * bessel(order + 0.5, x)

    return lambda x: evaluate_positive(x) if x >= 0 else parity * evaluate_positive(-x)


SHARED_FUNCTION_NAMES = (
    "erf erfc erfi erfinv fresnels fresnelc gamma loggamma factorial harmonic airyai airybi"
)
CASES = [
    *((getattr(sp, name)(x), getattr(mp, name)) for name in SHARED_FUNCTION_NAMES.split()),
    *(
        (getattr(sp, name)(x), getattr(mp, name.lower()))
        for name in ["Ei", "Si", "Ci", "Shi", "Chi"]
    ),
    *(
        (getattr(sp, name)(order, x), lambda x, name=name, order=order: getattr(mp, name)(order, x))
        for name in ["besselj", "bessely", "besseli", "besselk", "expint", "polylog"]
        for order in (2, 2.25)
    ),
    (sp.erfcinv(x), lambda x: mp.erfinv(1 - x)),
    (sp.erf2(x, 2), lambda x: mp.erfc(x) - mp.erfc(2)),
    (sp.erf2inv(R(1, 4), x), lambda x: mp.erfinv(x + mp.erf(0.25))),
    (sp.li(x), mp.li),
    (sp.elliptic_pi(x, 0.25), lambda x: mp.ellippi(x, 0.25), [0.0, 0.25, 0.5]),
    (sp.Rem(x, -0.75), lambda x: x - 0.75 * int(x / 0.75)),
    (sp.Li(x), lambda x: mp.li(x, offset=True)),
    (sp.digamma(x), mp.digamma),
    (sp.trigamma(x), lambda x: mp.psi(1, x)),
    (y / sp.lowergamma(2.5, x), lambda x: 1 / mp.gammainc(2.5, 0, x), POSITIVE_POINTS),
    (sp.uppergamma(-1.5, x), lambda x: mp.gammainc(-1.5, x)),
    (sp.lowergamma(n, x), lambda x: 2 - mp.exp(-x) * (x**2 + 2 * x + 2)),
    (sp.beta(x, 2.25), lambda x: mp.beta(x, 2.25)),
    (sp.betainc(2.5, 3, 0, x), lambda x: mp.betainc(2.5, 3, 0, x), [1e-7, 0.4, 0.99]),
    (sp.betainc_regularized(2.5, 3, x, 1), lambda x: mp.betainc(2.5, 3, x, 1, True), [0.1, 0.999]),
    (sp.binomial(x, 2.25), lambda x: mp.binomial(x, 2.25)),
    (sp.binomial(7.25, x), lambda x: mp.binomial(7.25, x)),
    (sp.binomial(x, n), lambda x: mp.binomial(x, 3)),
    (sp.binomial(n, x), lambda x: mp.binomial(3, x), [-2, -1, 0, 1.5, 3, 4, 6]),
    (sp.rf(x, 2.25), lambda x: mp.rf(x, 2.25)),
    (sp.rf(x, n), lambda x: mp.rf(x, 3)),
    (sp.ff(x, n), lambda x: mp.ff(x, 3)),
    (sp.ff(7.25, x), lambda x: mp.ff(7.25, x)),
    (sp.jn(-2, x), make_spherical_bessel(mp.besselj, -2, 1)),
    (sp.yn(-1, x), mp.sinc),
    (sp.catalan(x), lambda x: mp.binomial(2 * x, x) / (x + 1), [-0.3, 0.0, *POSITIVE_POINTS]),
    (sp.harmonic(x, 2), lambda x: mp.zeta(2) - mp.psi(1, x + 1)),
    (sp.zeta(3, x), lambda x: -mp.psi(2, x) / 2),
    (sp.LambertW(x), mp.lambertw, [*POINTS, -0.36787]),
    (sp.LambertW(x, -1), lambda x: mp.lambertw(x, -1), [-1, -0.36787, -0.3, -1e-7, 1]),
    (sp.jn(0, x), mp.sinc),
    (sp.jn(n, x), make_spherical_bessel(mp.besselj, 3, -1)),
    (sp.yn(2, x), make_spherical_bessel(mp.bessely, 2, -1)),
    (sp.elliptic_k(x), mp.ellipk),
    (sp.elliptic_e(x), mp.ellipe),
    (sp.elliptic_f(x, 0.5), lambda x: mp.ellipf(x, 0.5)),
    (sp.elliptic_e(x, 0.5), lambda x: mp.ellipe(x, 0.5)),
    (sp.elliptic_f(0.75, x), lambda x: mp.ellipf(0.75, x)),
    (sp.elliptic_e(0.75, x), lambda x: mp.ellipe(0.75, x)),
    (sp.hyper([n, 0.5], [1.25], x), lambda x: mp.hyp2f1(3, 0.5, 1.25, x)),
    (sp.hyper([0.5], [n], x), lambda x: mp.hyp1f1(0.5, 3, x)),
    (sp.hyper([1], [n, 2], x), lambda x: mp.hyp1f2(1, 3, 2, x)),
    (sp.legendre(n, x), lambda x: (5 * x**3 - 3 * x) / 2),
    (sp.chebyshevt(n - 2, x), lambda x: x),
    (sp.chebyshevu(n, x), lambda x: 8 * x**3 - 4 * x),
    (sp.hermite(n, x), lambda x: 8 * x**3 - 12 * x),
    (sp.hermite_prob(n, x), lambda x: x**3 - 3 * x),
    (sp.laguerre(n, x), lambda x: mp.laguerre(3, 0, x)),
    (sp.assoc_laguerre(n, -0.5, x), lambda x: mp.laguerre(3, -0.5, x)),
    (sp.gegenbauer(n + 1, 0.75, x), lambda x: mp.gegenbauer(4, 0.75, x)),
    (sp.jacobi(n, 0.25, 1.5, x), lambda x: mp.jacobi(3, 0.25, 1.5, x)),
    (sp.SingularityFunction(x, 0.5, 2), lambda x: max(x - 0.5, 0) ** 2),
    (sp.log(sp.gamma(x)), lambda x: mp.log(mp.gamma(x)), [*POINTS, -1.5, 1e5]),
    (sp.log(sp.factorial(x)), lambda x: mp.log(mp.factorial(x)), [0.0, 1e5]),
    (sp.log(sp.binomial(x, 900.5)), lambda x: mp.log(mp.binomial(x, 900.5)), [2000.0, 1e6]),
    (sp.log(sp.beta(x, 900)), lambda x: mp.log(mp.beta(x, 900)), [0.5, 2000.0]),
    (
        sp.log(x ** (300 * n) * sp.exp(-x) / sp.factorial(300 * n)),
        lambda x: 900 * mp.log(x) - x - mp.loggamma(901),
        [0.5, 850.0],
    ),
]


@cache
def compute_reference_derivatives(reference, point):
    """Return the value and two central differences at `point`, or None at a singularity.

    If `reference` is not real around `point`, return only the value, or NaN if that is not real.
    """
    with mp.workdps(70):
        try:
            step = mp.mpf(10) ** -20
            before, value, after = (mp.mpmathify(reference(point + k * step)) for k in (-1, 0, 1))
        except ValueError, ZeroDivisionError:
            return None
        if not mp.isfinite(value):
            return None
        is_real = [abs(v.imag) <= 1e-60 * abs(v) for v in (before, value, after)]
        if not all(is_real):
            return [float(value.real) if is_real[1] else np.nan]
        differences = (after - before) / (2 * step), (after - 2 * value + before) / step**2
        return [float(v.real) for v in (value, *differences)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case[0]))
def test_matches_mpmath_to_second_order(backend, case):
    expr, reference, points = (*case, POINTS)[:3]
    f = get_function(expr, x)
    compiled = f.compile(backend).bind({s: {n: 3, y: 1}[s] for s in f.parameters})
    methods = [compiled, compiled.gradient, compiled.hessian]
    batches = [method(np.array(points)) for method in methods]
    for k, point in enumerate(points):
        for order, expected in enumerate(compute_reference_derivatives(reference, point) or ()):
            actual = [methods[order](point), batches[order][k]]
            atol = 1e-25 if order == 0 and expected else 1e-13
            np.testing.assert_allclose(
                actual, expected, 1e-9, atol, err_msg=f"order {order} at {point}"
            )


def test_reciprocal_gamma_is_zero_at_poles(backend):
    assert sj.Function(1 / sp.factorial(x), x).compile(backend)([-2, -1, 3]).tolist() == [
        0,
        0,
        1 / 6,
    ]


def test_incomplete_gamma_derivative_by_shape(backend):
    actual = sj.Function(sp.lowergamma(x, y), [x, y]).compile(backend).gradient([2.5, 1.5])
    assert actual[0] == pytest.approx(
        float(mp.diff(lambda a: mp.gammainc(a, 0, 1.5), 2.5)), rel=1e-12
    )


def test_missing_derivative_raises_only_when_needed(backend):
    f = sj.Function(sp.besselj(n, x), [n, x])
    assert f.compile(backend)([1, 2]) == pytest.approx(float(mp.besselj(1, 2)))
    assert f.partial(x).compile(backend)([1, 2]) == pytest.approx(float(mp.besselj(1, 2, 1)))
    with pytest.raises(sj.SymjacError, match="besselj has no known derivative by its argument 1"):
        f.compile(backend).gradient([1, 2])


@pytest.mark.parametrize(
    "expr",
    [sp.mathieus(1, 2, x), sp.lerchphi(x, 2, 3), sp.primepi(x), sp.marcumq(1, 2, x)],
    ids=str,
)
def test_unsupported_function_raises_on_compilation(backend, expr):
    f = sj.Function(expr, x)
    with pytest.raises(sj.SymjacError, match=type(expr).__name__):
        f.compile(backend)(0.5)


@pytest.mark.parametrize(
    "expr",
    [sp.erf(x**2), sp.besselj(n, x), sp.gamma(x), sp.Shi(x), sp.zeta(x), sp.mathieus(1, 2, x)],
    ids=str,
)
def test_closed_forms_match_sympy(expr):
    assert sp.simplify(sj.Function(expr, x).partial(x).expr - expr.diff(x)) == 0


@pytest.mark.parametrize("expr", [sp.Si(x), sp.elliptic_k(x), sp.polylog(2, x)], ids=str)
def test_taylor_polynomial_at_removable_singularity(expr):
    actual = sj.Function(expr, x).taylor(0, 3).expr
    assert float(actual.subs(x, 1e-3)) == pytest.approx(float(expr.subs(x, 1e-3)), abs=1e-12)


def test_without_scipy_only_compiling_fails():
    script = """
import sys; sys.modules["scipy"] = None
import sympy as sp, symjac as sj
x = sp.Symbol("x")
f = sj.Function(sp.gamma(x), x).gradient()
try:
    f(1.0)
except sj.SymjacError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "'scipy' extra" in output.stdout, output.stderr
