"""Small inputs that are hard to differentiate or to evaluate in float64.

The expected values are model-written: computed with mpmath at 60 digits, or model-derived at kinks.
"""

from typing import NamedTuple

import numpy as np
import pytest
import sympy as sp
from sympy.codegen.cfunctions import Cbrt

import symjac as sj

pytestmark = pytest.mark.filterwarnings("error")

x, y, t, rate = sp.symbols("x y t rate")
u, v, w, x0, x1, x2, named_sign = sp.symbols("u v w x0 x1 x2 sign", real=True)
keyword, latex_name, named_pi, braced, unbraced = map(
    sp.Symbol, ["lambda", r"\dot{\theta}_1", "pi", "x_{1}", "x_1"]
)
dummy_1, dummy_2 = sp.Dummy("d"), sp.Dummy("d")
i = sp.Symbol("i", integer=True)
p, q = sp.IndexedBase("p"), sp.Function("q")(t)
column, M = sp.MatrixSymbol("c", 2, 1), sp.MatrixSymbol("M", 2, 2)
radius = sp.sqrt(u**2 + v**2)


class Case(NamedTuple):
    """`outputs` is a list of expressions, or a function that builds one that is costly to build."""

    outputs: object
    point: list
    value: list
    jacobian: list
    hessian: list | None = None
    variables: tuple | list = (x, y)
    parameters: dict | None = None
    rtol: float = 1e-12
    allows_nan: bool = False


def iterate_logistic_map(step_count):
    state = x
    for _ in range(step_count):
        state = y * state * (1 - state) + sp.sin(state) / 10
    return state


CASES = {
    # Constant entries in a batch.
    "constant_jacobian_entry_in_batch": Case(
        [3 * x + y**2, x * y],
        point=[[1.0, 2.0], [0.5, -1.0], [-2.0, 4.0]],
        value=[[7.0, 2.0], [2.5, -0.5], [10.0, -8.0]],
        jacobian=[[[3.0, 4.0], [2.0, 1.0]], [[3.0, -2.0], [-1.0, 0.5]], [[3.0, 8.0], [4.0, -2.0]]],
    ),
    "constant_output_in_batch": Case(
        [sp.Integer(7), sp.sin(x) * y],
        point=[[0.3, 2.0], [1.1, -1.0], [2.0, 0.5]],
        value=[[7.0, 0.5910404133226791], [7.0, -0.8912073600614354], [7.0, 0.45464871341284085]],
        jacobian=[
            [[0.0, 0.0], [1.910672978251212, 0.29552020666133955]],
            [[0.0, 0.0], [-0.4535961214255773, 0.8912073600614354]],
            [[0.0, 0.0], [-0.2080734182735712, 0.9092974268256817]],
        ],
    ),
    # Subexpressions that SymPy treats as complex.
    "abs_without_real_assumption": Case(
        [sp.Abs(x - 2 * y), x * sp.Abs(x)],
        point=[-1.5, 0.25],
        value=[2.0, -2.25],
        jacobian=[[-1.0, 2.0], [3.0, 0.0]],
    ),
    "real_and_imaginary_parts": Case(
        [sp.re((x + sp.I * y) ** 2), sp.im((x + sp.I * y) ** 2)],
        point=[1.5, -0.5],
        value=[2.0, -1.5],
        jacobian=[[3.0, 1.0], [-1.0, 3.0]],
    ),
    "abs_containing_sqrt": Case(
        [sp.Abs(sp.sqrt(u) - v)],
        point=[4.0, 3.0],
        variables=[u, v],
        value=[1.0],
        jacobian=[[-0.25, 1.0]],
    ),
    "abs_containing_variable_exponent": Case(
        [sp.Abs(u**v - 3)],
        point=[2.0, 0.5],
        variables=[u, v],
        value=[1.5857864376269049],
        jacobian=[[-0.3535533905932738, -0.9802581434685472]],
    ),
    "cubed_abs_at_root": Case(
        [sp.Abs(u / v - 1) ** 3],
        point=[2.0, 2.0],
        variables=[u, v],
        value=[0.0],
        jacobian=[[0.0, 0.0]],
    ),
    # Nonsmooth functions. At a kink, the convention is the mean of the active branches.
    "sign_times_variable": Case(
        [v * sp.sign(u) + u**2],
        point=[-2.0, 3.0],
        variables=[u, v],
        value=[1.0],
        jacobian=[[-4.0, -1.0]],
    ),
    "squared_hinge_loss": Case(
        [sp.Max(0, 1 - u * v) ** 2],
        point=[0.5, 0.25],
        variables=[u, v],
        value=[0.765625],
        jacobian=[[-0.4375, -0.875]],
        hessian=[[0.125, -1.5], [-1.5, 0.5]],
    ),
    "clamp_in_batch": Case(
        [sp.Min(sp.Max(u * v, -1), 1)],
        point=[[0.5, 0.5], [3.0, 2.0], [-3.0, 2.0]],
        variables=[u, v],
        value=[[0.25], [1.0], [-1.0]],
        jacobian=[[[0.5, 0.5]], [[0.0, 0.0]], [[0.0, 0.0]]],
    ),
    "max_of_three_equal_operands": Case(
        [sp.Max(u, v, w)],
        point=[1.0, 1.0, 1.0],
        variables=[u, v, w],
        value=[1.0],
        jacobian=[[0.3333333333333333, 0.3333333333333333, 0.3333333333333333]],
    ),
    "abs_and_relu_at_zero": Case(
        [sp.Abs(u), sp.Max(0, v)],
        point=[0.0, 0.0],
        variables=[u, v],
        value=[0.0, 0.0],
        jacobian=[[0.0, 0.0], [0.0, 0.5]],
    ),
    "min_of_three_equal_operands": Case(
        [sp.Min(u + v, 2 * u, 2 * v)],
        point=[1.0, 1.0],
        variables=[u, v],
        value=[2.0],
        jacobian=[[1.0, 1.0]],
    ),
    "floor_and_ceiling": Case(
        [v * (u - sp.floor(u)), sp.ceiling(v) * u],
        point=[2.25, -1.5],
        variables=[u, v],
        value=[-0.375, -2.25],
        jacobian=[[-1.5, 0.25], [-1.0, 0.0]],
    ),
    "mod_by_variable": Case(
        [-2 * sp.Mod(u, v)],
        point=[-7.5, 2.0],
        variables=[u, v],
        value=[-1.0],
        jacobian=[[-2.0, -8.0]],
    ),
    "inactive_branch_outside_domain": Case(
        [sp.Piecewise((v * u * sp.log(u), u > 0), (v * u, True))],
        point=[-2.0, 3.0],
        variables=[u, v],
        value=[-6.0],
        jacobian=[[3.0, -2.0]],
    ),
    "huber_loss_in_batch": Case(
        [sp.Piecewise(((u - v) ** 2 / 2, sp.Abs(u - v) <= 1), (sp.Abs(u - v) - sp.S.Half, True))],
        point=[[0.25, 0.0], [4.0, 1.0], [-3.0, 1.0]],
        variables=[u, v],
        value=[[0.03125], [2.5], [3.5]],
        jacobian=[[[0.25, -0.25]], [[1.0, -1.0]], [[-1.0, 1.0]]],
    ),
    # Singular intermediate values.
    "zero_base_with_variable_exponent": Case(
        [x**y], point=[0.0, 2.0], value=[0.0], jacobian=[[0.0, 0.0]]
    ),
    "zero_quotient_with_fractional_exponent": Case(
        [sp.exp(-((x / y) ** sp.Rational(3, 2)))],
        point=[0.0, 2.0],
        value=[1.0],
        jacobian=[[0.0, 0.0]],
    ),
    "cubed_norm_of_zero": Case(
        [radius**3], point=[0.0, 0.0], variables=[u, v], value=[0.0], jacobian=[[0.0, 0.0]]
    ),
    "norm_of_zero": Case(
        [radius], point=[0.0, 0.0], variables=[u, v], value=[0.0], jacobian=[[0.0, 0.0]]
    ),
    "matern_kernel_at_zero_distance": Case(
        [(1 + radius) * sp.exp(-radius)],
        point=[0.0, 0.0],
        variables=[u, v],
        value=[1.0],
        jacobian=[[0.0, 0.0]],
    ),
    "sinc_of_small_argument": Case(
        [sp.sinc(u * v)],
        point=[1e-08, 2.0],
        variables=[u, v],
        value=[0.9999999999999999],
        jacobian=[[-1.3333333333333334e-08, -6.666666666666667e-17]],
        rtol=1e-09,
    ),
    # Overflow and cancellation.
    "sigmoid_underflow": Case(
        [1 / (1 + sp.exp(-x * y))], point=[-400.0, 2.0], value=[0.0], jacobian=[[0.0, 0.0]]
    ),
    "softplus_overflow": Case(
        [sp.log(1 + sp.exp(x - y))], point=[900.0, 100.0], value=[800.0], jacobian=[[1.0, -1.0]]
    ),
    "softmax_underflow": Case(
        [sp.exp(x) / (sp.exp(x) + sp.exp(y))],
        point=[-800.0, -801.0],
        value=[0.7310585786300049],
        jacobian=[[0.19661193324148185, -0.19661193324148185]],
    ),
    "log_cosh_overflow": Case(
        [sp.log(sp.cosh(x - y))],
        point=[800.0, 1.0],
        value=[798.3068528194401],
        jacobian=[[1.0, -1.0]],
    ),
    "saturated_tanh_derivative": Case(
        [y * sp.tanh(x)],
        point=[20.0, 2.0],
        value=[2.0],
        jacobian=[[3.398683404233271e-17, 1.0]],
        rtol=1e-09,
    ),
    # Integers beyond int64, and constants that need all 17 digits.
    "large_integer_coefficient": Case(
        [10**20 * x + y, x * y],
        point=[2.0, 3.0],
        value=[2e20, 6.0],
        jacobian=[[1e20, 1.0], [3.0, 2.0]],
    ),
    "large_integer_base": Case(
        [sp.Integer(10**20) ** x * y],
        point=[0.1, 2.0],
        value=[200.00000000000006],
        jacobian=[[9210.340371976185, 100.00000000000003]],
    ),
    "integer_point": Case([x**5 * y], point=[100000, 3], value=[3e25], jacobian=[[1.5e21, 1e25]]),
    "integer_batch": Case(
        [(x * y) ** 2],
        point=[[100000, 100000], [3, 4]],
        value=[[1e20], [144.0]],
        jacobian=[[[2000000000000000.0, 2000000000000000.0]], [[96.0, 72.0]]],
    ),
    "full_precision_constant": Case(
        [(x - 1700000000.1234567) * y],
        point=[1700000000.125, 2.0],
        value=[0.003086566925048828],
        jacobian=[[2.0, 0.001543283462524414]],
    ),
    # Special functions, some of which SymPy prints without parentheses.
    "erf_in_batch": Case(
        [sp.erf(x * y)],
        point=[[0.5, 1.0], [-1.0, 0.25], [2.0, 0.1]],
        value=[[0.5204998778130465], [-0.27632639016823696], [0.22270258921047847]],
        jacobian=[
            [[0.8787825789354448, 0.4393912894677224]],
            [[0.26500353234402857, -1.0600141293761143]],
            [[0.10841347871048632, 2.1682695742097264]],
        ],
    ),
    "bessel_functions": Case(
        [sp.besselj(0, x * y), sp.besseli(1, x)],
        point=[1.5, 2.0],
        value=[-0.26005195490193345, 0.9816664285779075],
        jacobian=[[-0.678117917051873, -0.5085884377889047], [0.9922789040542858, 0.0]],
    ),
    "lambert_w_of_zero": Case(
        [y * sp.LambertW(x)], point=[0.0, 2.0], value=[0.0], jacobian=[[2.0, 0.0]]
    ),
    "factorial_of_negative_fraction": Case(
        [y * sp.factorial(x)],
        point=[-0.5, 2.0],
        value=[3.544907701811032],
        jacobian=[[-6.960461813826524, 1.772453850905516]],
    ),
    "binomial_in_denominator": Case(
        [x / sp.binomial(x + 3, y)],
        point=[2.0, 2.0],
        value=[0.2],
        jacobian=[[0.01, -0.06666666666666667]],
    ),
    "harmonic_in_product": Case(
        [y * sp.harmonic(x)],
        point=[2.5, 3.0],
        value=[5.041116916640328],
        jacobian=[[0.9910732683007046, 1.680372305546776]],
    ),
    "sech_in_denominator": Case(
        [y / sp.sech(x), sp.coth(x) ** 2],
        point=[0.7, 2.0],
        value=[2.510338011261886, 2.7377727576661695],
        jacobian=[[1.517167403679067, 1.255169005630943], [-5.750712805885687, 0.0]],
    ),
    "real_root_of_negative": Case(
        [v * sp.real_root(u, 3)],
        point=[-8.0, 3.0],
        variables=[u, v],
        value=[-6.0],
        jacobian=[[0.25, -2.0]],
    ),
    "c_cube_root_of_negative": Case(
        [v * Cbrt(u)],
        point=[-27.0, 2.0],
        variables=[u, v],
        value=[-6.0],
        jacobian=[[0.07407407407407407, -3.0]],
    ),
    "atan2_of_negative_operands": Case(
        [sp.atan2(y, x)],
        point=[-3.0, -4.0],
        value=[-2.214297435588181],
        jacobian=[[0.16, -0.12]],
        hessian=[[0.0384, 0.0112], [0.0112, -0.0384]],
    ),
    # Symbol names that could collide in generated code.
    "keyword_and_latex_names": Case(
        [keyword * sp.sin(latex_name)],
        point=[2.0, 0.5],
        variables=[keyword, latex_name],
        value=[0.958851077208406],
        jacobian=[[0.479425538604203, 1.7551651237807455]],
    ),
    "symbol_named_pi": Case(
        [named_pi * sp.sin(sp.pi * y)],
        point=[0.3, 0.25],
        variables=[named_pi, y],
        value=[0.21213203435596426],
        jacobian=[[0.7071067811865476, 0.666432440723755]],
    ),
    "symbol_named_sign": Case(
        [named_sign * sp.Abs(v)],
        point=[-1.0, -2.0],
        variables=[named_sign, v],
        value=[-2.0],
        jacobian=[[2.0, 1.0]],
    ),
    "names_differing_by_braces": Case(
        [braced - 2 * unbraced**2],
        point=[1.0, 3.0],
        variables=[braced, unbraced],
        value=[-17.0],
        jacobian=[[1.0, -12.0]],
    ),
    "names_of_cse_temporaries": Case(
        [sp.sin(x0 + x1) ** 2 + sp.cos(x0 + x1), x2 * (x0 + x1)],
        point=[0.3, 0.4, 2.0],
        variables=[x0, x1, x2],
        value=[1.179858615834368, 1.4],
        jacobian=[[0.3412320427507691, 0.3412320427507691, 0.0], [2.0, 2.0, 0.7000000000000001]],
    ),
    "dummies_with_equal_names": Case(
        [dummy_1 * dummy_2**2],
        point=[2.0, 3.0],
        variables=[dummy_1, dummy_2],
        value=[18.0],
        jacobian=[[9.0, 12.0]],
    ),
    # Variables that are not plain symbols, sums, and unevaluated nodes.
    "function_and_its_derivative": Case(
        [q.diff(t) ** 2 * sp.cos(q), q * q.diff(t)],
        point=[0.5, 2.0],
        variables=[q, q.diff(t)],
        value=[3.510330247561491, 1.0],
        jacobian=[[-1.917702154416812, 3.510330247561491], [2.0, 0.5]],
    ),
    "function_and_its_argument": Case(
        [t * q**2], point=[2.0, 3.0], variables=[t, q], value=[18.0], jacobian=[[9.0, 12.0]]
    ),
    "indexed_entries": Case(
        [p[0] * p[1] + sp.sin(p[2])],
        point=[1.0, 2.0, 0.5],
        variables=[p[0], p[1], p[2]],
        value=[2.479425538604203],
        jacobian=[[2.0, 1.0, 0.8775825618903728]],
    ),
    "sum_over_adjacent_entries": Case(
        [sp.Sum((p[i + 1] - p[i] ** 2) ** 2, (i, 0, 1))],
        point=[1.0, 3.0, 0.5],
        variables=[p[0], p[1], p[2]],
        value=[76.25],
        jacobian=[[-8.0, 106.0, -17.0]],
    ),
    "common_subexpression_with_bound_index": Case(
        [sp.Sum(sp.sin(i * x) ** 2 + y * sp.sin(i * x), (i, 1, 4))],
        point=[0.3, 2.0],
        value=[7.039508571726159],
        jacobian=[[19.892653543495978, 2.5755286756510847]],
    ),
    "quadratic_form_by_entries": Case(
        [(column.T * sp.ImmutableMatrix([[2, 1], [0, 3]]) * column)[0, 0]],
        point=[1.0, -2.0],
        variables=[column[0, 0], column[1, 0]],
        value=[12.0],
        jacobian=[[2.0, -11.0]],
    ),
    "determinant_by_entries": Case(
        [sp.Determinant(M)],
        point=[1.0, 2.0, 3.0, 5.0],
        variables=[M[0, 0], M[0, 1], M[1, 0], M[1, 1]],
        value=[-1.0],
        jacobian=[[5.0, -3.0, -2.0, 1.0]],
    ),
    "derivative_node": Case(
        [sp.Derivative(sp.sin(x * y), x)],
        point=[0.5, 2.0],
        value=[1.0806046117362795],
        jacobian=[[-3.365883939231586, -0.3011686789397568]],
    ),
    "unevaluated_expr_node": Case(
        [y * sp.UnevaluatedExpr(x + 1)], point=[0.5, 2.0], value=[3.0], jacobian=[[2.0, 1.5]]
    ),
    # Large expressions.
    "sum_of_3200_powers": Case(
        lambda: [sp.Add(*(x**exponent for exponent in range(1, 3201)))],
        point=[0.999],
        variables=[x],
        value=[958.3437038360831],
        jacobian=[[829072.6287402916]],
        rtol=1e-10,
    ),
    "exponentially_large_tree": Case(
        lambda: [iterate_logistic_map(24)],
        point=[0.3, 2.75],
        value=[0.6715028011966325],
        jacobian=[[-0.018616362620000583, 0.15566258783393985]],
        rtol=1e-08,
    ),
    # Zero times infinity in the chain rule.
    "zero_parameter_under_variable_exponent": Case(
        [sp.exp(-((t / x) ** y))],
        point=[2.0, 0.5],
        parameters={"t": 0.0},
        value=[1.0],
        jacobian=[[0.0, 0.0]],
    ),
    "cosine_of_sqrt_of_zero": Case(
        [sp.cos(sp.sqrt(x))],
        point=[0.0],
        variables=[x],
        value=[1.0],
        jacobian=[[-0.5]],
        allows_nan=True,
    ),
}
INVALID_CASES = [
    pytest.param(
        [x**3], [sp.Symbol("x", real=True)], [2.0], "x", id="equal_names_with_different_assumptions"
    ),
    pytest.param(
        [sp.Symbol("stiffness") * x**2 + y], [x, y], [1.0, 2.0], "stiffness", id="unbound_parameter"
    ),
    pytest.param([rate**2 * y], [rate, y, rate], [1.0, 2.0, 3.0], "rate", id="repeated_variable"),
    pytest.param([sp.exp(sp.I * x) * y], [x, y], [1.0, 2.0], "complex", id="complex_output"),
]


@pytest.mark.parametrize("name", CASES)
def test_value_and_derivatives(backend, name):
    case = CASES[name]
    outputs = case.outputs() if callable(case.outputs) else case.outputs
    compiled = sj.Function(outputs, case.variables).compile(backend).bind(case.parameters)
    methods = {"value": compiled, "jacobian": compiled.jacobian, "hessian": compiled.hessian}
    for method_name, method in methods.items():
        if getattr(case, method_name) is None:
            continue
        actual, expected = method(case.point), np.array(getattr(case, method_name))
        assert (actual.shape, actual.dtype) == (expected.shape, np.float64)
        tolerance = case.rtol * np.where(expected == 0, 1, abs(expected))
        is_accepted = (abs(actual - expected) <= tolerance) | (np.isnan(actual) & case.allows_nan)
        assert is_accepted.all(), f"{method_name} is {actual}, expected {expected}"


@pytest.mark.parametrize(("outputs", "variables", "point", "message"), INVALID_CASES)
def test_invalid_definition_raises(backend, outputs, variables, point, message):
    with pytest.raises(sj.SymjacError, match=message):
        sj.Function(outputs, variables).compile(backend)(point)
