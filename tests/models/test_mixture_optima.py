"""Which stationary point a mixture's fit returns."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.mixture import GaussianMixture

import expfam_jax as ef

KEY = jax.random.key(0)
# Velocities in km/s, from Roeder (1990), as in R's MASS::galaxies.
GALAXIES = np.fromstring(
    """9172 9350 9483 9558 9775 10227 10406 16084 16170 18419 18552 18600 18927 19052 19070 19330
    19343 19349 19440 19473 19529 19541 19547 19663 19846 19856 19863 19914 19918 19973 19989 20166
    20175 20179 20196 20215 20221 20415 20629 20795 20821 20846 20875 20986 21137 21492 21701 21814
    21921 21960 22185 22209 22242 22249 22314 22374 22495 22746 22747 22888 22914 23206 23241 23263
    23484 23538 23542 23666 23706 23711 24129 24285 24289 24366 24717 24990 25633 26690 26995 32065
    32789 34279""",
    sep=" ",
)
TWO_BLOCKS = np.r_[np.linspace(-6, -4, 30), np.linspace(4, 6, 30)]

pytestmark = pytest.mark.slow


def fit_reference(x, means):
    """scikit-learn's maximum next to these means."""
    reference = GaussianMixture(
        len(means),
        tol=1e-13,
        reg_covar=0,
        max_iter=5000,
        weights_init=np.full(len(means), 1 / len(means)),
        means_init=np.array(means)[:, None],
        precisions_init=np.full((len(means), 1, 1), 25 / x.var()),
    )
    return len(x) * reference.fit(x[:, None]).score(x[:, None])


@pytest.mark.parametrize("seed", range(4))
def test_small_isolated_cluster_of_galaxies_is_kept(seed):
    fit = ef.fit_mixture(jax.random.key(seed), ef.Normal, GALAXIES, 3)
    assert fit.converged
    assert_allclose(fit.log_likelihood, fit_reference(GALAXIES, [9700, 21400, 33000]), 1e-10)
    assert_allclose(82 * fit.params["weights"], [72, 7, 3], 1e-3)


def test_small_narrow_distant_clusters_are_kept(rng):
    x = np.r_[rng.normal(-20, 0.02, 4), rng.normal(size=75), rng.normal(22, 0.02, 3)]
    fit = ef.fit_mixture(KEY, ef.Normal, x, 3)
    assert_allclose(82 * fit.params["weights"], [75, 4, 3], 1e-9)


def test_nearly_tied_observations_do_not_get_a_component(rng):
    for _ in range(10):
        x = np.sort(np.r_[rng.normal(size=41), rng.normal(4, 1, 41)])
        x[1] = x[0] + 1e-7
        assert ef.fit_mixture(KEY, ef.Normal, x, 3).params["scale"].min() > 1e-3


def test_bic_is_not_won_by_a_spurious_component():
    """Restarts with three components give one to the nearly tied pair in the tail."""
    bulk = stats.norm.ppf(np.linspace(0.03, 0.97, 40))
    x = np.r_[-2.7, -2.7 + 1e-7, bulk, bulk + 5]
    fit = ef.fit_mixture(KEY, ef.Normal, x, [2, 3])
    assert fit.components == min(fit.bics, key=fit.bics.get) == 2


@pytest.mark.parametrize("accelerate", [True, False])
def test_identical_components_are_separated(accelerate):
    start = ef.Mixture([0.5, 0.5], ef.Normal([0.0, 0.0], 1.0))
    fit = ef.fit_mixture(
        KEY, ef.Normal, TWO_BLOCKS, init=start, max_steps=20_000, accelerate=accelerate
    )
    assert fit.converged
    assert_allclose(np.sort(fit.params["loc"]), [-5, 5], 1e-9)
    assert np.diff(fit.trace).min() > -1e-9
    assert_allclose(fit.trace[fit.steps], fit.log_likelihood, 1e-13)


def test_symmetric_saddle_with_distinct_components_is_left():
    """Each component takes half of both clusters, and only symmetry holds it there."""
    offsets = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 2), -1).reshape(-1, 2)
    x = np.vstack([offsets + np.array([sign * 3, 0]) for sign in (-1, 1)]) * [1, 2]
    family = ef.DiagonalNormal.given(scale=np.ones(2))
    start = ef.Mixture([0.5, 0.5], family(loc=[[0.0, -1.0], [0.0, 1.0]]))
    fit = ef.fit_mixture(KEY, family, x, init=start)
    assert fit.converged and np.ptp(fit.params["loc"][:, 0]) > 5.9


def test_infinite_natural_parameter_in_init_is_left():
    family = ef.Family(jnp.exp, lambda x: x, lambda x: -gammaln(x + 1), ef.support.counts)
    start = ef.Mixture([0.5, 0.5], family([-69.0, 3.0]))
    fit = ef.fit_mixture(KEY, family, [0, 1, 1, 2, 50, 50], init=start)
    assert_allclose(fit.dist.components.mean(), [1, 50], 1e-9)


def test_maximum_from_init_keeps_its_steps_and_status():
    start = ef.Mixture([0.5, 0.5], ef.Normal([-4.0, 4.0], 1.0))
    with warnings.catch_warnings(action="error"):
        fit = ef.fit_mixture(KEY, ef.Normal, TWO_BLOCKS, init=start, max_steps=20_000)
    assert fit.converged and fit.steps <= 3
    assert_allclose(fit.params["loc"], [-5, 5], 1e-12)
