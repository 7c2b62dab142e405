"""One sample of each public object, with a function that uses it and returns comparable values.

`python -m tests.stored_objects PATH` writes each sample in the current format, with those values. A
committed file is never written again: it shows that later releases still open that format.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import sympy as sp

import symjac as sj

a, b, t, x, y, m, beta = sp.symbols("a b t x y m beta")
i, n = sp.symbols("i n", integer=True)
u, W = sp.IndexedBase("u", shape=(n,)), sp.MatrixSymbol("W", n, n)
TIMES = np.linspace(0, 2, 8)
DATA = {t: TIMES, y: 3 * np.exp(-TIMES) + 0.05 * np.sin(9 * TIMES)}
ROSENBROCK = sj.Function((1 - x) ** 2 + 100 * (y - x**2) ** 2, [x, y])
RESIDUAL = sj.Function(a * sp.exp(-b * t) - y, [a, b])
MODEL = sj.Function([a * x**2 * y, sp.sin(x) + y], [x, y], name="model")
CUBES = sj.Function(sp.Sum(u[i] ** 3, (i, 0, n - 1)), u)
START = [-1.2, 1]


def build_rules():
    theta, g, rate = sj.EquationRule.point, sj.EquationRule.gradient, sj.EquationRule.rate
    equations = {m: beta * m + g, theta: theta - rate * sp.sign(m)}
    return [
        sj.GradientDescent(1e-3 / (1 + sj.step)),
        sj.AdaptiveDescent(1e-3, 1.5, 0.25),
        sj.Momentum(1e-3, 0.5),
        sj.Nesterov(1e-3, 0.5),
        sj.AdaGrad(0.1, 0.5),
        sj.RMSProp(0.01, 0.5),
        sj.Adam(0.1, 0.5, 0.75),
        sj.EquationRule(equations, 0.01, state={m: 0}, settings={beta: 0.5}, name="Signum"),
        sj.LBFGS(2),
        sj.Newton("dense"),
        sj.Hybrid(),
    ]


def resume_run(sample):
    rule, result = sample
    # The path of a rule that searches may change between releases, but its limit may not.
    maxiter = 3 if isinstance(rule, sj.EquationRule) else None
    return [repr(rule), sj.minimize(ROSENBROCK, None, rule, resume=result, maxiter=maxiter).x]


def resume_fit(sample):
    rule, fit, options = sample
    return [sj.least_squares(fit.model, None, rule, data=fit.data, resume=fit, **options).x]


def read_fit(fit):
    arrays = [fit.x, fit.stderr, fit.residuals, fit.jacobian @ np.eye(2), fit.sigma]
    return [*arrays, fit.history.x, *fit.propagate(a * b), fit.data[y], fit.loss, fit.flags]


def read_attributes(*names):
    return lambda value: [type(value).__name__, *(getattr(value, name) for name in names)]


def evaluate_at(*arguments, **parameters):
    return lambda function: [function(*arguments, **parameters)]


def evaluate_closed_form(expr):
    if expr.has(u):
        return [sj.Function(expr, u)([1, 2])]
    return [sj.Function(expr, W)([[1, 2], [3, 4]])]


def build_samples():
    """Return `{name: (sample, use_sample)}`."""
    compiled, iterates = MODEL.bind(a=3), []
    fit_options = {"data": DATA, "sigma": 1 + TIMES, "loss": "huber", "history": True}
    fit = sj.least_squares(RESIDUAL, [1, 1], callback=iterates.append, **fit_options)
    sparse_fit = sj.least_squares(RESIDUAL, [1, 1], sj.LevenbergMarquardt("sparse"), **fit_options)
    derivation = sj.Function(sp.log(1 + sp.exp(x * y)) + x**2, [x, y]).gradient().explain()
    cubes = sj.vector(u[i] ** 3, (i, 0, n - 1))
    ode_value, ode_jacobian = MODEL.compile().ode(a)
    samples = {
        "function": (MODEL, evaluate_at([1, 2], a=3)),
        "derivative": (MODEL.jacobian([x, a]), evaluate_at([1, 2], a=3)),
        "taylor": (ROSENBROCK.taylor([1, 1], 2), evaluate_at([2, 1])),
        "composition": (ROSENBROCK.compose(MODEL), evaluate_at([1, 2], a=3)),
        "specialization": (CUBES.specialize(n=2), evaluate_at([1, 2])),
        "polynomial": (sj.polynomial([{(1, 2): 3}]), evaluate_at([2, 5])),
        "function_of_vector": (sj.Function(cubes, u), evaluate_at([1, 2])),
        "compiled": (compiled, evaluate_at([1, 2])),
        "compiled_method": (compiled.jacobian, evaluate_at([1, 2])),
        "ode_value": (ode_value, evaluate_at(3.0, np.array([1.0, 2.0]))),
        "ode_jacobian": (ode_jacobian, evaluate_at(3.0, np.array([1.0, 2.0]))),
        "vector": (cubes, evaluate_closed_form),
        "matrix_expression": (2 * CUBES.hessian().expr, evaluate_closed_form),
        "array_expression": (sj.jacobian(W * W, W), evaluate_closed_form),
        "flattened_expression": (
            sj.hessian(sp.Trace(W * W * W) + x * sp.Trace(W), [W, x]),
            evaluate_closed_form,
        ),
        "derivation": (derivation, lambda value: [str(value.result), "softplus" in value.latex()]),
        "derivation_steps": (derivation.steps, lambda steps: [str(step.expr) for step in steps]),
        "fit": (fit, read_fit),
        "sparse_fit": (sparse_fit, read_fit),
        "history": (fit.history, read_attributes("x", "fun", "accepted", "trial", "nit", "names")),
        "iterate": (iterates[0], read_attributes("x", "fun", "jac", "nit", "epoch", "accepted")),
        "estimate": (fit.propagate(1 / b), read_attributes("value", "stderr")),
        "gradient_check": (
            sj.check_gradient(ROSENBROCK, START),
            read_attributes("exact", "numerical"),
        ),
        "native_settings": (
            sj.configure_native()._replace(threads=3, vector_math=False, generic_cpu=True),
            read_attributes("threads", "vector_math", "generic_cpu"),
        ),
        "interrupted": (sj.Interrupted(fit), lambda error: [error.result.nit, error.result.x]),
        "error": (sj.errors.InputError("x0 is empty"), read_attributes("args")),
    }
    for rule in build_rules():
        result = sj.minimize(ROSENBROCK, START, rule, maxiter=3)
        samples[f"run_of_{type(rule).__name__}"] = (rule, result), resume_run
    for rule, options in [
        (sj.LevenbergMarquardt("dense"), {}),
        (sj.Adam(0.1), {"maxiter": 3, "batch_size": 4, "rng": 0}),
    ]:
        unfinished = sj.least_squares(
            RESIDUAL, [1, 1], rule, data=DATA, **{"maxiter": 1, **options}
        )
        samples[f"fit_by_{type(rule).__name__}"] = (rule, unfinished, options), resume_fit
    return samples


if __name__ == "__main__":
    stored = {name: (sample, use(sample)) for name, (sample, use) in build_samples().items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
