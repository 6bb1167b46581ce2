"""Correlation matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import support
from ..backend.batching import Shape
from ..core.spec import MIN_DISPERSION
from ..distributions.family import Family
from ..domains.correlation import to_correlation
from ..numerics import linalg
from ..numerics.special import log_beta
from .wishart import compute_gram, sample_wishart_roots


def _compute_log_partition(eta: Array, dimension: int) -> Array:
    """`Σⱼ j log_beta(η + (j − 1)/2, 1/2), 0 < j < d`"""
    counts = np.arange(1.0, dimension)
    return jnp.sum(counts * log_beta(eta + (counts - 1) / 2, 0.5))


def _estimate_concentration(mean: Array, dimension: int) -> Array:
    """Invert −E[log det x], which is 1/η for a small η, and d(d − 1)/4η for a large one."""
    weight = 1 + (dimension * (dimension - 1) / 4 - 1) / (1 + (mean / dimension) ** 2 * dimension)
    return jnp.where(-mean > MIN_DISPERSION, weight / -mean, jnp.nan)


def _sample_matrix(
    key: Array, shape: Shape, concentration: Array, dimension: int
) -> tuple[Array, Array]:
    """Draw the correlations of a Wishart matrix, and their log-determinant."""
    df = 2 * concentration + (dimension - 1)
    root, _, log_det = sample_wishart_roots(key, shape, df, jnp.eye(dimension))
    return to_correlation(compute_gram(root)), log_det - jnp.log((root**2).sum(-1)).sum(-1)


def _compute_moments(concentration: Array, dimension: int) -> tuple[Array, Array, Array]:
    """Return the moments by formula: T has neither x nor log x, and no quadrature is feasible."""
    identity = jnp.eye(dimension)
    variance = (1 - identity) / (2 * concentration + (dimension - 1))
    pairs = identity[:, None, :, None] * identity[:, None]
    return identity, variance, variance * (pairs + pairs.mT)


LKJ = Family(
    name="LKJ",
    log_partition=_compute_log_partition,
    sufficient_statistic=lambda x: (
        2 * linalg.compute_triangular_log_det(linalg.compute_cholesky(x))
    ),
    offset=-1,
    support=support.correlation_matrix,
    dimension="dimension",
    parameters={"concentration": support.positive},
    to_natural=lambda concentration: concentration,
    to_parameters=lambda eta: eta,
    start=_estimate_concentration,
    moments=_compute_moments,
    statistic_sampler=_sample_matrix,
)
"""A correlation matrix, with p(R) ∝ det(R)^(η − 1) with respect to the entries below its diagonal.

`concentration` is the scalar η > 0, and η = 1 is uniform. R has shape (d, d). Pass d as
`dimension`, unless data determine it.
"""
