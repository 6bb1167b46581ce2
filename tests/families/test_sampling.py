import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from tests import oracles

KEY = jax.random.key(1)


def assert_follows(draws, oracle):
    """Run a chi-squared test on bins of about equal probability."""
    bin_edges = np.unique(oracle.ppf(np.linspace(0, 1, 21)[1:-1]))
    bin_edges = bin_edges[oracle.sf(bin_edges) > 1e-12]
    expected = np.diff([0, *oracle.cdf(bin_edges), 1]) * len(draws)
    observed = np.bincount(np.searchsorted(bin_edges, draws), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > 1e-4


COUNT = 100_000
# SciPy's reference, and then each parameter's values. Each column is one distribution.
EXTREMES = {
    "Poisson": (stats.poisson, [0.01, 3, 9.9, 10, 40, 1e6, 1e8]),
    "Binomial": (stats.binom, [5, 20, 25, 1000, 10**9, 10**9], [0.9, 0.49, 0.4, 0.3, 2e-8, 0.5]),
    "Gamma": (
        lambda a, b: stats.gamma(a, scale=1 / b),
        [0.06, 0.5, 1, 3, 1e8],
        [1, 1e-9, 1e9, 2, 1],
    ),
    "Beta": (stats.beta, [0.1, 1, 1e6, 1e-1], [0.5, 1, 1e6, 1e8]),
    "NegativeBinomial": (lambda m, r: stats.nbinom(r, r / (r + m)), [0.1, 30, 1e6], [5, 0.05, 1e3]),
    "Logarithmic": (stats.logser, [0.01, 0.5, 0.999]),
    "InverseGaussian": (lambda m, c: stats.invgauss(m / c, scale=c), [1e4, 1, 1], [1, 1, 1e4]),
    "GeneralizedInverseGaussian": (
        lambda p, a, b: stats.geninvgauss(p, 2 * np.sqrt(a * b), scale=np.sqrt(b / a)),
        *([0, -3, 20], [0.01, 1, 50], [0.01, 1e-3, 50]),
    ),
    "ConwayMaxwellPoisson": (
        lambda r, v: oracles.build_conway(r, v, 5000),
        [0.9, 5, 1e6, 8],
        [0, 2, 3, 0.3],
    ),
    "VonMises": (lambda m, k: stats.vonmises(k, m), [0, 7, -1], [1e-3, 2, 1e7]),
}
FLOAT32_FAMILIES = ["Poisson", "Binomial", "InverseGaussian"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "float_type"),
    [(n, np.float64) for n in EXTREMES] + [(n, np.float32) for n in FLOAT32_FAMILIES],
)
def test_draws_follow_the_distribution_at_extreme_parameters(name, float_type):
    create_reference, *params = EXTREMES[name]
    params = [np.array(p, float_type) for p in params]
    with jax.enable_x64(float_type is np.float64):
        draws = np.asarray(getattr(ef, name)(*params).sample(KEY, COUNT))
    for column, *values in zip(draws.T, *params, strict=True):
        assert_follows(column, create_reference(*map(float, values)))


def test_counts_keep_their_variance_where_their_logs_cancel():
    for d in (ef.Poisson(1e15), ef.Binomial(4e15, 0.5)):
        z = (np.asarray(d.sample(KEY, COUNT)) - np.asarray(d.mean())) / np.sqrt(1e15)
        assert_follows(z, stats.norm())


@pytest.mark.parametrize(("size", "kappa"), [(2, 1.0), (3, 0.0), (3, 1e9), (1000, 300.0)])
def test_von_mises_fisher_angles_follow_their_density(size, kappa):
    pole = np.ones(size) / np.sqrt(size)
    x = np.asarray(ef.VonMisesFisher(pole, kappa).sample(KEY, 10_000))
    assert_allclose(np.linalg.norm(x, axis=1), 1, 1e-12)
    angles = 2 * np.arcsin(np.linalg.norm(x - pole, axis=1) / 2)
    grid = np.linspace(0, min(np.pi, 8 * np.sqrt(size / (kappa + 1e-9))), 100_001)[1:-1]
    masses = special.softmax((size - 2) * np.log(np.sin(grid)) - 2 * kappa * np.sin(grid / 2) ** 2)
    assert stats.kstest(angles, lambda a: np.interp(a, grid, masses.cumsum())).pvalue > 1e-4


def test_draws_are_independent_across_positions_and_keys():
    keys = jax.vmap(jax.random.key)(jnp.arange(300))
    z = np.asarray(jax.vmap(lambda key: ef.Normal(0.0, 1.0).sample(key, 300))(keys))
    for first, second in ((z[1:], z[:-1]), (z[:, 1:], z[:, :-1]), (z[1:, :-1], z[:-1, 1:])):
        assert abs(np.mean(first * second)) < 4.5 / np.sqrt(first.size)
    assert len(np.unique(z)) == z.size


@pytest.mark.slow
@pytest.mark.parametrize(
    "d",
    [
        lambda: ef.Gamma(1e-3, 1.0),
        lambda: ef.Beta(1e-2, 1e-2),
        lambda: ef.Dirichlet([1e-3] * 3),
        lambda: ef.InverseGamma(1e-3, 1.0),
        lambda: ef.Wishart(1.05, np.eye(2, dtype=np.float32)),
    ],
    ids=["Gamma", "Beta", "Dirichlet", "InverseGamma", "Wishart"],
)
def test_draws_clamped_to_float32_are_valid_data_and_are_flagged(d):
    with jax.enable_x64(False), pytest.warns(ef.FitWarning):
        fit = ef.fit(d().family, d().sample(KEY, 1000))
    assert fit.status == ef.Status.NOT_CONVERGED
    assert all(np.isfinite(value).all() for value in fit.params.values())


@pytest.mark.slow
def test_draws_that_round_onto_a_moving_boundary_can_be_fitted():
    with jax.enable_x64(False):
        dist = ef.Levy(1e3, 1e-6)
        assert ef.fit(dist.family, dist.sample(KEY, 1000)).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create", "moment", "expected"),
    [
        (lambda a: ef.Gamma(a / 4, 2.0), jnp.square, 1 / 8),
        (lambda a: ef.Beta(a, 1.0), jnp.asarray, 1 / 9),
        (lambda a: ef.InverseGaussian(1.0, a), jnp.square, -1 / 4),
        (lambda a: ef.VonMisesFisher([1, 0, 0], a), lambda x: x[:, 0], 1 / 4 - np.sinh(2) ** -2),
        (lambda a: ef.GeneralizedInverseGaussian(a, 1.0, 0.0), jnp.log, special.polygamma(1, 2)),
        (lambda a: ef.Wishart(a, np.eye(2)), lambda x: x[:, 1, 1], 1.0),
    ],
    ids=["Gamma", "Beta", "InverseGaussian", "VonMisesFisher", "GIG", "Wishart"],
)
def test_draws_carry_gradients(create, moment, expected):
    gradient = jax.jit(jax.grad(lambda a: moment(create(a).sample(KEY, 50_000)).mean()))
    assert_allclose(gradient(2.0), expected, 0.03)


@pytest.mark.slow
def test_draws_carry_second_derivatives_in_float32():
    with jax.enable_x64(False):
        second_derivative = jax.jit(
            jax.hessian(lambda a: (ef.Gamma(a, 1.0).sample(KEY, 50_000) ** 2).mean())
        )(3.0)
    assert_allclose(second_derivative, 2, 0.03)


def test_draws_have_the_batch_shape_and_commute_with_vmap(dtype):
    d = ef.MultivariateNormal(np.zeros((4, 1, 2)), np.broadcast_to(np.eye(2), (3, 2, 2)))
    assert d.sample(KEY, (5,)).shape == (5, 4, 3, 2)
    keys, gamma = jax.random.split(KEY, 3), ef.Gamma([0.5, 2.0], 1.0)
    mapped = jax.vmap(lambda key: gamma.sample(key, 5000))(keys)
    assert_allclose(mapped[1], gamma.sample(keys[1], 5000), 1e-6)


def test_impossible_classes_are_never_drawn():
    draws = ef.Categorical([[0, 0.5, 0, 0.5, 0], [1, 0, 0, 0, 0]]).sample(KEY, 5000)
    assert set(draws[:, 0].tolist()) == {1, 3}
    assert set(draws[:, 1].tolist()) == {0}


def test_invalid_parameters_under_jit_give_impossible_draws():
    draws = jax.jit(lambda rate: ef.Poisson(rate).sample(KEY))(jnp.array([np.nan, -1.0, 0.0]))
    assert draws.tolist() == [-1, -1, 0]


def test_counts_past_int32_are_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="int32"):
        ef.Poisson(1e10).sample(KEY)
