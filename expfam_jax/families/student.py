"""Student's t: a Gaussian with a Gamma-distributed precision, and not an exponential family."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import support
from ..backend.batching import Shape, broadcast_map
from ..core.bound_family import BoundFamily
from ..distributions.family import Family, wrap_family
from ..domains.symmetries import Average
from ..numerics import linalg, random, student
from ..symmetry import Affine
from .multivariate_normal import MultivariateNormal, to_gaussian_natural
from .normal import Normal

_DF = support.interval(0, math.inf, closed=(False, True))


def _get_placeholder_df(average: Average) -> Array:
    """Mark the likelihood as smooth in df. A fit computes its own initial estimate, by EM."""
    return jnp.array(4.0)


def _create_scale_mixture(gaussian: Family, **fields: Any) -> Family:
    """Keep the Gaussian's A and T, since its weighted summaries initialise a fit."""
    spec = dataclasses.replace(
        gaussian.spec,
        constants=("df",),
        search=("df", _get_placeholder_df),
        is_scale_mixture=True,
        **fields,
    )
    return wrap_family(BoundFamily(spec, None, {}))


def _sample_scale(key: Array, shape: Shape, df: Array) -> Array:
    half_df = jnp.minimum(df, student.MAX_DF) / 2
    return jnp.sqrt(half_df) * random.draw_gamma_rsqrt(random.create_seeds(key, shape, 1), half_df)


def _compute_moments(df: Array, loc: Array, squared_scale: Array) -> tuple[Array, Array, Array]:
    """Return the mean, variance and covariance. For df ≤ 1 they are all undefined."""
    factor = jnp.where(
        df > 2, 1 + 2 / jnp.where(df > 2, df - 2, 1.0), jnp.where(df > 1, jnp.inf, jnp.nan)
    )
    variance = jnp.diag(squared_scale) if squared_scale.ndim else squared_scale
    return jnp.where(df > 1, loc, jnp.nan), factor * variance, factor * squared_scale


StudentT = _create_scale_mixture(
    Normal,
    name="StudentT",
    parameters={"df": _DF, **Normal.spec.parameters},
    defaults={"loc": 0.0, "scale": 1.0},
    sampler=lambda key, shape, df, loc, scale: (
        loc
        + scale
        * _sample_scale(key, shape, df)
        * random.draw_normal(random.create_seeds(key, shape))
    ),
    tails=lambda x, df, loc, scale: student.compute_tails(df, (x - loc) / scale),
    quantile=None,
    moments=lambda df, loc, scale: _compute_moments(df, loc, scale**2),
)
"""Student's t, with p(x) ∝ (1 + (x − μ)²/νσ²)^(−(ν + 1)/2) for a real x.

`df` is ν > 0, which a fit estimates unless it is given. An infinite ν gives the Normal. `loc` is μ
and `scale` is σ > 0, which are 0 and 1 by default. x and the parameters are scalars.
"""


def _sample_vector(key: Array, shape: Shape, df: Array, loc: Array, scale_tril: Array) -> Array:
    noise = random.draw_normal(random.create_seeds(key, (*shape, loc.shape[-1])))
    noise = broadcast_map(linalg.multiply_vector, (scale_tril, noise), (2, 1))
    # The scale comes last, since it may overflow.
    return loc + _sample_scale(key, shape, df)[..., None] * noise


MultivariateStudentT = _create_scale_mixture(
    MultivariateNormal,
    name="MultivariateStudentT",
    parameters={"df": _DF, "loc": support.real_vector, "scale_matrix": support.positive_definite},
    to_natural=lambda loc, scale_matrix: to_gaussian_natural(loc, scale_matrix),
    alternatives={
        "scale_tril": MultivariateNormal.spec.alternatives["scale_tril"]._replace(
            replaces="scale_matrix"
        )
    },
    symmetry=Affine("loc", "scale_matrix"),
    sampler=_sample_vector,
    moments=lambda df, loc, scale_matrix: _compute_moments(df, loc, scale_matrix),
)
"""A Student's t vector, with p(x) ∝ (1 + (x − μ)ᵀΣ⁻¹(x − μ)/ν)^(−(ν + d)/2).

`df` is the scalar ν > 0, which a fit estimates unless it is given. x and `loc`, which is μ, have
shape (d,). `scale_matrix` is Σ, which is positive definite and has shape (d, d). It may be passed
as `scale_tril`.
"""
