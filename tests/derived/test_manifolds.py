"""Families on the sphere and the torus that are defined from T alone."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax.core.bound_family import BoundFamily

KEY, DRAW_COUNT = jax.random.key(0), 20_000
ROTATIONS = {size: stats.ortho_group.rvs(size, random_state=size) for size in (2, 3, 4)}

Bingham = ef.Family(
    name="Bingham", sufficient_statistic=lambda x: jnp.outer(x, x), support=ef.support.sphere
)
SineModel = ef.Family(
    name="SineModel",
    sufficient_statistic=lambda x: (jnp.cos(x), jnp.sin(x), jnp.sin(x[0]) * jnp.sin(x[1])),
    support=ef.support.torus,
)
# Its η is the concentration of each angle between neighbours, and of a high harmonic.
Chain = ef.Family(
    sufficient_statistic=lambda x: jnp.cos(jnp.append(jnp.diff(x, prepend=1.0), 32 * x[2])),
    support=ef.support.torus(3),
)


def compute_watson_log_partition(size, rank, concentration):
    """The A of a Bingham whose η is −concentration times a projection of this rank."""
    log_area = np.log(2) + size / 2 * np.log(np.pi) - special.gammaln(size / 2)
    return log_area + float(mpmath.log(mpmath.hyp1f1(rank / 2, size / 2, -concentration)))


def compute_log_partitions(family, size, etas):
    """A alone, which compiles in half the time that a density does."""
    return np.asarray(
        jax.jit(jax.vmap(BoundFamily(family.spec, size, {}).compute_log_partition))(etas)
    )


def build_watson_eta(size, rank, concentration):
    return -concentration * ROTATIONS[size][:rank].T @ ROTATIONS[size][:rank]


def build_sine_grid(eta, node_count=1500):
    """Return the A of a SineModel, and the nodes and masses of a Gauss-Legendre rule."""
    x, weights = np.pi * np.array(special.roots_legendre(node_count))
    first, second = (a * np.cos(x) + b * np.sin(x) for a, b in zip(*eta[:2], strict=True))
    logs = first[:, None] + second + eta[2] * np.outer(np.sin(x), np.sin(x))
    logs += np.log(np.outer(weights, weights))
    return special.logsumexp(logs), x, special.softmax(logs)


@pytest.mark.slow
def test_log_partition_matches_kummers_function_for_modes_and_girdles():
    size = 4
    cases = [(rank, scale) for rank in range(1, size) for scale in (30.0, 1e6)]
    etas = np.array([build_watson_eta(size, *case) for case in cases])
    actual = compute_log_partitions(Bingham, size, etas)
    errors = actual - [compute_watson_log_partition(size, *case) for case in cases]
    assert np.all(np.abs(errors) < 1e-12 + 1e-15 * np.array(cases)[:, 1])


@pytest.mark.slow
def test_unresolved_density_is_nan_and_spares_the_rest_of_its_batch():
    concentrations = np.array([[1.0, 2.0, 3.0, 0.0], [1e6, 1e6, 1e5, 0.0], [0.0, 30.0, 0.0, 0.0]])
    # On the first grid, this small harmonic is indistinguishable from a slow one.
    etas = np.vstack([concentrations, [1e3, 0.0, 0.0, 0.01], [np.nan, 0.0, 0.0, 0.0]])
    actual = compute_log_partitions(Chain, 3, etas)
    expected = (concentrations + np.log(2 * np.pi * special.i0e(concentrations)))[:, :3].sum(1)
    assert_allclose(actual[:3], expected, 1e-13)
    assert np.isnan(actual[3:]).all()


# One mode, two modes, and a narrow mode that straddles ±π in both angles.
SINE_ETAS = (
    np.array([[1.0, -0.5], [30.0, 40.0], [-2e3, -1e3]]),
    np.array([[0.3, 2.0], [0.5, 0.0], [5.0, 20.0]]),
    np.array([0.7, 200.0, 600.0]),
)


@pytest.mark.slow
def test_torus_moments_and_draws_match_a_dense_grid():
    d = jax.jit(SineModel.from_natural)(SINE_ETAS)
    variance, draws = np.asarray(d.variance()), np.asarray(d.sample(KEY, DRAW_COUNT))
    assert np.abs(draws).max() <= np.pi
    for index, eta in enumerate(zip(*SINE_ETAS, strict=True)):
        _, x, masses = build_sine_grid(eta)
        for axis, marginal in enumerate([masses.sum(1), masses.sum(0)]):
            assert_allclose(variance[index, axis], marginal @ (x - marginal @ x) ** 2, 1e-8)
            cdf = np.interp(draws[:, index, axis], x, marginal.cumsum() - marginal / 2)
            assert stats.kstest(cdf, "uniform").pvalue > 1e-3
        products = np.sin(draws[:, index]).prod(1)
        assert stats.ttest_1samp(products, np.sin(x) @ masses @ np.sin(x)).pvalue > 1e-3


@pytest.mark.slow
def test_fit_holds_the_trace_fixed_and_matches_the_mean_statistic(rng):
    for scales in ([1.0, 0.5, 0.2], [1.0, 0.5, 1e-3]):
        x = rng.normal(size=(500, 3)) * scales
        x = x / np.linalg.norm(x, axis=1, keepdims=True) @ ROTATIONS[3]
        fit = ef.fit(Bingham, x)
        assert fit.converged
        assert_allclose(fit.aic + 2 * fit.log_likelihood, 2 * 5)
        # The oracle integrates over the longitude about the shortest axis in closed form.
        values, vectors = np.linalg.eigh(np.asarray(fit.params["eta"]))
        low, middle, _ = values - values[2]
        z, weights = special.roots_legendre(200)
        z *= min(1, 8 / np.sqrt(middle - low))
        masses = weights * np.exp(low * z**2) * special.i0e(middle * (1 - z**2) / 2)
        assert_allclose(masses @ z**2 / masses.sum(), np.mean((x @ vectors[:, 0]) ** 2), 1e-8)


@pytest.mark.slow
def test_check_family_accepts_a_concentrated_bingham():
    ef.testing.check_family(Bingham, ROTATIONS[3].T @ np.diag([0, -2e3, -1e4]) @ ROTATIONS[3])


@pytest.mark.slow
def test_draws_have_no_gradient_and_support_the_score_function():
    def estimate_surrogate(concentration):
        distribution = Bingham(concentration * np.diag([1.0, 0.0]))
        x, log_prob = distribution.sample_and_log_prob(KEY, DRAW_COUNT)
        return jnp.mean(x[:, 0] ** 2 * log_prob), x

    _, (slope, tangents) = jax.jit(lambda c: jax.jvp(estimate_surrogate, (c,), (1.0,)))(2.0)
    assert (tangents == 0).all()
    # The slope of E[x₀²] is its variance, and x₀² is (1 + cos θ)/2 for a von Mises θ.
    mean, double = special.iv([1, 2], 1.0) / special.i0(1.0)
    assert_allclose(slope, ((1 + double) / 2 - mean**2) / 4, atol=0.006)
    assert not Bingham(np.eye(2)).to_numpyro().has_rsample


def test_higher_dimensions_are_refused_by_name():
    with pytest.raises(ValueError, match="sphere may have at most 4 entries, but has 5"):
        Bingham(np.eye(5))
    with pytest.raises(ValueError, match="sphere may have at most 4 entries, but has 300"):
        ef.fit(Bingham, np.eye(300))
    with pytest.raises(ValueError, match="torus may have at most 3 entries, but has 4"):
        ef.Family(sufficient_statistic=jnp.cos, support=ef.support.torus(4))


def test_a_length_that_eta_does_not_determine_is_not_guessed():
    family = ef.Family(
        sufficient_statistic=lambda x: jnp.cos(x[0] - x[1]), support=ef.support.torus
    )
    with pytest.raises(ValueError, match=r"support=ef.support.torus\(3\)"):
        family(1.0)
    with pytest.raises(ValueError, match="has dimension 2, but"):
        ef.fit(Chain, np.zeros((5, 2)))
    with pytest.raises(TypeError, match="takes a number of entries"):
        ef.support.sphere(2.5)
