import numpy as np
import pytest
import sympy as sp
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from scipy import stats

import symjac as sj

x, y, a, b = sp.symbols("x y a b")
QUADRATIC = sj.Function(x**2 + x * y + 10 * y**2 - 5 * x - 3 * y, [x, y])
XS = np.linspace(0, 4, 12)
YS = 2 + 0.7 * XS + 0.2 * np.random.default_rng(0).normal(size=12)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def get_line_data(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_xydata()


def get_contours(ax):
    return next(child for child in ax.get_children() if isinstance(child, ContourSet))


def test_paths_show_iterates_and_rejected_steps(ax):
    run = sj.minimize(QUADRATIC, [-3, -1], sj.AdaptiveDescent(0.2), maxiter=20, history=True)
    assert sj.plot_paths(QUADRATIC, {"mine": run}, ax=ax) is ax
    np.testing.assert_array_equal(get_line_data(ax, "mine"), run.history.x)
    crosses = next(line for line in ax.lines if line.get_marker() == "x").get_xydata()
    np.testing.assert_array_equal(crosses, run.history.trial[~run.history.accepted])
    assert len(crosses)


def test_contour_levels_resolve_narrow_valley(ax):
    f = sj.Function((1 - x) ** 2 + 100 * (y - x**2) ** 2, [x, y])
    sj.plot_paths(f, sj.minimize(f, [-1.2, 1], history=True), ax=ax)
    # f is below 5 along the valley, and near 1000 at the corners of the plot.
    assert (np.array(get_contours(ax).levels) < 5).sum() >= 3


def test_contours_use_loss_over_all_data(ax):
    loss, data = sj.Function((a * x + b - y) ** 2, [a, b]), {x: XS, y: YS}
    sj.plot_paths(loss, sj.minimize(loss, [0, 0], data=data, history=True), data=data, ax=ax)
    a_value, b_value = get_contours(ax).get_paths()[8].vertices[0]
    total = np.sum((a_value * XS + b_value - YS) ** 2)
    assert total == pytest.approx(get_contours(ax).levels[8], rel=0.02)


def test_robust_fit_contours_use_robust_loss(ax):
    f, data = sj.Function(a * x + b - y, [a, b]), {x: XS, y: YS}
    fit = sj.least_squares(f, [0, 0], data=data, sigma=2, loss="cauchy", f_scale=0.3, history=True)
    sj.plot_paths(f, fit, ax=ax)
    a_value, b_value = get_contours(ax).get_paths()[8].vertices[0]
    total = 0.045 * np.log1p(((a_value * XS + b_value - YS) / 0.6) ** 2).sum()
    assert total == pytest.approx(get_contours(ax).levels[8], rel=0.02)


def test_diverging_run_keeps_axis_limits_near_start(ax):
    run = sj.minimize(QUADRATIC, [-3, -1], sj.GradientDescent(0.11), history=True)
    sj.plot_paths(QUADRATIC, run, ax=ax)
    assert np.abs(ax.get_ylim()).max() < 10


def test_diverging_run_does_not_set_axis_scale(ax):
    f = sj.Function(x**4 - 3 * x**2 + x, x)
    runs = [sj.minimize(f, 2.0, sj.GradientDescent(lr), history=True) for lr in (0.01, 0.3)]
    sj.plot_paths(f, runs, {"_mine": runs[0]}, ax=ax)
    assert np.abs(ax.get_xlim()).max() < 10
    labels = [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert labels == ["GradientDescent", "GradientDescent (2)", "_mine"]

    ax.clear()
    runs = [
        sj.minimize(QUADRATIC, [3, 1], sj.GradientDescent(lr), history=True) for lr in (0.08, 0.11)
    ]
    sj.plot_convergence(runs, ax=ax)
    assert ax.get_ylim()[0] < 1e-12 and 100 < ax.get_ylim()[1] < 1e6
    assert ax.get_xlim()[1] < 1.2 * runs[0].nit < runs[1].nit


def test_options_accept_any_numeric_type(ax):
    run = sj.minimize(QUADRATIC, [-3, -1], history=True)
    sj.plot_paths(QUADRATIC, run, xlim=np.array([-4, 4]), levels=[3, sp.S.Half], ax=ax)
    assert ax.get_xlim() == (-4, 4) and list(get_contours(ax).levels) == [0.5, 3]
    assert sj.plot_paths(QUADRATIC, run, variables=y, ax=ax).get_xlabel() == "$y$"
    sj.plot_convergence({"gap": run}, minimum=sp.Rational(-244, 39), ax=ax)
    assert get_line_data(ax, "gap")[0, 1] == pytest.approx(40 + 244 / 39)
    for name, value in [("xlim", 3), ("ylim", (1, 1)), ("levels", 0), ("levels", "ab")]:
        with pytest.raises(sj.SymjacError, match=name):
            sj.plot_paths(QUADRATIC, run, ax=ax, **{name: value})


def test_paths_for_one_variable_and_selected_pair(ax):
    f = sj.Function(x**4 - x, x)
    run = sj.minimize(f, 2.0, history=True)
    np.testing.assert_allclose(
        get_line_data(sj.plot_paths(f, run, ax=ax), run.rule)[:, 1], run.history.fun
    )
    dollar_symbol = sp.Symbol("cost$")
    f = sj.Function(
        (x - 1) ** 2 + (y - dollar_symbol) ** 2 + dollar_symbol**2, [x, y, dollar_symbol]
    )
    run = sj.minimize(f, [3, 2, 1], history=True)
    sj.plot_paths(f, {"slice": run}, variables=[dollar_symbol, "x"], ax=ax)
    np.testing.assert_array_equal(get_line_data(ax, "slice"), run.history.x[:, [2, 0]])


def test_convergence_plots_gap_to_minimum(ax):
    run = sj.minimize(QUADRATIC, [-3, -1], sj.GradientDescent(0.085), history=True)
    assert sj.plot_convergence(run, ax=ax) is ax
    assert ax.get_yscale() == "log"
    gaps = get_line_data(ax, "GradientDescent")[:20, 1]
    np.testing.assert_allclose(gaps, run.history.fun[:20] + 244 / 39)


def test_sparsity_plot_matches_pattern(ax):
    n, i = sp.symbols("n i", integer=True)
    w = sp.IndexedBase("w", shape=(n,))
    f = sj.Function(sp.Sum((w[i + 1] - w[i] ** 2) ** 2, (i, 0, n - 2)), w)
    assert sj.plot_sparsity(f.hessian(), n=6, ax=ax) is ax
    band = np.abs(np.subtract.outer(range(6), range(6))) <= 1
    np.testing.assert_array_equal(ax.images[-1].get_array(), band)
    sj.plot_sparsity(sj.Function([x * y, sp.sin(y), a], [x, y]), ax=ax)
    np.testing.assert_array_equal(ax.images[-1].get_array(), [[1, 1], [0, 1], [0, 0]])
    sj.plot_sparsity(f.compile().sparse_hessian(np.full(5000, 2.0)), ax=ax)
    assert np.diag(ax.images[-1].get_array()).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_linear_fit_confidence_band_matches_closed_form(ax, sign):
    residual = sj.Function(sign * (a + b * x - y), [a, b])
    assert sj.plot_fit(sj.least_squares(residual, [0, 0], data={y: YS, x: XS}), ax=ax) is ax
    line = np.polynomial.Polynomial.fit(XS, YS, 1)
    grid, curve = get_line_data(ax, "fit").T
    np.testing.assert_allclose(curve, line(grid))
    noise = np.sqrt(np.sum((YS - line(XS)) ** 2) / 10)
    band_x, band_y = ax.collections[-1].get_paths()[0].vertices.T
    leverage = 1 / 12 + (band_x - XS.mean()) ** 2 / np.sum((XS - XS.mean()) ** 2)
    half_width = stats.t.ppf(0.975, 10) * noise * np.sqrt(leverage)
    np.testing.assert_allclose(np.abs(band_y - line(band_x)), half_width, rtol=1e-6)
    np.testing.assert_allclose(ax.figure.axes[1].lines[-1].get_ydata(), YS - line(XS))


def test_fit_curve_inverts_transformed_response(ax):
    fit = sj.least_squares(sj.Function(a + b * x - sp.log(y), [a, b]), [0, 0], data={x: XS, y: YS})
    grid, curve = get_line_data(sj.plot_fit(fit, ax=ax), "fit").T
    np.testing.assert_allclose(curve, np.exp(fit.x[0] + fit.x[1] * grid))


def test_fit_with_two_predictors_is_plotted_at_data_rows(ax):
    u = sp.Symbol("u")
    data = {x: XS, u: np.cos(XS), y: YS}
    fit = sj.least_squares(sj.Function(a * u + b * x - y, [a, b]), [0, 0], data=data)
    fitted = sj.plot_fit(fit, x=x, ax=ax).containers[-1].lines[0].get_ydata()
    np.testing.assert_allclose(np.array(fitted, float), fit.x[0] * np.cos(XS) + fit.x[1] * XS)


def test_invalid_arguments_raise():
    run = sj.minimize(QUADRATIC, [0, 0])
    for call, message in [
        (lambda: sj.plot_paths(QUADRATIC, run), "history=True"),
        (lambda: sj.plot_paths(run), "Function first"),
        (lambda: sj.plot_convergence([]), "nothing to plot"),
        (lambda: sj.plot_sparsity(x), "Function or a matrix"),
        (lambda: sj.plot_fit(run), "least_squares"),
        (lambda: sj.plot_fit(sj.least_squares(sj.Function([x - 1, x], x), 0)), "data="),
    ]:
        with pytest.raises(sj.SymjacError, match=message):
            call()
