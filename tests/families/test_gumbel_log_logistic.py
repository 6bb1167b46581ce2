"""The Gumbel and the LogLogistic, against SciPy and mpmath."""

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
GUMBEL_DATA, LOGISTIC_DATA = RNG.gumbel(size=200), RNG.logistic(size=200)


def fit_gumbel_by_root(x):
    def compute_residual(scale):
        return scale - x.mean() + special.softmax(-x / scale) @ x

    scale = optimize.brentq(compute_residual, 1e-3, 1e4, xtol=1e-15)
    return -scale * (special.logsumexp(-x / scale) - np.log(len(x))), scale


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-60), (-3e60, 1e60)])
def test_gumbel_fit_is_equivariant(offset, unit):
    x = offset + unit * GUMBEL_DATA
    loc, scale = fit_gumbel_by_root((x - offset) / unit)
    fit, standard = ef.fit(ef.Gumbel, x), ef.fit(ef.Gumbel, GUMBEL_DATA)
    assert fit.converged
    assert_allclose(fit.params["loc"], offset + unit * loc, 1e-15, 1e-11 * unit)
    assert_allclose(fit.params["scale"], unit * scale, 1e-11)
    for name in fit.params:
        assert_allclose(fit.stderr[name], unit * standard.stderr[name], 1e-6)


@pytest.mark.parametrize("outlier", [-3e3, 3e3])
def test_gumbel_fit_survives_an_outlier(outlier):
    x = np.append(GUMBEL_DATA[1:], outlier)
    assert_allclose([*ef.fit(ef.Gumbel, x).params.values()], fit_gumbel_by_root(x), 1e-9)


def test_float32_gumbel_fit_keeps_its_digits_at_a_large_offset():
    x = (1e4 + GUMBEL_DATA).astype(np.float32)
    with jax.enable_x64(False):
        params = ef.fit(ef.Gumbel, x).params
    assert_allclose([params["loc"], params["scale"]], fit_gumbel_by_root(x.astype(float)), 2e-7)


def test_gumbel_summaries_merge_far_from_the_origin():
    family, x = ef.Gumbel.given(scale=1.0), 1e6 + GUMBEL_DATA
    masks = [np.arange(200) < 0, np.arange(200) < 50, np.arange(200) >= 50]
    empty, first, second = (ef.summarize(family, x, where=mask) for mask in masks)
    expected = np.log(200) - special.logsumexp(-x)
    assert_allclose(ef.fit(family, empty + first + second).params["loc"], expected, 1e-15)


@pytest.mark.parametrize(("scale", "concentration"), [(2, 3), (1e-80, 0.1), (1e9, 1e6)])
def test_log_logistic_fit_solves_the_score_equations(scale, concentration):
    x = scale * np.exp(LOGISTIC_DATA / concentration)
    fit = ef.fit(ef.LogLogistic, x)
    scale, concentration = (float(fit.params[name]) for name in ("scale", "concentration"))
    z = concentration * np.log(x / scale)
    assert fit.converged
    assert_allclose([np.tanh(z / 2).mean(), (z * np.tanh(z / 2)).mean()], [0, 1], 0, 1e-8)
    assert_allclose(fit.log_likelihood, stats.fisk(concentration, 0, scale).logpdf(x).sum(), 1e-10)


@pytest.mark.parametrize(
    ("fixed", "free"), [("scale", "concentration"), ("concentration", "scale")]
)
def test_one_of_two_shape_parameters_can_be_given(fixed, free):
    x = np.exp(LOGISTIC_DATA)
    joint = ef.fit(ef.LogLogistic, x).params
    fit = ef.fit(ef.LogLogistic.given(**{fixed: joint[fixed]}), x)
    assert list(fit.params) == [free]
    assert_allclose(fit.params[free], joint[free], 1e-11)


@pytest.mark.parametrize("family", [ef.Gumbel, ef.LogLogistic], ids=repr)
def test_constant_data_have_no_estimate(family):
    with pytest.warns(ef.FitWarning):
        assert ef.fit(family, np.full(200, 0.3)).status == ef.Status.NO_MLE


def compute_gumbel_logs(z):
    return -mpmath.exp(-z), mpmath.log(-mpmath.expm1(-mpmath.exp(-z)))


def compute_logistic_logs(z):
    return -mpmath.log1p(mpmath.exp(-z)), -mpmath.log1p(mpmath.exp(z))


@pytest.mark.parametrize(
    ("create_distribution", "x", "compute_logs"),
    [
        (lambda z: ef.Gumbel(-z, 1.0), 0.0, compute_gumbel_logs),
        (lambda z: ef.LogLogistic(jax.numpy.exp(-z / 8), 8.0), 1.0, compute_logistic_logs),
    ],
    ids=["Gumbel", "LogLogistic"],
)
def test_tails_have_accurate_second_derivatives(create_distribution, x, compute_logs):
    def evaluate_logs(z):
        d = create_distribution(z)
        return jax.numpy.stack([d.log_cdf(x), d.log_survival(x)])

    points = np.array([-5.0, -1.0, 0.0, 2.3, 2.31, 12.0, 900.0])
    functions = [evaluate_logs, jax.jacrev(evaluate_logs), jax.hessian(evaluate_logs)]
    actual = jax.jit(jax.vmap(lambda z: [function(z) for function in functions]))(points)
    with mpmath.workdps(120):
        expected = [
            [
                [float(mpmath.diff(lambda z, i=i: compute_logs(z)[i], z, order)) for i in (0, 1)]
                for z in points
            ]
            for order in range(3)
        ]
    assert_allclose(actual[:2], expected[:2], 1e-12, 1e-100)
    assert_allclose(actual[2], expected[2], 1e-12, 1e-15)


def test_log_logistic_moments_are_infinite_beyond_the_concentration():
    d = ef.LogLogistic(2.0, np.array([0.5, 1.0, 2.0]))
    assert_allclose(d.mean(), [np.inf, np.inf, np.pi])
    assert_allclose(d.variance(), np.inf)
    assert_allclose(d.log_prob(0.0), [np.inf, np.log(0.5), -np.inf])


def test_gumbel_moments_are_exact_at_a_large_offset():
    d = ef.Gumbel(1e12, 0.5)
    assert_allclose(d.mean(), 1e12 + 0.5 * np.euler_gamma, 1e-15)
    assert_allclose(d.variance(), np.pi**2 / 24, 1e-14)
    assert_allclose(d.entropy(), np.log(0.5) + np.euler_gamma + 1, 1e-14)


def test_rank_identifies_each_family():
    x = np.stack([8 + GUMBEL_DATA, np.exp(LOGISTIC_DATA)], 1)
    assert list(ef.rank([ef.Gumbel, ef.LogLogistic, ef.Normal], x).best) == [
        "Gumbel",
        "LogLogistic",
    ]
