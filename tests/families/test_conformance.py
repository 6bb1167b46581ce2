"""Every family of the catalogue."""

import functools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from tests.catalogue import CASES

# One family for each code path, for the tests that do not otherwise depend on the family.
REPRESENTATIVES = [
    *("Binomial", "Categorical", "Normal", "Gamma", "Dirichlet", "MultivariateNormal"),
    *("Weibull", "Pareto", "VonMisesFisher", "ComplexNormal", "Wishart"),
]
FAST = ["Categorical", "Gamma", "MultivariateNormal", "Normal", "Poisson"]


def parametrize_families(names):
    marks = {n: [pytest.mark.slow] * (n not in FAST) for n in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in names])


each_name, each_representative = parametrize_families(CASES), parametrize_families(REPRESENTATIVES)
COUNT, RTOL = 20_000, 1e-11
# Where SciPy itself integrates or truncates, to its default tolerance.
INTEGRATED = dict.fromkeys(
    ["GeneralizedInverseGaussian", "VonMises", "Logarithmic", "Levy", "BetaPrime"], 1e-7
)


def compute_oracle_log_prob(oracle, x):
    x = np.asarray(x, np.result_type(x.dtype, float))
    if hasattr(oracle, "alpha"):
        return oracle.logpdf((x / x.sum(1, keepdims=True)).T)
    return oracle.logpmf(x) if hasattr(oracle, "logpmf") else oracle.logpdf(x)


def test_every_family_has_a_case():
    assert {name for name in ef.__all__ if isinstance(getattr(ef, name), ef.Family)} == {
        *CASES,
        "StudentT",
        "MultivariateStudentT",
    }


def get_oracle_moment(oracle, name):
    value = getattr(oracle, name, None)
    return value() if callable(value) else value


@functools.cache
def get_draws(name):
    return CASES[name].create_distribution().sample(jax.random.key(0), COUNT)


@each_name
def test_family_passes_check_family(name):
    ef.testing.check_family(CASES[name].family, CASES[name].create_distribution())


@each_name
def test_density_entropy_and_moments_match_scipy(name):
    d, oracle, x = (
        CASES[name].create_distribution(),
        CASES[name].oracle,
        np.asarray(get_draws(name)),
    )
    assert_allclose(
        np.asarray(d.log_prob(get_draws(name)))[:200],
        compute_oracle_log_prob(oracle, x[:200]),
        RTOL,
        RTOL,
    )
    assert_allclose(d.entropy(), oracle.entropy(), INTEGRATED.get(name, RTOL))
    assert_allclose(d.mean(), get_oracle_moment(oracle, "mean"), RTOL)
    covariance = get_oracle_moment(oracle, "cov")
    variance = get_oracle_moment(oracle, "var") if hasattr(oracle, "var") else np.diag(covariance)
    assert_allclose(d.variance(), variance, INTEGRATED.get(name, RTOL))
    if covariance is not None:
        assert_allclose(d.covariance(), covariance, RTOL, 1e-15)
    elif d.event_shape:
        flat = x.reshape(COUNT, -1)
        scales = np.outer(*[flat.std(0)] * 2)
        assert_allclose(d.covariance().reshape(scales.shape) / scales, np.corrcoef(flat.T), 0, 0.06)


@each_name
def test_fit_recovers_the_sampled_parameters(name):
    family, d, x = CASES[name].family, CASES[name].create_distribution(), get_draws(name)
    fit = ef.fit(family, x)
    assert fit.converged
    assert_allclose(fit.log_likelihood, np.asarray(fit.dist.log_prob(x)).sum(), RTOL)
    for key, estimate in fit.params.items():
        assert np.all(np.abs(np.subtract(estimate, d.params[key])) <= 4.5 * np.abs(fit.stderr[key]))


@parametrize_families(
    [
        *REPRESENTATIVES,
        "NegativeBinomial",
        "Laplace",
        "IsotropicNormal",
        "GeneralizedDirichlet",
        "NormalInverseWishart",
        "ComplexMultivariateNormal",
    ]
)
def test_standard_errors_invert_the_fisher_information(name):
    family = CASES[name].family
    fit = ef.fit(family, get_draws(name))
    covariance, information = (
        np.asarray(fit.covariance),
        COUNT * np.asarray(fit.dist.fisher_information("params")),
    )
    errors = [
        family.spec.parameters[key].encode_value(np.asarray(e)) for key, e in fit.stderr.items()
    ]
    assert_allclose(np.abs(np.concatenate(errors, None)), np.sqrt(np.diag(covariance)), 1e-9, 1e-12)
    if name != "Pareto":  # Its scale is not regular.
        # This form also holds where entries are tied, and both matrices are singular.
        tolerance = 0.05 if family.spec.search else 1e-8  # Observed against expected.
        scale = np.abs(covariance).max()
        assert_allclose(covariance @ information @ covariance, covariance, 0, tolerance * scale)
        rank = np.linalg.matrix_rank(covariance, 1e-10 * scale)
        assert_allclose(fit.aic, 2 * rank - 2 * fit.log_likelihood)


@each_representative
def test_float32_fit_matches_float64(name):
    """With x64 off, draws can be fitted, and results are the float64 ones rounded."""
    case = CASES[name]
    with jax.enable_x64(False):
        x = case.create_distribution(np.float32).sample(jax.random.key(0), COUNT)
        fit = ef.fit(case.family, x)
        assert fit.converged
        results_float32 = jax.tree.map(np.asarray, (fit.params, fit.stderr, fit.log_likelihood))
    fit_float64 = ef.fit(case.family, get_draws(name))
    for actual, expected in zip(
        *map(
            jax.tree.leaves,
            (results_float32, (fit_float64.params, fit_float64.stderr, fit_float64.log_likelihood)),
        ),
        strict=True,
    ):
        assert actual.real.dtype == np.float32
        assert_allclose(actual, expected, 2e-5, 1e-7)


@each_representative
def test_expectation_fisher_inverts_the_natural_one(name):
    d = CASES[name].create_distribution()
    natural, expectation = d.fisher_information(), d.fisher_information("expectation")
    assert_allclose(natural @ expectation @ natural, natural, 1e-9, 1e-11)


@parametrize_families([name for name, case in CASES.items() if case.family.spec.estimable_names])
def test_divergence_is_the_mean_log_ratio(name):
    p, x = CASES[name].create_distribution(), get_draws(name)
    family = p.family.given(**{key: p.params[key] for key in p.family.spec.constants})
    q = family.from_natural(jax.tree.map(lambda eta: 0.8 * np.asarray(eta), p.natural()))
    ratio = np.subtract(p.log_prob(x), q.log_prob(x))
    assert abs(ef.kl_divergence(p, q) - ratio.mean()) < 4.5 * ratio.std() / np.sqrt(len(x))


@each_name
def test_distribution_survives_pickling(name):
    d = CASES[name].create_distribution()
    copy = pickle.loads(pickle.dumps(d))
    assert copy.family == d.family
    for key, value in d.params.items():
        assert_array_equal(copy.params[key], value)
