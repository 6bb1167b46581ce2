"""Gaussian matrices, whose covariance is a Kronecker product."""

import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape
from ..core.spec import MIN_DISPERSION, Alternative
from ..distributions.family import Family
from ..domains.kronecker import AxisCovariances, AxisFactors
from ..domains.kronecker_symmetry import estimate_axis_covariances
from ..numerics import linalg, random
from ..symmetry import Kronecker
from .multivariate_normal import compute_gaussian_log_partition, invert_matrix

type _Pair = tuple[Array, Array]
type _Parameters = tuple[Array, Array, Array]


def _to_natural(loc: Array, row_covariance: Array, column_covariance: Array) -> _Pair:
    """`(U⁻¹ loc V⁻¹, −(U ⊗ V)⁻¹/2)`, for the covariances U and V."""
    rows, columns = invert_matrix(row_covariance), invert_matrix(column_covariance)
    return rows @ loc @ columns, -0.5 * jnp.kron(rows, columns)


def _to_parameters(eta: _Pair) -> _Parameters:
    blocks = -2 * eta[1].reshape(eta[0].shape * 2)
    rows, columns = invert_matrix(blocks[:, 0, :, 0]), invert_matrix(blocks[0, :, 0])
    rows, columns = rows * (blocks[0, 0, 0, 0] * columns[0, 0]), columns / columns[0, 0]
    return rows @ eta[0] @ columns, rows, columns


def _estimate_parameters(mean: _Pair) -> _Parameters:
    loc, covariance = mean[0], mean[1] - jnp.outer(mean[0], mean[0])
    has_spread = jnp.trace(covariance) > MIN_DISPERSION * jnp.trace(mean[1])
    return loc, *estimate_axis_covariances(jnp.where(has_spread, covariance, jnp.nan), loc.shape)


def _sample_matrix(
    key: Array, shape: Shape, loc: Array, scale_tril_row: Array, scale_tril_column: Array
) -> Array:
    noise = random.draw_normal(random.create_seeds(key, (*shape, *loc.shape[-2:])))
    return loc + scale_tril_row @ noise @ scale_tril_column.mT


def _create_factor_form(name: str, axis: int) -> Alternative:
    return Alternative(name, AxisFactors(axis), lambda f: f @ f.T, linalg.compute_cholesky)


MatrixNormal = Family(
    name="MatrixNormal",
    log_partition=lambda eta: compute_gaussian_log_partition((eta[0].ravel(), eta[1])),
    sufficient_statistic=lambda x: (x, jnp.outer(x, x)),
    support=support.real_matrix,
    parameters={
        "loc": support.real_matrix,
        "row_covariance": AxisCovariances(0),
        "column_covariance": AxisCovariances(1),
    },
    to_natural=_to_natural,
    to_parameters=_to_parameters,
    alternatives={
        "scale_tril_row": _create_factor_form("row_covariance", 0),
        "scale_tril_column": _create_factor_form("column_covariance", 1),
    },
    start=_estimate_parameters,
    symmetry=Kronecker("loc", "row_covariance", "column_covariance"),
    inner=lambda eta, x: (eta[0].ravel() + x.ravel() @ eta[1]) @ x.ravel(),
    sampler=_sample_matrix,
)
"""A Gaussian matrix whose entries have the covariances Cov(Xᵢₐ, Xⱼᵦ) = Uᵢⱼ Vₐᵦ.

X and `loc` have shape (n, p), with at most 1,024 entries. `row_covariance` is U, of shape (n, n),
and `column_covariance` is V, of shape (p, p). Their Cholesky factors may be passed as
`scale_tril_row` and `scale_tril_column`. Only U ⊗ V matters, so a fit of both sets V₀₀ to 1.
"""
