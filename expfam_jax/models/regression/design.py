"""The standardisation of a design's columns, with checks for aliased columns and far entries."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.branches import unvmap_any
from ...backend.event_ndims import EventNdim, Scalars, Vectors
from ...backend.placement import AnyArray
from ...backend.platforms import get_tuning
from ...numerics.block_elimination import invert_definite
from ...numerics.linalg import compute_whitening, get_diagonal, restrict_to_free
from ...numerics.starting_points import generate_irregular_values
from .data import Layout, map_chunks, sum_weighted_chunks
from .matrices import MAX_ENTRY, as_matrix, clear_invalid_entries
from .operators import LinearOperator
from .penalty import Penalty

# A combination of columns with less than this fraction of their variance is rounding error.
ALIASED_VARIANCE = 1e-13
# A larger entry of the whitening matrix would cost the standard errors their digits.
_MAX_WHITENING_ENTRY = 100.0
# The squared error of centring, relative to the squared centre. It is a floor on a variance.
_CENTERING_NOISE = 1e-24
# A row is outside the span of the fitted rows if it misses that by this many times their noise.
_SPAN_TOLERANCE = 30.0
# The relative rounding error of a new row's entries, which may be in float32.
_ENTRY_ROUNDING = 1e-6
# An entry of a null vector whose contribution to the noise is below this is rounding error.
_MIN_NULL_SQUARE = 1e-18
# Medians come from this many rows. It is prime, so that periodic data do not alias.
_MEDIAN_SAMPLE_SIZE = 509
# Scatters consecutive indices: 2²⁴ divided by the golden ratio.
_HASH_MULTIPLIER = 10_368_889
# A row within this many spreads of the medians is not scaled down.
_ORDINARY_DISTANCE = 10.0
# A row with a larger norm costs the other rows digits in a Hessian.
FAR_NORM = 100.0
# Each pass resolves a ratio of 1/√ALIASED_VARIANCE between entries, which are at most MAX_ENTRY.
_MAX_WHITENING_PASSES = 24


class Design(NamedTuple):
    """The centred columns, times `basis`, have a mean square of 1. The intercept's is first.

    The basis is diagonal, unless the columns are nearly collinear and it must orthogonalise them.
    Under an L1 penalty it is always diagonal, and is stored as a vector.
    """

    center: Vectors
    basis: Annotated[Array, EventNdim(lambda self, _: self.basis.ndim - self.is_dense.ndim)]
    is_dense: Scalars  # Whether `basis` is not diagonal.
    is_aliased: Vectors  # Whether each column is a combination of earlier ones.
    is_finite: Scalars  # Whether all the included rows are finite.
    # A generic combination of the centred columns that is 0 in the fitted rows, to within 1.
    null_vector: Vectors
    # If some columns are sparse, the indices of the others. `basis` is diagonal outside those.
    mixed_indices: Vectors | None = None

    def apply_basis(self, coordinates: Array) -> Array:
        """Convert the last axis to coefficients of the centred columns."""
        if self.basis.ndim == 1:
            return coordinates * self.basis
        if (indices := self.mixed_indices) is None:
            return coordinates @ self.basis.T
        mixed = coordinates[..., indices] @ _select_block(self.basis, indices).T
        return (coordinates * get_diagonal(self.basis)).at[..., indices].set(mixed)

    def get_basis_matrix(self) -> Array:
        return jnp.diag(self.basis) if self.basis.ndim == 1 else self.basis

    def standardize_columns(self, x: Array, layout: Layout) -> LinearOperator:
        is_dense = self.is_dense if layout.chunk_size else None
        matrix = as_matrix(x)
        return matrix.standardize_columns(self.center, layout.has_intercept, self.basis, is_dense)


def _find_mixed_indices(x: Array, has_intercept: bool) -> np.ndarray | None:
    """The columns that a basis may combine, if not all. There is at least one."""
    if (indices := as_matrix(x).get_dense_columns()[1]) is None:
        return None
    return np.r_[0, indices + has_intercept] if has_intercept or not len(indices) else indices


def _select_block(matrix: Array, indices: AnyArray | None) -> Array:
    return matrix if indices is None else matrix[indices[:, None], indices]


def _multiply_block(basis: Array, factor: Array, indices: np.ndarray | None) -> Array:
    """`basis` times a matrix that is `factor` among `indices`, and elsewhere the identity."""
    if indices is None:
        return basis @ factor
    return basis.at[indices[:, None], indices].set(_select_block(basis, indices) @ factor)


def _fill_sparse_columns(x: Array, values: Array) -> Array:
    """`values` for the dense columns of `x`, and 0 for the others."""
    indices = as_matrix(x).get_dense_columns()[1]
    return values if indices is None else jnp.zeros(x.shape[-1]).at[indices].set(values)


def center_columns(x: Array, center: Array, has_intercept: bool) -> LinearOperator:
    return as_matrix(x).center_columns(center, has_intercept)


def uncenter_coef(coef: Array, center: Array, has_intercept: bool) -> Array:
    """Convert the last axis from coefficients of the centred columns to those of the raw ones."""
    if not has_intercept:
        return coef
    shift = (coef[..., 1:] * center).sum(-1, keepdims=True)
    return coef - jnp.where(jnp.arange(coef.shape[-1]) == 0, shift, 0.0)


def is_estimable(columns: LinearOperator, null_vector: Array) -> Array:
    """Whether each row of centred columns is a combination of the fitted rows."""
    tolerance = 1 + _ENTRY_ROUNDING * (columns.bound_magnitudes() @ jnp.abs(null_vector))
    return jnp.abs(columns @ null_vector) <= tolerance


def _find_null_vector(gram: Array, whitening: Array, is_aliased: Array, noise: Array) -> Array:
    """For a Gram matrix with a unit diagonal, whose other columns have this `whitening`."""
    vector = jnp.where(is_aliased, generate_irregular_values(len(gram)) * lax.rsqrt(noise), 0.0)
    vector -= whitening @ (jnp.where(is_aliased, 0.0, gram @ vector) @ whitening)
    squares = noise * vector**2
    # A far entry in a new row would magnify the rounding error in its column's entry.
    vector = jnp.where(squares > _MIN_NULL_SQUARE, vector, 0.0)
    return vector * lax.rsqrt(jnp.maximum(squares.sum(), 1.0)) / _SPAN_TOLERANCE


class _Whitening(NamedTuple):
    basis: Array  # With the identity's rows and columns for the aliased columns.
    is_dense: Array
    is_aliased: Array


def _whiten_unaliased(gram: Array, noise: Array, is_penalized: bool) -> _Whitening:
    """A direction that is mostly `noise` is aliased, unless the slopes are penalized."""
    gram += jnp.diag(noise)  # This makes it definite.

    def run_pass(state: tuple[_Whitening, Array]) -> tuple[_Whitening, Array]:
        last, _ = state
        basis = compute_whitening(restrict_to_free(gram, ~last.is_aliased))
        is_dense = last.is_dense | ~(jnp.abs(basis).max() < _MAX_WHITENING_ENTRY)
        is_found = ~(noise @ basis**2 < 0.5) & ~last.is_aliased.any() & (not is_penalized)
        return _Whitening(basis, is_dense, last.is_aliased | is_found), is_found.any()

    initial = _Whitening(gram, jnp.array(False), jnp.zeros(len(gram), bool)), jnp.array(True)
    if is_penalized:
        return run_pass(initial)[0]
    # A second pass omits the aliased columns. A loop compiles the elimination only once.
    if len(gram) > get_tuning().eliminated_whitening_size:
        return run_pass(run_pass(initial))[0]
    return lax.while_loop(lambda state: unvmap_any(state[1]), run_pass, initial)[0]


def _find_aliased(gram: Array, noise: Array, is_penalized: bool, layout: Layout) -> _Whitening:
    """`_whiten_unaliased`, but with an identity basis unless a nonzero column may be aliased."""
    is_empty = (get_diagonal(gram) == 0) & (not is_penalized)
    trivial = _Whitening(jnp.eye(len(gram)), jnp.array(False), is_empty)
    if is_penalized:
        return trivial
    # This is the sum over the columns of what `_whiten_unaliased` tests in each.
    inverse = invert_definite(gram + jnp.diag(noise), ~is_empty, layout.diagonal_block)
    is_doubtful = unvmap_any(~(noise @ get_diagonal(inverse) < 0.5))
    return lax.cond(is_doubtful, lambda: _whiten_unaliased(gram, noise, False), lambda: trivial)


def _whiten_block(gram: Array, free: Array, indices: np.ndarray | None) -> tuple[Array, Array]:
    """The whitening of the `free` columns among `indices`, if they are nearly collinear, and
    otherwise the identity; and whether they are.
    """
    free = free if indices is None else free[indices]
    whitening = compute_whitening(restrict_to_free(_select_block(gram, indices), free))
    is_collinear = jnp.abs(whitening).max() > _MAX_WHITENING_ENTRY
    return jnp.where(is_collinear, whitening, jnp.eye(len(free))), is_collinear


class _DesignState(NamedTuple):
    next_stride: Array | int  # Zero once `design` is final.
    design: Design


def build_design(
    x: Array, weights: Array, *, layout: Layout, rounding: Array | float, penalty: Penalty | None
) -> Design:
    """Standardise the columns of `x`, whose entries have the relative error `rounding`.

    A prior on the slopes identifies every column. An L1 penalty needs a diagonal basis.
    """
    x, weights = lax.stop_gradient((x, weights))
    is_penalized = penalty is not None and penalty.involves_slopes
    has_l1 = penalty is not None and penalty.has_l1
    mixed_indices = _find_mixed_indices(x, layout.has_intercept)
    is_centered: np.ndarray | bool = layout.has_intercept
    if mixed_indices is not None:
        is_centered &= np.isin(np.arange(x.shape[-1]) + 1, mixed_indices)

    def sum_columns(weights: Array, x: Array) -> tuple[Array, Array]:
        weights = jnp.maximum(weights, 0)
        return weights.sum(), as_matrix(x).sum_entries(weights, jnp.asarray, jnp.zeros(x.shape[1]))

    count, sums = sum_weighted_chunks(sum_columns, layout, weights, x)
    mean = sums / jnp.where(count > 0, count, 1.0)
    is_finite = jnp.all(jnp.abs(mean) < MAX_ENTRY)
    center = jnp.where(is_finite & is_centered, mean, 0.0)

    def sum_products(weights: Array, x: Array) -> tuple[Array, Array]:
        z = center_columns(x, center, layout.has_intercept)
        return weights.sum(), z.sum_squares(weights) if has_l1 else z.sum_gram(weights, layout)

    def build_from_sample(stride: Array | int) -> Design:
        count, gram = sum_weighted_chunks(sum_products, layout, weights, x, stride=stride)
        gram = jnp.where(is_finite & (count > 0) & jnp.isfinite(count), gram / count, 0.0)
        squares = gram if has_l1 else get_diagonal(gram)
        center_squares = jnp.pad(center**2, (int(layout.has_intercept), 0))
        scale = lax.rsqrt(jnp.where(squares > 0, squares + _CENTERING_NOISE * center_squares, 1.0))
        if has_l1:
            is_aliased, is_dense = jnp.zeros(len(scale), bool), jnp.array(False)
            return Design(center, scale, is_dense, is_aliased, is_finite, 0.0 * is_aliased)
        gram = gram * jnp.outer(scale, scale)
        noise = ALIASED_VARIANCE + rounding**2 * (squares + center_squares) * scale**2
        if mixed_indices is None:
            whitening, is_dense, is_aliased = _whiten_unaliased(gram, noise, is_penalized)
            basis = scale[:, None] * jnp.where(is_dense, whitening, jnp.eye(len(scale)))
        else:
            noise += as_matrix(x).bound_summation_errors(layout.has_intercept)
            whitening, _, is_aliased = _find_aliased(gram, noise, is_penalized, layout)
            mixing, is_dense = _whiten_block(gram + jnp.diag(noise), ~is_aliased, mixed_indices)
            basis = _multiply_block(jnp.diag(scale), mixing, mixed_indices)
        # A constant column has no spread, so its tolerance is relative to its value.
        unit = jnp.where(squares > 0, scale, lax.rsqrt(center_squares + 1e-200))
        noise = jnp.where(squares > 0, noise, ALIASED_VARIANCE)
        null_vector = unit * _find_null_vector(gram, whitening, is_aliased, noise)
        is_dense |= is_aliased.any()
        indices = jax.tree.map(jnp.asarray, mixed_indices)
        return Design(center, basis, is_dense, is_aliased, is_finite, null_vector, indices)

    if layout.sample_stride == 1:
        return build_from_sample(1)

    def run_pass(state: _DesignState) -> _DesignState:
        # Columns that are far from collinear in a sample are so in all the rows.
        design = build_from_sample(state.next_stride)
        needs_all_rows = unvmap_any(design.is_dense) & (state.next_stride > 1)
        return _DesignState(jnp.where(needs_all_rows, 1, 0), design)

    placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(build_from_sample, 1))
    initial = _DesignState(layout.sample_stride, placeholder)
    return lax.while_loop(lambda state: state.next_stride > 0, run_pass, initial).design


class Location(NamedTuple):
    """For each column, statistics that a minority of far entries does not move."""

    median: Vectors  # Zero without an intercept.
    spread: Vectors  # The median of the nonzero distances from `median`.


def _sample_rows(x: Array, is_used: Array) -> Array:
    """One arbitrary used row from each residue class of the index, or NaN for a class with none.

    Unlike a cumulative count, this needs only reductions across devices.
    """
    row_count, sample_size = len(x), min(len(x), _MEDIAN_SAMPLE_SIZE)
    index = jnp.arange(row_count)
    keys = jnp.where(is_used, (index * _HASH_MULTIPLIER % 2**24) * row_count + index, -1)
    chosen = jnp.full(sample_size, -1).at[index % sample_size].max(keys)
    return jnp.where(chosen[:, None] < 0, jnp.nan, x[chosen % row_count].astype(float))


def _find_lower_median(values: Array) -> Array:
    """Each column's median, ignoring NaN. It is one of `values`, so that ties with it are exact."""
    return jnp.nanquantile(values, 0.5, axis=0, method="lower")


def locate_columns(x: Array, weights: Array, layout: Layout) -> Location:
    is_used = jnp.broadcast_to(weights > 0, len(x))
    sample = _sample_rows(as_matrix(x).get_dense_columns()[0], is_used)
    median = _find_lower_median(sample) * layout.has_intercept
    median = jnp.where(jnp.abs(median) < MAX_ENTRY, median, 0.0)
    spread = _find_lower_median(jnp.where(sample == median, jnp.nan, jnp.abs(sample - median)))
    median, spread = (_fill_sparse_columns(x, values) for values in (median, spread))

    def compute_logs(differences: Array) -> Array:
        distances = jnp.abs(clear_invalid_entries(differences))
        return jnp.log(jnp.where(distances > 0, distances, 1.0))

    def sum_log_distances(weights: Array, x: Array) -> tuple[Array, Array]:
        sum_entries = functools.partial(as_matrix(x).sum_entries, weights, center=median)
        return sum_entries(compute_logs), sum_entries(
            lambda d: 1.0 * (clear_invalid_entries(d) != 0)
        )

    # The sample may miss every entry of a sparse column, which then gets their geometric mean.
    log_sum, entry_count = sum_weighted_chunks(sum_log_distances, layout, is_used, x)
    spread = jnp.where(spread > 0, spread, jnp.exp(log_sum / entry_count))
    return Location(median, jnp.where((spread > 0) & (spread < MAX_ENTRY), spread, 1.0))


def compute_row_norms(x: Array, location: Location, layout: Layout) -> Array:
    """The factor, at least 1, by which each row lies beyond an ordinary distance."""

    def compute_norms(x: Array) -> Array:
        distances = as_matrix(x).compute_max_distances(location.median, location.spread)
        return jnp.clip(distances / _ORDINARY_DISTANCE, 1.0, MAX_ENTRY)

    return map_chunks(compute_norms, x, layout)


class _WhiteningState(NamedTuple):
    basis: Array
    pass_count: Array
    is_running: Array


def refine_basis(
    design: Design, x: Array, weights: Array, layout: Layout, penalty: Penalty | None
) -> Design:
    """`design`, with a basis that suits the rows at these `weights`, however far they are."""
    # A prior identifies collinear columns, and an L1 penalty allows only a rescaling.
    max_passes = _MAX_WHITENING_PASSES if penalty is None else int(not penalty.has_l1)
    identity, indices = jnp.eye(len(design.basis)), _find_mixed_indices(x, layout.has_intercept)

    def run_pass(state: _WhiteningState) -> _WhiteningState:
        def sum_products(weights: Array, x: Array) -> tuple[Array, Array]:
            columns = as_matrix(x).standardize_columns(
                design.center, layout.has_intercept, state.basis
            )
            return weights.sum(), columns.sum_gram(weights, layout)

        count, gram = sum_weighted_chunks(sum_products, layout, weights, x)
        is_free = ~design.is_aliased & (get_diagonal(gram) > 0)
        scale = lax.rsqrt(jnp.where(is_free, get_diagonal(gram), 1.0))
        basis = state.basis * jnp.where(is_free, scale * jnp.sqrt(count), 1.0)
        if not max_passes:
            return _WhiteningState(basis, state.pass_count, jnp.array(False))
        gram = gram * scale * scale[:, None] + ALIASED_VARIANCE * identity
        mixing, is_collinear = _whiten_block(gram, is_free, indices)
        basis = _multiply_block(basis, mixing, indices)
        pass_count = state.pass_count + 1
        return _WhiteningState(basis, pass_count, is_collinear & (pass_count < max_passes))

    initial = _WhiteningState(design.basis, jnp.zeros((), int), jnp.array(True))
    basis = lax.while_loop(lambda state: state.is_running, run_pass, initial).basis
    return design._replace(basis=basis, is_dense=jnp.array(True))
