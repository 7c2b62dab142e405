"""The table of special functions. SciPy is imported only when one of them is computed."""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symjac.frontend.custom_op import (
    CustomOpSpec,
    build_derivative_pair,
    get_placeholder,
    get_placeholders,
)
from symjac.frontend.ufunc_adapters import (
    Implementation,
    add_domain_fallback,
    build_evalf_implementation,
    build_finite_difference_implementation,
    to_real_array,
)
from symjac.ir.op import Trait

# For each function, the arguments of the gamma functions in its numerator and denominator.
GAMMA_RATIOS: dict[type, Callable[..., tuple[list[Any], list[Any]]]] = {
    sp.gamma: lambda x: ([x], []),
    sp.factorial: lambda n: ([n + 1], []),
    sp.binomial: lambda n, k: ([n + 1], [k + 1, n - k + 1]),
    sp.beta: lambda a, b: ([a, b], [a + b]),
    sp.rf: lambda x, k: ([x + k], [x]),
    sp.ff: lambda x, k: ([x + 1], [x - k + 1]),
}


class SpecialFunctionSpec(NamedTuple):
    # implementation(scipy.special, *operands); if None, every value comes from mpmath.
    implementation: Implementation | None = None
    # Where the implementation is accurate. Other values come from mpmath.
    domain: Implementation | None = None
    # By operand index, the partial derivatives that SymPy lacks or returns in a singular form.
    partials: dict[int, Callable[..., Any]] | None = None
    # Where the formulas of the partials have no cancellation and no removable singularity.
    is_regular: Implementation | None = None
    # Whether the C library and `math` have it, under SymPy's name.
    is_in_libm: bool = False
    traits: frozenset[Trait] = frozenset()


@cache
def import_scipy_special() -> Any:
    return importlib.import_module("scipy.special")


def build_special_op_spec(template: Any, operand_count: int) -> CustomOpSpec | None:
    """Return the spec of `template`, or None if its function is not in the table."""
    cls = type(template)
    function_spec = SPECIAL_FUNCTIONS.get((cls, operand_count), SPECIAL_FUNCTIONS.get((cls, None)))
    if cls is sp.hyper:
        parameter_counts = tuple(map(len, template.args[:2]))
        function_spec = _HYPERGEOMETRIC.get(parameter_counts, function_spec)
    if function_spec is None:
        return None
    scipy_implementation, partials = function_spec.implementation, function_spec.partials or {}

    def call_scipy(*operands: Any) -> Any:
        assert scipy_implementation is not None
        return scipy_implementation(import_scipy_special(), *operands)

    def build_partial(k: int, *operands: Any) -> Any:
        explicit_partial = partials[k](*operands) if k in partials else None
        if function_spec.is_regular is None or isinstance(explicit_partial, tuple):
            return explicit_partial
        return _build_regularized_partial(template, function_spec, template, [0] * operand_count, k)

    implementation = build_evalf_implementation(template, get_placeholders(operand_count))
    if scipy_implementation is not None:
        implementation = (
            call_scipy
            if function_spec.domain is None
            else add_domain_fallback(call_scipy, function_spec.domain, implementation)
        )
    name = "tgamma" if cls is sp.gamma else cls.__name__  # libm's `gamma` is another function
    spec = CustomOpSpec(
        name,
        implementation,
        needs_scipy=scipy_implementation is not None,
        derivative=build_partial,
        traits=function_spec.traits,
    )
    if function_spec.is_in_libm:
        return spec._replace(on_floats=getattr(math, name), libm_name=name)
    return spec


def _build_regularized_partial(
    call: Any, function_spec: SpecialFunctionSpec, previous_partial: Any, orders: list[int], k: int
) -> Any:
    """Differentiate `previous_partial`, the partial of `call` of `orders`, in operand `k`.

    The result is computed from its formula where that is regular, else by finite differences.
    """
    cls: Any = type(call)
    displayed = previous_partial.diff(get_placeholder(k))
    if function_spec.partials and k in function_spec.partials:
        displayed = displayed.xreplace(
            {sp.Derivative(call, get_placeholder(k)): function_spec.partials[k](*call.args)}
        )
    if function_spec.is_regular is None or displayed.has(sp.Derivative):
        return displayed
    orders = [order + 1 if j == k else order for j, order in enumerate(orders)]

    def build_next_partial(j: int, *_: Any) -> Any:
        return _build_regularized_partial(call, function_spec, displayed, orders, j)

    def evaluate_by_formula(*operands: Any) -> Any:
        values = dict(zip(get_placeholders(len(orders)), operands, strict=True))
        return _evaluate_formula(displayed, values) + np.zeros(np.broadcast(*operands).shape)

    name = _MPMATH_NAMES.get(cls, cls.__name__)
    implementation = add_domain_fallback(
        evaluate_by_formula,
        function_spec.is_regular,
        build_finite_difference_implementation(name, orders),
    )
    return displayed, CustomOpSpec(
        f"{name}_slope", implementation, needs_scipy=True, derivative=build_next_partial
    )


def _evaluate_formula(expr: Any, values: dict[Any, Any]) -> Any:
    if expr.is_Symbol or expr.is_number:
        return values[expr] if expr.is_Symbol else np.float64(expr)
    args = [_evaluate_formula(arg, values) for arg in expr.args]
    if expr.is_Add or expr.is_Mul:
        return sum(args) if expr.is_Add else math.prod(args)
    return _get_implementation(expr.func, len(args))(*args)


@cache
def _get_implementation(cls: Any, operand_count: int) -> Any:
    if (cls, operand_count) not in SPECIAL_FUNCTIONS:
        return np.power if cls is sp.Pow else getattr(np, cls.__name__)
    spec = build_special_op_spec(cls(*get_placeholders(operand_count)), operand_count)
    return None if spec is None else spec.implementation


def _build_pole_distance_check(cls: type) -> Implementation:
    """Return a predicate that is True where no gamma function of `cls` is near a pole."""

    def is_regular(*operands: Any) -> Any:
        numerator_args, denominator_args = GAMMA_RATIOS[cls](*operands)
        is_near_pole = [
            (x < 1e-3) & (abs(x - np.round(x)) < 1e-3) for x in numerator_args + denominator_args
        ]
        return ~np.any(np.broadcast_arrays(*is_near_pole), axis=0)

    return is_regular


def _is_regular_elliptic(angle: Any, m: Any) -> Any:
    return (abs(m) > 1e-2) & (abs(m - 1) > 1e-2)


def _is_regular_elliptic_pi(n: Any, *rest: Any) -> Any:
    return (
        _is_regular_elliptic(None, n)
        & _is_regular_elliptic(None, rest[-1])
        & (abs(n - rest[-1]) > 1e-2)
    )


def _evaluate_gamma(special: Any, x: Any) -> Any:
    """Return Γ(x), with infinity at every pole so that its reciprocal is zero there."""
    return np.where((x < 0) & (x % 1 == 0), np.inf, special.gamma(x))[()]


def _evaluate_polygamma(special: Any, n: Any, x: Any) -> Any:
    if not n.any():
        return special.psi(x + n)
    needs_reflection = x < -100
    if not needs_reflection.any():
        return special.polygamma(n, x)[()]
    # SciPy applies the recurrence about |x| times, so use the reflection formula instead.
    reduced_x = np.where(needs_reflection, x % 1, x)
    reflection = special.polygamma(n, 1 - x % 1) - special.polygamma(n, 1 + abs(x))
    return (
        special.polygamma(n, reduced_x) - np.where(needs_reflection, (-1.0) ** n * reflection, 0)
    )[()]


def _wrap_scipy(name: str, result_index: int | None = None) -> Implementation:
    """Return an implementation that calls `scipy.special.<name>` and selects `result_index`."""
    if result_index is None:
        return lambda s, *operands: getattr(s, name)(*operands)
    return lambda s, *operands: getattr(s, name)(*operands)[result_index]


def _restrict_to_nonnegative(implementation: Implementation) -> Implementation:
    """Wrap `implementation` to return NaN for x < 0, where SciPy drops the imaginary part."""
    return lambda s, x: np.where(x < 0, np.nan, implementation(s, x))[()]


def _is_nonnegative_integer(n: Any) -> Any:
    return (n >= 0) & (n % 1 == 0)


def _build_digamma(x: Any) -> Any:
    return sp.polygamma(0, x)


def _build_polynomial_spec(
    name: str, derivative: Callable[..., Any], operand_count: int = 2
) -> SpecialFunctionSpec:
    """Return the spec of the orthogonal polynomial `scipy.special.<name>`.

    The degree is cast because SciPy uses the stable recurrence only for an integer dtype.
    """

    def is_in_domain(n: Any, *rest: Any) -> Any:
        in_domain = _is_nonnegative_integer(n)
        for weight in rest[:-1]:
            in_domain = in_domain & (weight > 0)
        return in_domain

    return SpecialFunctionSpec(
        lambda s, n, *rest: getattr(s, name)(n.astype(np.int64), *rest),
        is_in_domain,
        {
            operand_count - 1: lambda n, *rest: sp.Piecewise(
                (0, sp.Eq(n, 0)), (derivative(n, *rest), True)
            )
        },
    )


def _lower_degree(cls: Any, n: Any, *rest: Any) -> Any:
    return cls(n - 1, *rest, evaluate=False)


def _build_spherical_bessel_spec(cls: Any) -> SpecialFunctionSpec:
    def evaluate_bessel(special: Any, n: Any, x: Any) -> Any:
        # SciPy rejects a negative order, at which each kind equals the other up to a sign.
        order = np.where(n < 0, -n - 1, n).astype(np.int64)
        kinds = special.spherical_jn(order, abs(x)), special.spherical_yn(order, abs(x))
        same_kind, other_kind = kinds if cls is sp.jn else kinds[::-1]
        parity = (-1.0) ** (n + (cls is sp.yn))
        return np.where(x < 0, parity, 1.0) * np.where(n < 0, parity * other_kind, same_kind)

    def differentiate_bessel(n: Any, x: Any) -> Any:
        general = (n * cls(n - 1, x) - (n + 1) * cls(n + 1, x)) / (2 * n + 1)
        return sp.Piecewise((-cls(1, x), sp.Eq(n, 0)), (general, True))

    return SpecialFunctionSpec(evaluate_bessel, lambda n, x: n % 1 == 0, {1: differentiate_bessel})


def _evaluate_lambert_w(special: Any, x: Any, branch: Any = 0) -> Any:
    return to_real_array(special.lambertw(x, np.asarray(branch).astype(np.int64), tol=1e-14))[()]


def _differentiate_lambert_w(x: Any, branch: Any = 0) -> Any:
    w = sp.LambertW(x, branch)
    return sp.exp(-w) / (1 + w)


def _is_far_from_branch_point(x: Any, branch: Any = 0) -> Any:
    return abs(x + 1 / math.e) > 1e-4


def _differentiate_polylog(order: Any, z: Any) -> Any:
    displayed = sp.polylog(order - 1, z) / z
    if not (order.is_Integer and order > 1):
        return displayed
    return build_derivative_pair(displayed, sp.hyper([1] * order, [2] * (order - 1), z))


def _evaluate_incomplete_beta(special: Any, a: Any, b: Any, low: Any, high: Any) -> Any:
    upper_tail = special.betaincc(a, b, low) - special.betaincc(a, b, high)
    return np.where(
        low > a / (a + b), upper_tail, special.betainc(a, b, high) - special.betainc(a, b, low)
    )[()]


def _is_in_beta_domain(a: Any, b: Any, low: Any, high: Any) -> Any:
    return (a > 0) & (b > 0) & (abs(low - 0.5) <= 0.5) & (abs(high - 0.5) <= 0.5)


def _is_in_gamma_domain(a: Any, x: Any) -> Any:
    return (a > 0) & (a < 170) & (x >= 0)


def _build_elliptic_partial(cls: Any, scale: Any, upper_parameter: Any) -> Callable[..., Any]:
    return lambda m: build_derivative_pair(
        cls(m).diff(m), scale * sp.hyper([upper_parameter, 3 * _HALF], [2], m)
    )


_HALF = sp.S.Half
_MPMATH_NAMES = {
    sp.rf: "rf",
    sp.ff: "ff",
    sp.elliptic_f: "ellipf",
    sp.elliptic_e: "ellipe",
    sp.elliptic_pi: "ellippi",
}

# Keyed by class and operand count; None matches any count. `s` is the scipy.special module.
SPECIAL_FUNCTIONS: dict[tuple[type, int | None], SpecialFunctionSpec] = {
    # Error functions and Fresnel integrals
    (sp.erf, 1): SpecialFunctionSpec(
        _wrap_scipy("erf"), is_in_libm=True, traits=frozenset([Trait.ERF])
    ),
    (sp.erfc, 1): SpecialFunctionSpec(
        _wrap_scipy("erfc"), is_in_libm=True, traits=frozenset([Trait.ERFC])
    ),
    (sp.erfi, 1): SpecialFunctionSpec(_wrap_scipy("erfi")),
    (sp.erfinv, 1): SpecialFunctionSpec(_wrap_scipy("erfinv")),
    (sp.erfcinv, 1): SpecialFunctionSpec(_wrap_scipy("erfcinv")),
    (sp.erf2, 2): SpecialFunctionSpec(
        lambda s, x, y: np.where(
            x + y > 1,
            s.erfc(x) - s.erfc(y),
            np.where(x + y < -1, s.erfc(-y) - s.erfc(-x), s.erf(y) - s.erf(x)),
        )[()]
    ),
    (sp.erf2inv, 2): SpecialFunctionSpec(lambda s, x, y: s.erfinv(y + s.erf(x))),
    (sp.fresnels, 1): SpecialFunctionSpec(_wrap_scipy("fresnel", 0)),
    (sp.fresnelc, 1): SpecialFunctionSpec(_wrap_scipy("fresnel", 1)),
    # Exponential, logarithmic and trigonometric integrals
    (sp.Ei, 1): SpecialFunctionSpec(_wrap_scipy("expi")),
    (sp.expint, 2): SpecialFunctionSpec(
        lambda s, n, x: s.expn(n.astype(np.int64), x),
        lambda n, x: _is_nonnegative_integer(n) & (x >= 0),
    ),
    (sp.li, 1): SpecialFunctionSpec(lambda s, x: s.expi(np.log(x))),
    (sp.Li, 1): SpecialFunctionSpec(
        lambda s, x: s.expi(np.log(x)) - s.expi(math.log(2)), lambda x: abs(x - 2) > 1e-2
    ),
    (sp.Si, 1): SpecialFunctionSpec(
        _wrap_scipy("sici", 0),
        partials={
            0: lambda x: build_derivative_pair(
                sp.sin(x) / x, sp.hyper([], [3 * _HALF], -(x**2) / 4)
            )
        },
    ),
    (sp.Ci, 1): SpecialFunctionSpec(_restrict_to_nonnegative(_wrap_scipy("sici", 1))),
    (sp.Shi, 1): SpecialFunctionSpec(
        _wrap_scipy("shichi", 0),
        partials={
            0: lambda x: build_derivative_pair(sp.sinh(x) / x, sp.hyper([], [3 * _HALF], x**2 / 4))
        },
    ),
    (sp.Chi, 1): SpecialFunctionSpec(_restrict_to_nonnegative(_wrap_scipy("shichi", 1))),
    # Gamma and related functions
    (sp.gamma, 1): SpecialFunctionSpec(_evaluate_gamma),
    (sp.loggamma, 1): SpecialFunctionSpec(_restrict_to_nonnegative(_wrap_scipy("gammaln"))),
    (sp.polygamma, 2): SpecialFunctionSpec(
        _evaluate_polygamma, lambda n, x: _is_nonnegative_integer(n) & (n < 100)
    ),
    (sp.lowergamma, 2): SpecialFunctionSpec(
        lambda s, a, x: s.gammainc(a, x) * s.gamma(a), _is_in_gamma_domain
    ),
    (sp.uppergamma, 2): SpecialFunctionSpec(
        lambda s, a, x: s.gammaincc(a, x) * s.gamma(a), _is_in_gamma_domain
    ),
    (sp.beta, 2): SpecialFunctionSpec(
        _wrap_scipy("beta"), is_regular=_build_pole_distance_check(sp.beta)
    ),
    (sp.betainc, 4): SpecialFunctionSpec(
        lambda s, a, b, *limits: s.beta(a, b) * _evaluate_incomplete_beta(s, a, b, *limits),
        _is_in_beta_domain,
    ),
    (sp.betainc_regularized, 4): SpecialFunctionSpec(_evaluate_incomplete_beta, _is_in_beta_domain),
    (sp.factorial, 1): SpecialFunctionSpec(lambda s, x: _evaluate_gamma(s, x + 1)),
    (sp.binomial, 2): SpecialFunctionSpec(
        _wrap_scipy("binom"),
        is_regular=_build_pole_distance_check(sp.binomial),
        domain=lambda n, k: (
            _is_nonnegative_integer(n) | _build_pole_distance_check(sp.binomial)(n, k)
        ),
    ),
    (sp.rf, 2): SpecialFunctionSpec(
        _wrap_scipy("poch"),
        is_regular=_build_pole_distance_check(sp.rf),
        partials={
            0: lambda x, k: sp.rf(x, k) * (_build_digamma(x + k) - _build_digamma(x)),
            1: lambda x, k: sp.rf(x, k) * _build_digamma(x + k),
        },
    ),
    (sp.ff, 2): SpecialFunctionSpec(
        lambda s, x, k: s.poch(x - k + 1, k),
        lambda x, k: _is_nonnegative_integer(x) | _build_pole_distance_check(sp.ff)(x, k),
        is_regular=_build_pole_distance_check(sp.ff),
        partials={
            0: lambda x, k: sp.ff(x, k) * (_build_digamma(x + 1) - _build_digamma(x - k + 1)),
            1: lambda x, k: sp.ff(x, k) * _build_digamma(x - k + 1),
        },
    ),
    (sp.catalan, 1): SpecialFunctionSpec(
        lambda s, n: s.binom(2 * n, n) / (n + 1), lambda n: n >= 0
    ),
    (sp.harmonic, 1): SpecialFunctionSpec(
        lambda s, x: s.psi(x + 1) + np.euler_gamma,
        lambda x: abs(x) > 1e-2,
        {0: lambda x: sp.polygamma(1, x + 1)},
    ),
    (sp.harmonic, 2): SpecialFunctionSpec(partials={0: lambda x, m: m * sp.zeta(m + 1, x + 1)}),
    # Zeta functions, the polylogarithm and Lambert W
    (sp.zeta, 1): SpecialFunctionSpec(_wrap_scipy("zeta")),
    (sp.zeta, 2): SpecialFunctionSpec(_wrap_scipy("zeta"), lambda s, a: (s > 1) & (a > 0)),
    (sp.dirichlet_eta, 1): SpecialFunctionSpec(),
    (sp.polylog, 2): SpecialFunctionSpec(
        partials={1: _differentiate_polylog}, is_regular=lambda s, z: abs(z) > 1e-2
    ),
    (sp.LambertW, None): SpecialFunctionSpec(
        _evaluate_lambert_w, _is_far_from_branch_point, {0: _differentiate_lambert_w}
    ),
    # Bessel and Airy functions
    (sp.besselj, 2): SpecialFunctionSpec(_wrap_scipy("jv")),
    (sp.bessely, 2): SpecialFunctionSpec(_wrap_scipy("yv")),
    (sp.besseli, 2): SpecialFunctionSpec(_wrap_scipy("iv")),
    (sp.besselk, 2): SpecialFunctionSpec(_wrap_scipy("kv")),
    (sp.jn, 2): _build_spherical_bessel_spec(sp.jn),
    (sp.yn, 2): _build_spherical_bessel_spec(sp.yn),
    (sp.airyai, 1): SpecialFunctionSpec(_wrap_scipy("airy", 0)),
    (sp.airyaiprime, 1): SpecialFunctionSpec(_wrap_scipy("airy", 1)),
    (sp.airybi, 1): SpecialFunctionSpec(_wrap_scipy("airy", 2)),
    (sp.airybiprime, 1): SpecialFunctionSpec(_wrap_scipy("airy", 3)),
    # Elliptic integrals and hypergeometric functions
    (sp.elliptic_k, 1): SpecialFunctionSpec(
        _wrap_scipy("ellipk"),
        partials={0: _build_elliptic_partial(sp.elliptic_k, sp.pi / 8, 3 * _HALF)},
    ),
    (sp.elliptic_e, 1): SpecialFunctionSpec(
        _wrap_scipy("ellipe"),
        partials={0: _build_elliptic_partial(sp.elliptic_e, -sp.pi / 8, _HALF)},
    ),
    (sp.elliptic_f, 2): SpecialFunctionSpec(
        _wrap_scipy("ellipkinc"), lambda z, m: m < 1, is_regular=_is_regular_elliptic
    ),
    (sp.elliptic_e, 2): SpecialFunctionSpec(
        _wrap_scipy("ellipeinc"), lambda z, m: m < 1, is_regular=_is_regular_elliptic
    ),
    (sp.elliptic_pi, 2): SpecialFunctionSpec(is_regular=_is_regular_elliptic_pi),
    (sp.elliptic_pi, 3): SpecialFunctionSpec(is_regular=_is_regular_elliptic_pi),
    (sp.hyper, None): SpecialFunctionSpec(),
    (sp.meijerg, None): SpecialFunctionSpec(),
    # Orthogonal polynomials
    (sp.legendre, 2): _build_polynomial_spec(
        "eval_legendre", lambda n, x: _lower_degree(sp.gegenbauer, n, 3 * _HALF, x)
    ),
    (sp.chebyshevt, 2): _build_polynomial_spec(
        "eval_chebyt", lambda n, x: n * _lower_degree(sp.chebyshevu, n, x)
    ),
    (sp.chebyshevu, 2): _build_polynomial_spec(
        "eval_chebyu", lambda n, x: 2 * _lower_degree(sp.gegenbauer, n, 2, x)
    ),
    (sp.hermite, 2): _build_polynomial_spec(
        "eval_hermite", lambda n, x: 2 * n * _lower_degree(sp.hermite, n, x)
    ),
    (sp.hermite_prob, 2): _build_polynomial_spec(
        "eval_hermitenorm", lambda n, x: n * _lower_degree(sp.hermite_prob, n, x)
    ),
    (sp.laguerre, 2): _build_polynomial_spec(
        "eval_laguerre", lambda n, x: -_lower_degree(sp.assoc_laguerre, n, 1, x)
    ),
    (sp.assoc_laguerre, 3): _build_polynomial_spec(
        "eval_genlaguerre", lambda n, a, x: -_lower_degree(sp.assoc_laguerre, n, a + 1, x), 3
    ),
    (sp.gegenbauer, 3): _build_polynomial_spec(
        "eval_gegenbauer", lambda n, a, x: 2 * a * _lower_degree(sp.gegenbauer, n, a + 1, x), 3
    ),
    (sp.jacobi, 4): _build_polynomial_spec(
        "eval_jacobi",
        lambda n, a, b, x: (n + a + b + 1) / 2 * _lower_degree(sp.jacobi, n, a + 1, b + 1, x),
        4,
    ),
}

# Keyed by the numbers of upper and lower parameters. SciPy loses digits when those are large.
_HYPERGEOMETRIC: dict[tuple[int, ...], SpecialFunctionSpec] = {
    (0, 1): SpecialFunctionSpec(_wrap_scipy("hyp0f1"), lambda b, z: (b > 0) & (b < 20)),
    (1, 1): SpecialFunctionSpec(_wrap_scipy("hyp1f1"), lambda a, b, z: (b > 0) & (abs(a) + b < 50)),
    (2, 1): SpecialFunctionSpec(
        _wrap_scipy("hyp2f1"),
        lambda a, b, c, z: (c > 0) & (abs(a) + abs(b) + c < 20) & (abs(z) < 0.9),
    ),
}
