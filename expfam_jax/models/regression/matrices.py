"""The raw design matrix X of one fit, whether it is a dense array or is stored sparsely."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.batching import Shape
from ...backend.branches import unvmap_any
from ...backend.placement import AnyArray
from ...backend.precision import jit_in_float64
from ...backend.trees import Tree
from ...backend.tuning import Tuning
from ...inputs.messages import find_first_true
from .data import Layout
from .operators import DenseOperator, LinearOperator

# A larger entry of X could overflow in a Hessian.
MAX_ENTRY = 1e140


class DesignMatrix(abc.ABC):
    """What a regression reads of `RegressionData.x`, which `as_matrix` converts to this class.

    `x` itself has only `len`, `shape`, `ndim`, `dtype` and `astype` in common with an array.
    """

    @abc.abstractmethod
    def get_dense_columns(self) -> tuple[Array, np.ndarray | None]:
        """The columns that are stored densely, and their indices unless they are all of X.

        Only these are centred and orthogonalised, since that would fill in a sparse column.
        """

    def adapt_layout(self, layout: Layout, tuning: Tuning, class_count: int) -> Layout:
        """`layout`, which was chosen for a dense matrix of this shape, adapted to the storage."""
        return layout

    def bound_summation_errors(self, has_intercept: bool) -> Array | float:
        """For each column, the relative error of a sum over rows, beyond that of a dense sum."""
        return 0.0

    @abc.abstractmethod
    def find_invalid_entry(self, row_mask: np.ndarray) -> tuple[float, Shape] | None:
        """The value and index of the first invalid entry in these rows, for concrete data."""

    @abc.abstractmethod
    def find_finite_rows(self) -> Array: ...

    @abc.abstractmethod
    def sum_entries(
        self, weights: Array, function: Callable[[Array], Array], center: Array
    ) -> Array:
        """Each column's Σ w · f(x − center) over the rows with w > 0, where f(0) = 0.

        `center` must be 0 in the sparse columns.
        """

    @abc.abstractmethod
    def compute_max_distances(self, center: Array, spread: Array) -> Array:
        """Each row's largest finite |x − center| / spread, for a `center` as in `sum_entries`."""

    @abc.abstractmethod
    def center_columns(self, center: Array, has_intercept: bool) -> LinearOperator:
        """The intercept's column and X − `center`, in float64.

        An excluded row may hold anything, so each entry that is not finite becomes 0.
        """

    @abc.abstractmethod
    def standardize_columns(
        self, center: Array, has_intercept: bool, basis: Array, is_dense: Array | None = None
    ) -> LinearOperator:
        """The centred columns times `basis`, which must be that of a `Design` of this matrix.

        If `is_dense` is given and false, only the diagonal of `basis` need be read. A vector
        stands for a diagonal matrix.
        """


@dataclasses.dataclass(frozen=True)
class DenseMatrix(DesignMatrix):
    entries: Array

    @override
    def get_dense_columns(self) -> tuple[Array, None]:
        return self.entries, None

    @override
    def find_invalid_entry(self, row_mask: np.ndarray) -> tuple[float, Shape] | None:
        return find_invalid_entry(self.entries, row_mask[..., None])

    @override
    def find_finite_rows(self) -> Array:
        return jnp.isfinite(self.entries).all(-1)

    @override
    def sum_entries(
        self, weights: Array, function: Callable[[Array], Array], center: Array
    ) -> Array:
        return weights @ jnp.where(weights[:, None] > 0, function(self.entries - center), 0.0)

    @override
    def compute_max_distances(self, center: Array, spread: Array) -> Array:
        return (jnp.abs(clear_invalid_entries(self.entries, center)) / spread).max(1, initial=0.0)

    @override
    def center_columns(self, center: Array, has_intercept: bool) -> DenseOperator:
        z = clear_invalid_entries(jnp.asarray(self.entries, float), center)
        return DenseOperator(jnp.pad(z, ((0, 0), (int(has_intercept), 0)), constant_values=1.0))

    @override
    def standardize_columns(
        self, center: Array, has_intercept: bool, basis: Array, is_dense: Array | None = None
    ) -> DenseOperator:
        z = self.center_columns(center, has_intercept).entries
        if basis.ndim == 1:
            return DenseOperator(z * basis)
        if is_dense is None:
            return DenseOperator(z @ basis)
        # XLA would not vectorise the loop over the rows with `get_diagonal` fused into it.
        return DenseOperator(
            lax.cond(unvmap_any(is_dense), lambda: z @ basis, lambda: z * jnp.diag(basis))
        )


def clear_invalid_entries(x: Array, center: Array | float = 0.0) -> Array:
    """x − center, with 0 for each entry of `x` that is not finite or is beyond `MAX_ENTRY`."""
    return jnp.where(jnp.abs(x) < MAX_ENTRY, x - center, 0.0)


def find_invalid_entry(values: AnyArray, is_included: np.ndarray) -> tuple[float, Shape] | None:
    if not np.any(is_invalid := ~(np.abs(values) < MAX_ENTRY) & is_included):
        return None
    index = find_first_true(is_invalid)
    return np.broadcast_to(values, is_invalid.shape)[index], index


@functools.partial(jit_in_float64, widens=False)
def _expand_columns(x: Tree, indices: Array) -> Array:
    columns = x.center_columns(jnp.zeros(x.shape[-1]), False).select_columns(indices)
    return jnp.where(x.find_finite_rows()[:, None], columns.to_dense(), jnp.nan)


def take_columns(x: Tree, indices: np.ndarray) -> Array:
    """A few columns of `x`, as a dense array."""
    return _expand_columns(x, indices) if isinstance(x, DesignMatrix) else x[..., indices]


def as_matrix(x: Tree) -> DesignMatrix:
    return x if isinstance(x, DesignMatrix) else DenseMatrix(x)
