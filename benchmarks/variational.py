"""The variational Gaussian mixture of examples/, beside scikit-learn's from the same start."""

import warnings

import jax.numpy as jnp
import numpy as np

import expfam_jax as ef
from benchmarks.timing import (
    COMPARISON_HEADER,
    import_optional,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)
from examples.variational_mixture import update_mixture

# Rows, dimensions, components and iterations.
WORKLOADS = ((100_000, 2, 5, 20), (50_000, 10, 10, 20))


def fit_variational_mixture(x, responsibilities, prior, weight_prior, step_count):
    # scikit-learn does not count its first update, from the start.
    for _ in range(step_count + 1):
        *posteriors, responsibilities = update_mixture(x, responsibilities, prior, weight_prior)
    return posteriors


def create_peer(start, step_count):
    """Return scikit-learn's model, which takes `step_count` steps from these responsibilities."""

    class StartedMixture(import_optional("sklearn.mixture").BayesianGaussianMixture):
        def _initialize_parameters(self, x, *_, **__):
            self._initialize(x, start)

    return StartedMixture(
        n_components=start.shape[1],
        weight_concentration_prior_type="dirichlet_distribution",
        reg_covar=0.0,
        tol=0.0,
        max_iter=step_count,
    )


def time_workload(row_count, size, component_count, step_count):
    rng = np.random.default_rng(0)
    centers = 3 * rng.normal(size=(component_count, size))
    x = rng.choice(centers, row_count) + rng.normal(size=(row_count, size))
    distances = np.linalg.norm(x[:, None] - x[:component_count], axis=2)
    start = np.eye(component_count)[distances.argmin(1)]
    # These are scikit-learn's default priors.
    prior = ef.NormalInverseWishart(x.mean(0), 1.0, float(size), np.cov(x.T))
    weight_prior = ef.Dirichlet(np.full(component_count, 1 / component_count))
    args = jnp.asarray(x), jnp.asarray(start), prior, weight_prior, step_count
    seconds, peer_seconds = time_warm(lambda: fit_variational_mixture(*args), 0.5), None
    if import_optional("sklearn"):
        peer = create_peer(start, step_count)
        with warnings.catch_warnings(action="ignore"):
            peer_seconds = time_once(lambda: peer.fit(x).means_)
        components, weights = fit_variational_mixture(*args)
        np.testing.assert_allclose(components.loc, peer.means_, atol=1e-3)
        np.testing.assert_allclose(weights.mean(), peer.weights_, atol=1e-4)
    workload = (
        f"Variational mixture of {component_count} Gaussians, {row_count:,} × {size}, "
        f"{step_count} iterations"
    )
    print_comparison(workload, seconds, {"scikit-learn": peer_seconds})


def time_variational_mixtures():
    print_header(*COMPARISON_HEADER)
    for workload in WORKLOADS:
        time_workload(*workload)
