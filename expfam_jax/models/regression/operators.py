"""A design's centred or standardised columns, as the products that a regression needs of them."""

import abc
from typing import Self, override

import jax.numpy as jnp
from jax import Array

from ...backend.trees import pytree
from .data import Layout, compute_gram


class LinearOperator(abc.ABC):
    """A matrix Z of shape (n, p), which need not be stored densely. z is one of its rows.

    `Z @ matrix` takes the shapes (p,) and (p, k), and `values @ Z` takes (..., n).
    """

    __array_ufunc__ = None  # NumPy then defers to `__rmatmul__`.

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def __matmul__(self, matrix: Array) -> Array: ...

    @abc.abstractmethod
    def __rmatmul__(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def bound_magnitudes(self) -> Self:
        """A matrix whose entries are the magnitudes of the terms that sum to those of Z."""

    @abc.abstractmethod
    def divide_rows(self, divisors: Array) -> Self: ...

    @abc.abstractmethod
    def select_columns(self, indices: Array) -> Self:
        """The columns at these distinct `indices`, which may be traced."""

    @abc.abstractmethod
    def sum_squares(self, weights: Array) -> Array:
        """Σ w z², of shape (p,)."""

    @abc.abstractmethod
    def sum_gram(self, weights: Array, layout: Layout) -> Array:
        """Σ w ⊗ zzᵀ, of shape (kp, kp), for `weights` of shape (n,) or (n, k, k)."""

    @abc.abstractmethod
    def sum_cross(self, weights: Array, other: LinearOperator) -> Array:
        """Σ w ⊗ zuᵀ, of shape (..., p, q), for `weights` (..., n) and the rows u of `other`."""

    @abc.abstractmethod
    def sum_groups(self, values: Array, codes: Array, group_count: int) -> Array:
        """Σ v ⊗ z in each group, of shape (group_count, ..., p), for `values` of shape (n, ...).

        A row whose code is not in `range(group_count)` is ignored.
        """

    @abc.abstractmethod
    def compute_quadratic_forms(self, matrix: Array, other: LinearOperator | None = None) -> Array:
        """Each row's zᵀMu, of shape (n, ...), for a `matrix` of shape (..., p, q).

        u is the same row of `other`, and by default z.
        """

    @abc.abstractmethod
    def take_rows(self, indices: Array) -> Array:
        """A few rows, as a dense array."""

    @abc.abstractmethod
    def to_dense(self) -> Array:
        """All the entries. For a sparse design they may not fit in memory."""


@pytree
class DenseOperator(LinearOperator):
    entries: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries.shape[0], self.entries.shape[1]

    @override
    def __matmul__(self, matrix: Array) -> Array:
        return self.entries @ matrix

    @override
    def __rmatmul__(self, values: Array) -> Array:
        return values @ self.entries

    @override
    def bound_magnitudes(self) -> DenseOperator:
        return DenseOperator(jnp.abs(self.entries))

    @override
    def divide_rows(self, divisors: Array) -> DenseOperator:
        return DenseOperator(self.entries / divisors[:, None])

    @override
    def select_columns(self, indices: Array) -> DenseOperator:
        return DenseOperator(self.entries[:, indices])

    @override
    def sum_squares(self, weights: Array) -> Array:
        return weights @ (self.entries * self.entries)

    @override
    def sum_gram(self, weights: Array, layout: Layout) -> Array:
        return compute_gram(self.entries, weights, layout)

    @override
    def sum_cross(self, weights: Array, other: LinearOperator) -> Array:
        return (weights[..., None, :] * self.entries.T) @ other

    @override
    def sum_groups(self, values: Array, codes: Array, group_count: int) -> Array:
        terms = values[..., None] * jnp.expand_dims(self.entries, range(1, values.ndim))
        totals = jnp.zeros((group_count, *terms.shape[1:]))
        return totals.at[codes].add(terms, mode="drop", wrap_negative_indices=False)

    @override
    def compute_quadratic_forms(self, matrix: Array, other: LinearOperator | None = None) -> Array:
        if isinstance(other := other or self, DenseOperator):
            return jnp.einsum("np,...pq,nq->n...", self.entries, matrix, other.entries)
        return other.compute_quadratic_forms(matrix.mT, self)

    @override
    def take_rows(self, indices: Array) -> Array:
        return self.entries[indices]

    @override
    def to_dense(self) -> Array:
        return self.entries
