"""The conjugate update of a linear model, in coordinates where nothing cancels.

Each row adds (xy, −xxᵀ/2) to the Gaussian's η. In the caller's coordinates that sum would square
the design's condition number, so it is taken in coordinates where the posterior is nearly standard.
The evidence, a difference of A, is then the log-determinant of those coordinates and a function of
the residual sum of squares.
"""

import functools
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.chunking import map_in_chunks
from ....backend.event_ndims import Matrices, Scalars, Vectors, get_event_ndims
from ....backend.precision import EPSILON, FLOAT32, Float64Value, cast_to_float64, jit_in_float64
from ....backend.trees import Tree, fill_nan_unless, select_tree
from ....domains.array_supports import LowerCholesky
from ....domains.symmetries import Values
from ....estimation.estimates import MAX_POSTERIOR_SHIFT, compute_float32_error, flag_rounding
from ....inputs.validation import check_broadcast
from ....numerics import linalg
from ....solver.status import Status
from ..data import PRECISION_WEIGHTS, Layout, RegressionData, compute_gram, sum_weighted_chunks
from ..matrices import MAX_ENTRY, DenseMatrix, DesignMatrix, clear_invalid_entries, take_columns
from .noise import SCALE, Noise

# A bound, for each coefficient, on the relative rounding error of a precision matrix. Adding this
# much of its diagonal keeps it positive definite.
_DIAGONAL_SHIFT = 1e-13
# A basis is final once that shift is below this fraction of the precision in every direction.
_MAX_SHIFT_SHARE = 0.01
# Each pass divides the design's condition number by about 1e6.
_MAX_PASS_COUNT = 4
# The largest error, in posterior standard deviations, that rounding the rows in float64 may cause.
_MAX_ROUNDING_ERROR = 1e-3
# A dense copy of a sparse design takes 2 GB at this size.
_MAX_EXPANDED_ENTRIES = 2**28


class LinearState(NamedTuple):
    """Given the noise's precision τ, the coefficients are Gaussian with covariance LLᵀ/τ."""

    loc: Vectors
    scale_tril: Matrices  # L. Responses that share a design share it too.
    noise: Noise
    observation_count: Scalars

    def to_state(self, size: int) -> LinearState:
        return self

    def compute_marginal_scales(self) -> Array:
        """The standard deviation of each coefficient at τ = 1."""
        return jnp.linalg.norm(self.scale_tril, axis=-1)


class LinearPrior(Protocol):
    def to_state(self, size: int) -> LinearState:
        """A batch of distributions over `size` coefficients."""


def check_dense_size(x: Tree) -> None:
    shape = x.shape
    if isinstance(x, DesignMatrix) and math.prod(shape) > _MAX_EXPANDED_ENTRIES:
        raise ValueError(
            f"X is sparse or categorical, of shape {shape}, and a linear posterior expands it to "
            f"at most {_MAX_EXPANDED_ENTRIES:,} entries. Pass the rows in several parts, with each "
            "posterior as the next prior."
        )


def to_dense_design(x: Tree) -> Array:
    column_count = x.shape[-1]
    return take_columns(x, np.arange(column_count)) if isinstance(x, DesignMatrix) else x


def add_intercept(x: Array, has_intercept: bool) -> Array:
    """The columns in float64, with 0 for each invalid entry."""
    return DenseMatrix(x).center_columns(jnp.zeros(x.shape[-1]), has_intercept).entries


def compute_row_precisions(row_params: Values) -> Array:
    """The precision of each row at τ = 1. It is NaN unless each factor is positive and finite."""
    factors = [row_params.get(name, jnp.ones(1)) for name in (PRECISION_WEIGHTS, SCALE)]
    is_valid = functools.reduce(jnp.logical_and, [(f > 0) & (f < jnp.inf) for f in factors])
    weight, scale = select_tree(is_valid, factors, [1.0, 1.0])
    return jnp.where(is_valid, weight / scale**2, jnp.nan)


class _Chunk(NamedTuple):
    """Rows in which a harmless value replaces each invalid one."""

    z: Array
    weights: Array
    precisions: Array
    invalid_count: Array


class _Design(NamedTuple):
    x: Matrices
    weights: Vectors
    row_params: Vectors

    def sum_chunks(self, function: Tree, layout: Layout, *others: Tree) -> Tree:
        """The sum of `function(chunk, *others)`, where `others` have an axis of rows."""

        def sum_chunk(weights: Array, x: Array, row_params: Values, *others: Tree) -> Tree:
            precisions = compute_row_precisions(row_params)
            is_valid = (jnp.abs(x) < MAX_ENTRY).all(1) & jnp.isfinite(precisions)
            is_valid &= (weights >= 0) & (weights < jnp.inf)
            chunk = _Chunk(
                add_intercept(x, layout.has_intercept),
                jnp.where(is_valid, weights, 0.0),
                jnp.where(jnp.isfinite(precisions), precisions, 1.0),
                jnp.sum(jnp.where(is_valid | (weights == 0), 0.0, 1.0)),
            )
            return function(chunk, *others)

        args = self.weights, self.x, self.row_params, *others
        return sum_weighted_chunks(sum_chunk, layout, *args)


class _DesignUpdate(NamedTuple):
    """The part of an update that does not depend on the responses."""

    scale_tril: Matrices
    prior_tril: Matrices
    observation_count: Scalars
    log_volume: Scalars  # The terms of the log evidence that are log-determinants.
    is_valid: Scalars
    is_accurate: Scalars


def _sum_gram(chunk: _Chunk, basis: Array, layout: Layout) -> Array:
    return compute_gram(chunk.z @ basis, chunk.weights * chunk.precisions, layout)


def _compute_prior_precision(prior_tril: Array, basis: Array) -> Array:
    root = linalg.solve_lower(prior_tril, basis)
    return root.T @ root


class _BasisSearch(NamedTuple):
    basis: Array
    shift_share: Array
    pass_count: Array


def _find_basis(design: _Design, prior_tril: Array, layout: Layout) -> Array:
    """A lower triangular B such that the posterior of B⁻¹β is nearly standard at τ = 1."""
    shift = _DIAGONAL_SHIFT * len(prior_tril)

    def refine_basis(search: _BasisSearch) -> _BasisSearch:
        basis = search.basis
        precision = design.sum_chunks(lambda chunk: _sum_gram(chunk, basis, layout), layout)
        precision += _compute_prior_precision(prior_tril, basis)
        shifts = shift * jnp.diag(precision)
        whitening = linalg.compute_lower_whitening(precision + jnp.diag(shifts))
        share = jnp.sum(shifts[:, None] * whitening**2)
        return _BasisSearch(basis @ whitening, share, search.pass_count + 1)

    def is_running(search: _BasisSearch) -> Array:
        return (search.shift_share > _MAX_SHIFT_SHARE) & (search.pass_count < _MAX_PASS_COUNT)

    initial = _BasisSearch(prior_tril, jnp.ones(()), jnp.zeros((), int))
    return lax.while_loop(is_running, refine_basis, initial).basis


def _update_design(design: _Design, prior_tril: Array, layout: Layout) -> _DesignUpdate:
    is_prior_valid = LowerCholesky().contains_value(prior_tril)
    prior_tril = jnp.where(is_prior_valid, jnp.tril(prior_tril), jnp.eye(len(prior_tril)))
    basis = _find_basis(*lax.stop_gradient((design, prior_tril)), layout)

    def sum_terms(chunk: _Chunk) -> Tree:
        z, weights, precisions, invalid_count = chunk
        squares = lax.stop_gradient((weights * precisions) @ z**2)
        totals = weights.sum(), jnp.sum(weights * jnp.log(precisions)), invalid_count
        return _sum_gram(chunk, basis, layout), squares, *totals

    gram, squares, count, log_precision, invalid_count = design.sum_chunks(sum_terms, layout)
    precision = gram + _compute_prior_precision(prior_tril, basis)
    scale_tril = jnp.tril(basis @ linalg.compute_lower_whitening(precision))
    first, last = map(linalg.compute_triangular_log_det, (prior_tril, scale_tril))
    amplification = jnp.sqrt(squares @ jnp.sum(lax.stop_gradient(scale_tril) ** 2, 1))
    return _DesignUpdate(
        scale_tril,
        prior_tril,
        count,
        last - first + log_precision / 2,
        is_prior_valid & (invalid_count == 0),
        EPSILON * amplification < _MAX_ROUNDING_ERROR,
    )


class _Response(NamedTuple):
    y: Vectors
    offset: Vectors | None
    prior_loc: Vectors
    noise: Noise


class _ResponseUpdate(NamedTuple):
    loc: Array
    noise: Noise
    log_evidence: Array
    status: Array


def _sum_residuals(
    design: _Design, response: _Response, origin: Array, layout: Layout
) -> tuple[Array, Array, Array]:
    """Σ wrx and Σ wr² for the residuals r at `origin`, and the number of invalid responses."""

    def sum_terms(chunk: _Chunk, y: Array, offset: Array | None) -> Tree:
        y = y if offset is None else y - offset
        residuals = clear_invalid_entries(y) - chunk.z @ origin
        weighted = chunk.weights * chunk.precisions * residuals
        is_valid = (jnp.abs(y) < MAX_ENTRY) | (chunk.weights == 0)
        return weighted @ chunk.z, weighted @ residuals, jnp.sum(jnp.where(is_valid, 0.0, 1.0))

    return design.sum_chunks(sum_terms, layout, response.y, response.offset)


def _update_response(
    design: _Design, shared: _DesignUpdate, response: _Response, layout: Layout, is_float32: bool
) -> _ResponseUpdate:
    is_valid = shared.is_valid & jnp.isfinite(response.prior_loc).all() & response.noise.is_valid()
    unit_noise = jax.tree.map(jnp.ones_like, response.noise)
    prior_loc, noise = select_tree(
        is_valid, (response.prior_loc, response.noise), (0.0, unit_noise)
    )
    tril = shared.scale_tril
    frozen_design, frozen_response, start = lax.stop_gradient((design, response, prior_loc))
    score = _sum_residuals(frozen_design, frozen_response, start, layout)[0]
    origin = lax.stop_gradient(start + tril @ (score @ tril))

    score, squared_sum, invalid_count = _sum_residuals(design, response, origin, layout)
    prior_residuals = linalg.solve_lower(shared.prior_tril, prior_loc - origin)
    # The first component of η, which at a precision of the identity is also the mean.
    step = score @ tril + prior_residuals @ linalg.solve_lower(shared.prior_tril, tril)
    squared_sum += prior_residuals @ prior_residuals - step @ step
    noise, log_evidence = noise.add_residuals(shared.observation_count, squared_sum)
    loc = origin + tril @ step

    is_valid &= invalid_count == 0
    is_accurate = shared.is_accurate & jnp.isfinite(log_evidence)
    if is_float32:
        marginal = noise.create_marginal(loc, jnp.linalg.norm(tril, axis=1))
        is_accurate &= jnp.all(
            abs(compute_float32_error(loc)) <= MAX_POSTERIOR_SHIFT * marginal.scale
        )
    status = jnp.where(is_valid, Status.CONVERGED.value, Status.INVALID_DATA.value)
    status = flag_rounding(status, ~is_accurate).astype(jnp.int32)
    results = loc, noise, log_evidence + shared.log_volume
    loc, noise, log_evidence = fill_nan_unless(is_valid, results)
    return _ResponseUpdate(loc, noise, log_evidence, status)


class Layouts(NamedTuple):
    design: Layout
    response: Layout


@functools.partial(jit_in_float64, widens=False)
def update_batch(
    data: RegressionData, prior: LinearPrior, *, layouts: Layouts, result_dtype: np.dtype
) -> tuple[Float64Value, Array, Array]:
    """The posterior's `LinearState`, the log evidence and the status."""
    state = cast_to_float64(prior).to_state(data.x.shape[-1] + layouts.design.has_intercept)
    row_params = state.noise.complete_row_params(data.fixed_params)
    design = _Design(to_dense_design(data.x), data.weights, row_params)
    response = _Response(data.y, data.offset, state.loc, state.noise)
    check_broadcast(
        (design, response, state),
        get_event_ndims((design, response, state)),
        "the designs, the responses and the prior",
    )

    update_design = functools.partial(_update_design, layout=layouts.design)
    ndims = [*get_event_ndims(design), 2]
    shared = map_in_chunks(
        update_design, (design, state.scale_tril), ndims, layouts.design.batch_size
    )

    update_response = functools.partial(
        _update_response, layout=layouts.response, is_float32=result_dtype == FLOAT32
    )
    args = design, shared, response
    result = map_in_chunks(
        update_response, args, get_event_ndims(args), layouts.response.batch_size
    )

    scale_tril = jnp.where(shared.is_valid[..., None, None], shared.scale_tril, jnp.nan)
    count = state.observation_count + shared.observation_count
    posterior = LinearState(result.loc, scale_tril, result.noise.adopt_scale(row_params), count)
    return Float64Value(posterior), result.log_evidence, result.status
