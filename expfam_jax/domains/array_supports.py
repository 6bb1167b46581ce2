"""Sets of vectors, matrices and complex values, with constraints across their entries.

The engine stores a complex number as its real part followed by its imaginary part.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..backend.batching import Shape
from ..backend.platforms import get_tuning
from ..backend.reductions import mark_argmax, reduce_all, sum_entries
from ..numerics import cubature, linalg
from ..numerics.integral import Integrand
from .manifolds import Manifold
from .supports import Domain, Endpoint, Interval, Support

# The error that rounding to float32 may leave in a sum, a norm or a matrix's symmetry.
CONSTRAINT_TOLERANCE = 1e-5
# A drawn matrix stays this factor away from overflow and underflow, so that it can be factorised.
_RANGE_MARGIN = 16
# A bound, for each row, on the relative error of a Cholesky factorisation in float64.
_CHOLESKY_ERROR = 2e-15


def _divide_if_near_one(values: Array, norms: Array, epsilon: float) -> Array:
    return values / jnp.where(jnp.abs(norms - 1) <= 2 * epsilon, norms, 1.0)


class Sphere(Manifold, Domain):
    description = "the vectors of length 1"
    name, constraint_count, low, high = "sphere", 1, -1.0, 1.0

    def create_chart(self, integrand: Integrand) -> cubature.Chart:
        return cubature.create_sphere_chart(integrand, *self.get_shape(None))

    def contains_value(self, x: Array) -> Array:
        return jnp.abs(sum_entries(x * x) - 1) <= 2 * CONSTRAINT_TOLERANCE

    def get_example(self, size: int | None) -> Array:
        ones = jnp.ones(self.get_shape(size))
        return ones / math.sqrt(len(ones))

    def repair_rounding(self, values: Array, epsilon: float) -> Array:
        values = jnp.asarray(values, np.float32)
        return _divide_if_near_one(values, jnp.linalg.norm(values, axis=-1, keepdims=True), epsilon)

    def to_argument(self, x: Array) -> Array:
        # A high concentration would magnify the rounding error in the length.
        return self.from_unconstrained(x)

    def from_unconstrained(self, u: Array) -> Array:
        return u * lax.rsqrt(sum_entries(u * u))

    def to_unconstrained(self, x: Array) -> Array:
        return x

    def get_independent_mask(self, u: Array) -> Array:
        return ~mark_argmax(jnp.abs(u))


class Simplex(Domain):
    description = "the vectors of non-negative entries that sum to 1"
    ndim, low, high, has_boundary = 1, 0.0, 1.0, True

    def contains_value(self, x: Array) -> Array:
        return jnp.abs(sum_entries(jnp.where(x >= 0, x, jnp.nan)) - 1) <= CONSTRAINT_TOLERANCE

    def get_example(self, size: int | None) -> Array:
        ones = jnp.ones(self.get_shape(size))
        return ones / len(ones)

    def repair_rounding(self, values: Array, epsilon: float) -> Array:
        values = jnp.asarray(values, np.float32)
        return _divide_if_near_one(values, values.sum(-1, keepdims=True), epsilon)

    def from_unconstrained(self, u: Array) -> Array:
        return jax.nn.softmax(u)

    def to_unconstrained(self, x: Array) -> Array:
        return jnp.log(x)

    def get_independent_mask(self, u: Array) -> Array:
        return ~mark_argmax(u)

    def get_boundary_side(self, x: Array) -> Array:
        return jnp.where(x == 0, -1.0, 0.0)

    def find_nearest_boundary(self, x: Array) -> Array:
        return jnp.where(self.get_independent_mask(x) | (x == 0), -1.0, 0.0)

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        return jnp.maximum(x, float(np.finfo(dtype).tiny))


def _is_small_matrix_definite(x: Array) -> Array:
    """Test a matrix by elimination on scalars, which is one loop over a batch."""
    rows, flags = [jnp.unstack(row) for row in jnp.unstack(x)], []
    rest = {(i, i): row[i] for i, row in enumerate(rows)}
    for j, i in itertools.combinations(range(len(x)), 2):
        difference = rows[i][j] - rows[j][i]
        flags.append(difference / rows[j][j] * difference <= CONSTRAINT_TOLERANCE**2 * rows[i][i])
        rest[i, j] = rows[i][j] - difference / 2
    for k in range(len(x)):
        flags.append((rest[k, k] > 0) & (rest[k, k] <= np.finfo(float).max))
        for j, i in itertools.combinations_with_replacement(range(k + 1, len(x)), 2):
            rest[i, j] -= rest[i, k] / rest[k, k] * rest[j, k]
    return functools.reduce(operator.and_, flags)


class PositiveDefinite(Domain):
    """The coordinates are the Cholesky factor, with √2 times the log on its diagonal.

    That scaling makes a standard Gaussian's Fisher information the identity.
    """

    description = "the symmetric positive definite matrices"
    ndim = 2

    def contains_value(self, x: Array) -> Array:
        if len(x) <= get_tuning().unrolled_matrix_size:
            return _is_small_matrix_definite(x)
        scales = jnp.sqrt(linalg.get_diagonal(x))
        is_symmetric = jnp.abs(x - x.T) <= CONSTRAINT_TOLERANCE * jnp.outer(scales, scales)
        pivots = linalg.get_diagonal(linalg.compute_cholesky(x))
        return reduce_all(is_symmetric) & reduce_all((pivots > 0) & (pivots < jnp.inf))

    def get_example(self, size: int | None) -> Array:
        return jnp.eye(self.get_shape(size)[0])

    def _build_factor(self, u: Array) -> Array:
        return jnp.tril(u, -1) + jnp.diag(jnp.exp(linalg.get_diagonal(u) / math.sqrt(2)))

    def from_unconstrained(self, u: Array) -> Array:
        factor = self._build_factor(u)
        return factor @ factor.T

    def to_unconstrained(self, x: Array) -> Array:
        factor = linalg.compute_cholesky(x)
        return jnp.tril(factor, -1) + jnp.diag(math.sqrt(2) * lax.log(linalg.get_diagonal(factor)))

    def get_independent_mask(self, u: Array) -> Array:
        return jnp.tri(len(u), dtype=bool)

    def get_bounds(self, size: int | None) -> tuple[ArrayLike, ArrayLike]:
        return np.where(np.eye(self.get_shape(size)[0]), 0.0, -np.inf), math.inf

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        """Add as much to the diagonal as rounding could take from the smallest eigenvalue."""
        limits, size = np.finfo(dtype), len(x)
        x = (
            (x + x.T)
            / 2
            / jnp.maximum(jnp.diag(x).max() / (float(limits.max) / _RANGE_MARGIN), 1.0)
        )
        relative_error = size * max(float(limits.eps), _CHOLESKY_ERROR)
        return x + jnp.diag(relative_error * jnp.diag(x) + _RANGE_MARGIN * float(limits.tiny))


class LowerCholesky(Support):
    description = "the lower triangular matrices with a positive diagonal"
    ndim = 2

    def contains_value(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x) & (x == jnp.tril(x))) & jnp.all(jnp.diag(x) > 0)

    def get_example(self, size: int | None) -> Array:
        return jnp.eye(size or 0)


class Compositions(Support):
    """Vectors of counts with a fixed `total`, which may be traced."""

    ndim, is_discrete, is_integer, low = 1, True, True, 0

    def __init__(self, total: Endpoint, description: str = "") -> None:
        self.high = total
        self.description = description or f"the vectors of counts that sum to {total}"

    def contains_value(self, x: Array) -> Array:
        return sum_entries(jnp.where((x >= 0) & (x == jnp.floor(x)), x, jnp.nan)) == self.high

    def get_example(self, size: int | None) -> Array:
        return jnp.where(jnp.arange(size or 0) == 0, self.high, 0.0)


_MATRICES = PositiveDefinite()


class MeanAndCovariance(Domain):
    """A vector as the first row, above a positive definite matrix; or a mean and a variance."""

    def __init__(self, ndim: int) -> None:
        self.ndim = ndim
        self.description = (
            "the matrices with any first row, above a symmetric positive definite matrix"
            if ndim == 2
            else "the pairs of a real and a positive number"
        )

    def get_shape(self, size: int | None) -> Shape:
        return ((size or 0) + 1, size or 0) if self.ndim == 2 else (2,)

    def infer_event_size(self, shape: Shape) -> int | None:
        return shape[-1] if self.ndim == 2 else None

    def _map_blocks(
        self,
        x: Array,
        map_matrix: Callable[[Array], Array],
        map_mean: Callable[[Array], Array] = lambda mean: mean,
    ) -> Array:
        rows = x.reshape(len(x), -1)
        return jnp.concatenate([map_mean(rows[:1]), map_matrix(rows[1:])]).reshape(x.shape)

    def contains_value(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x[0])) & _MATRICES.contains_value(x[1:].reshape(len(x) - 1, -1))

    def from_unconstrained(self, u: Array) -> Array:
        return self._map_blocks(u, _MATRICES.from_unconstrained)

    def to_unconstrained(self, x: Array) -> Array:
        return self._map_blocks(x, _MATRICES.to_unconstrained)

    def get_independent_mask(self, u: Array) -> Array:
        return self._map_blocks(
            u, _MATRICES.get_independent_mask, lambda mean: jnp.ones(mean.shape, bool)
        )

    def round_inward(self, x: Array, dtype: np.dtype) -> Array:
        limit = math.sqrt(np.finfo(dtype).max)
        # The mean shrinks with a clipped variance, or it would be an outlier that dominates a fit.
        factor = jnp.maximum(jnp.abs(x[1:]).max() / limit**2 * _RANGE_MARGIN, 1.0) ** -0.5
        return self._map_blocks(
            x, lambda matrix: _MATRICES.round_inward(matrix, dtype), lambda mean: mean * factor
        )


def _get_array_module(value: object) -> ModuleType:
    """Return NumPy for host data, which then stay on the host and are not rounded."""
    return jnp if isinstance(value, Array) else np


def to_complex_covariance(covariance: Array) -> Array:
    """Return E[z zᴴ] from the covariance of the real and imaginary parts of a centred z."""
    real = covariance[..., ::2, ::2] + covariance[..., 1::2, 1::2]
    return lax.complex(real, covariance[..., 1::2, ::2] - covariance[..., ::2, 1::2])


class Complex(Interval):
    """Complex scalars or vectors."""

    is_complex = True

    def __init__(self, is_vector: bool) -> None:
        description = f"the finite complex {'vectors' if is_vector else 'numbers'}"
        super().__init__(-math.inf, math.inf, description, ndim=1)
        self.is_vector = is_vector

    def get_shape(self, size: int | None) -> Shape:
        return (2 * (size or 0) if self.is_vector else 2,)

    def get_public_shape(self, size: int | None) -> Shape:
        return (size or 0,) * self.is_vector

    def infer_event_size(self, shape: Shape) -> int | None:
        return shape[-1] // 2 if self.is_vector else None

    def encode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        if np.ndim(value) < self.is_vector:
            return value
        parts = _get_array_module(value).stack([value.real, value.imag], -1)
        return parts.reshape(*value.shape[:-1], 2 * value.shape[-1]) if self.is_vector else parts

    def decode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        numbers = value[..., ::2] + 1j * value[..., 1::2]
        return numbers if self.is_vector else numbers[..., 0]


class Disc(Complex):
    def __init__(self) -> None:
        super().__init__(is_vector=False)
        self.description = "the complex numbers of modulus below 1"

    def contains_value(self, x: Array) -> Array:
        return jnp.sum(x * x) < 1

    def from_unconstrained(self, u: Array) -> Array:
        return u * lax.rsqrt(1 + jnp.sum(u * u))

    def to_unconstrained(self, x: Array) -> Array:
        return x * lax.rsqrt(1 - jnp.sum(x * x))

    def get_bounds(self, size: int | None) -> tuple[ArrayLike, ArrayLike]:
        return -1.0, 1.0


class Hermitian(PositiveDefinite):
    """A matrix is stored as the covariance of the real and imaginary parts of a circular vector."""

    description = "the Hermitian positive definite matrices"
    is_complex = True

    def get_shape(self, size: int | None) -> Shape:
        return super().get_shape(2 * (size or 0))

    def get_public_shape(self, size: int | None) -> Shape:
        return super().get_shape(size)

    def infer_event_size(self, shape: Shape) -> int:
        return shape[-1] // 2

    def encode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        if np.ndim(value) < 2:
            return value
        stack, (real, imaginary) = _get_array_module(value).stack, (value.real / 2, value.imag / 2)
        blocks = stack([stack([real, -imaginary], -1), stack([imaginary, real], -1)], -3)
        return blocks.reshape(*value.shape[:-2], 2 * value.shape[-2], 2 * value.shape[-1])

    def decode_value[A: (Array, np.ndarray)](self, value: A) -> A:
        imaginary = value[..., 1::2, ::2] * ~np.eye(value.shape[-1] // 2, dtype=bool)
        return 2 * (value[..., ::2, ::2] + 1j * imaginary)

    def from_unconstrained(self, u: Array) -> Array:
        columns = self._build_factor(jnp.where(self.get_independent_mask(u), u, 0.0))[:, ::2]
        rotated = linalg.multiply_by_i(columns)
        return columns @ columns.T + rotated @ rotated.T

    def get_independent_mask(self, u: Array) -> Array:
        rows, columns = np.indices(u.shape)
        return jnp.asarray((rows >= columns) & (columns % 2 == 0) & (rows != columns + 1))
