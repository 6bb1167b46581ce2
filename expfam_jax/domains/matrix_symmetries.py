"""Symmetries under invertible linear maps, for families with a covariance parameter."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping

import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.chunking import apply_to_each
from ..backend.trees import Tree
from ..numerics import linalg
from .supports import Support
from .symmetries import Average, Standardization, Symmetry, ToNatural, Values, map_by_name

# The name under which a distribution may hold the Cholesky factor of its covariance.
FACTOR = "scale_tril"

# A variance below this fraction of the mean square that it was taken from is rounding error.
SINGULAR_VARIANCE = 1e-13
# In standardised coordinates, a variance at which the data say almost nothing about the location.
DIFFUSE_VARIANCE = 1e8
# A squared pivot below this fraction of its diagonal entry could become negative by rounding.
_NEAR_SINGULAR_PIVOT = 1e-12
# A bound, for each row, on the relative error of forming a matrix from its Cholesky factor.
_PRODUCT_ERROR = 2e-15

type _ArrayFunction = Callable[[Array], Array]


def _apply_as_vector(function: _ArrayFunction) -> _ArrayFunction:
    return lambda value: function(jnp.atleast_1d(value)).reshape(value.shape)


def _apply_as_matrix(function: _ArrayFunction) -> _ArrayFunction:
    return lambda value: function(jnp.atleast_2d(value)).reshape(value.shape)


def _combine_variances(sigma: Array, on_diagonal: Array, off_diagonal: Array) -> Array:
    """Return the variances of a random matrix's entries, given those of its whitened form."""
    diagonal = linalg.get_diagonal(sigma)
    return (
        off_diagonal * jnp.outer(diagonal, diagonal) + (on_diagonal - off_diagonal) * sigma * sigma
    )


class Linear(Symmetry):
    """A symmetry that takes the parameter `location` to a + Bμ, and `covariance` to BΣBᵀ."""

    @property
    def matrix_parameter_names(self) -> set[str]:
        return self.parameter_names

    def _map_parameters(
        self, values: Values, map_location: _ArrayFunction, map_covariance: _ArrayFunction
    ) -> Values:
        functions = {self.location: map_location, self.covariance: _apply_as_matrix(map_covariance)}
        return map_by_name(values, functions)

    def _compute_factor(self, values: Values) -> Array:
        """The B that takes the identity to the parameter `covariance`."""
        if FACTOR in values:
            return values[FACTOR]
        return linalg.compute_cholesky(jnp.atleast_2d(values[self.covariance]))

    def _standardize_matrix(self, factor: Array, values: Values) -> Array:
        if FACTOR not in values:
            return linalg.whiten_matrix(factor, jnp.atleast_2d(values[self.covariance]))
        root = linalg.solve_lower(factor, values[FACTOR])
        return root @ root.T

    def _unstandardize_matrix(self, standardization: Standardization, matrix: Array) -> Array:
        return standardization.unstandardize_covariance(matrix)

    def _compute_location_variances(self, sigma: Array) -> Array:
        """The diagonal of BBᵀ, to which the variances of the location are proportional."""
        return linalg.get_diagonal(sigma)

    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        standard = self._map_parameters(values, jnp.zeros_like, lambda sigma: jnp.eye(len(sigma)))
        shift = jnp.atleast_1d(values[self.location]) if self.location else None
        return Standardization(shift, self._compute_factor(values)), to_natural(standard)

    def standardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        def whiten_covariance(covariance: Array) -> Array:
            factor = standardization.scale
            return covariance if factor is None else self._standardize_matrix(factor, values)

        map_location = _apply_as_vector(standardization.to_standard)
        return self._map_parameters(values, map_location, whiten_covariance)

    def unstandardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        map_location = _apply_as_vector(standardization.from_standard)
        map_covariance = functools.partial(self._unstandardize_matrix, standardization)
        return self._map_parameters(values, map_location, map_covariance)

    def remove_whitening(
        self, standardization: Standardization, mean: Tree
    ) -> tuple[Standardization, Tree]:
        if not standardization.is_matrix:
            return standardization, mean
        factor = jnp.asarray(standardization.scale)
        scale = jnp.diag(jnp.linalg.norm(factor, axis=1))
        whitening = Standardization(None, factor / jnp.diag(scale)[:, None])
        mean = whitening.apply_scale(mean[0]), whitening.unstandardize_covariance(mean[1])
        return standardization._replace(scale=scale), mean

    def is_isotropic(self, free_names: Collection[str], has_hint: bool = False) -> bool:
        return self.covariance in free_names

    def compute_variances(
        self,
        values: Values,
        multiply_covariance: Callable[[Values], Values],
        free_names: Collection[str],
    ) -> Values:
        sigma, result = values[self.covariance], {}
        spread = self._compute_location_variances(jnp.atleast_2d(sigma))
        zeros = {name: jnp.zeros_like(values[name]) for name in free_names}
        probes = {
            name: zeros | {name: zero.at[(0,) * zero.ndim].set(1.0)} for name, zero in zeros.items()
        }
        # By symmetry the location is uncorrelated with the covariance, so one product serves both.
        # This weight gives the two parts of that product comparable rounding errors.
        weight, probe_names = jnp.ones(()), {name: name for name in free_names}
        if self.location in free_names and self.covariance in free_names:
            weight, probe_names[self.location] = sigma[0, 0] / jnp.sqrt(spread[0]), self.covariance
            location_probe = probes.pop(self.location)[self.location]
            probes[self.covariance][self.location] = weight * location_probe
        products = apply_to_each(multiply_covariance, list(probes.values()))
        columns = dict(zip(probes, products, strict=True))
        for name, probe_name in probe_names.items():
            column = columns[probe_name][name]
            if name == self.covariance:
                result[name] = self.compute_entry_variances(sigma, column)
            else:
                ratios = spread / spread[0] / weight if name == self.location else 1.0
                result[name] = column.ravel()[0] * ratios
        return result

    def compute_entry_variances(self, sigma: Array, column: Array) -> Array:
        """Return the variances of a random matrix that is isotropic once whitened by `sigma`.

        Its covariance then has two unknown constants. `column`, the covariance of each entry with
        the first, determines them.
        """
        diagonal = linalg.get_diagonal(sigma)
        if len(sigma) == 1:
            return column
        first, cross = linalg.get_diagonal(column)[:2] / (diagonal[0] * diagonal[:2])
        off_diagonal = (first - cross) / (2 * (1 - sigma[0, 1] ** 2 / (diagonal[0] * diagonal[1])))
        return _combine_variances(sigma, first, off_diagonal)


@dataclasses.dataclass(frozen=True)
class Affine(Linear):
    """A family of vectors, whose T is (x, xxᵀ), is closed under x → a + Bx.

    Args:
        location: the name of the parameter that is transformed as x is.
        covariance: the name of the parameter Σ that becomes BΣBᵀ.
    """

    location: str = dataclasses.field()
    covariance: str = dataclasses.field()

    has_center = is_quadratic = has_outer_product = True

    def project_matrix(self, matrix: Array) -> Array:
        """Project a matrix onto the subspace in which the second component of T lies."""
        return (matrix + matrix.T) / 2

    def project_statistic(self, tree: Tree) -> Tree:
        return tree[0], self.project_matrix(tree[1])

    def is_isotropic(self, free_names: Collection[str], has_hint: bool = False) -> bool:
        return True

    def compute_observation_mean(self, values: Values, standard_mean: Array) -> Array:
        # z is invariant under rotation, so its mean is 0, and its covariance is a multiple of I.
        return values[self.location]

    def compute_observation_variances(
        self, values: Values, compute_covariance: Callable[[int, int], Array]
    ) -> Array:
        sigma = values[self.covariance]
        return compute_covariance(0, 0) * linalg.get_diagonal(sigma)

    def make_diffuse(self, values: Values) -> Values:
        return map_by_name(
            values, {self.covariance: lambda sigma: DIFFUSE_VARIANCE * jnp.eye(len(sigma))}
        )

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        # `refine_standardization` whitens the summary, which costs less than whitening the data.
        return Standardization(average(lambda x: x))

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [1]

    def refine_standardization(
        self, standardization: Standardization, mean: Tree, fixed_params: Values
    ) -> tuple[Standardization, Tree, Array]:
        center = first = mean[0]
        if self.location in fixed_params:
            center = standardization.to_standard(fixed_params[self.location])
        center = lax.stop_gradient(center)
        offset = first - center
        second = mean[1] - self.project_matrix(jnp.outer(first, first) - jnp.outer(offset, offset))
        covariance = lax.stop_gradient(fixed_params.get(self.covariance, second))
        factor = linalg.compute_cholesky(covariance)
        noise = (
            0.0
            if self.covariance in fixed_params
            else SINGULAR_VARIANCE * linalg.get_diagonal(mean[1])
        )
        has_full_rank = jnp.all(linalg.get_diagonal(factor) ** 2 > noise)
        diagonal = linalg.get_diagonal(second)
        variances = jnp.where(diagonal > noise, diagonal, 1.0)
        factor = jnp.where(has_full_rank, factor, jnp.diag(jnp.sqrt(lax.stop_gradient(variances))))
        mean = (linalg.solve_lower(factor, offset), linalg.whiten_matrix(factor, second))
        return Standardization(standardization.from_standard(center), factor), mean, has_full_rank


class ComplexAffine(Affine):
    """`Affine` for a complex x and B. The second component of T is the circular part of xxᵀ.

    Args:
        location: the name of the parameter that is transformed as x is.
        covariance: the name of the parameter Σ that becomes BΣBᴴ.
    """

    has_outer_product = False

    def project_matrix(self, matrix: Array) -> Array:
        return linalg.extract_circular_part(super().project_matrix(matrix))

    def compute_entry_variances(self, sigma: Array, column: Array) -> Array:
        diagonal = linalg.get_diagonal(sigma)
        pattern = jnp.outer(diagonal, diagonal) + sigma**2 - linalg.multiply_by_i(sigma) ** 2
        return column[0, 0] / pattern[0, 0] * pattern


@dataclasses.dataclass(frozen=True)
class Congruence(Linear):
    """A family of matrices is closed under x → BxBᵀ.

    Args:
        covariance: the name of the parameter Σ that becomes BΣBᵀ.
        location: for an x that has a first row μ above the matrix, the name of the parameter that
            is transformed as μ → a + Bμ.
        inverse: whether T holds the inverse of the matrix, whose own mean may then be infinite.
    """

    covariance: str = dataclasses.field()
    location: str = ""
    inverse: bool = False

    def _split_observation(self, x: Array) -> tuple[Array, Array]:
        rows = x.reshape(len(x), -1)
        return rows[0], rows[1:] if self.location else rows

    def _map_observation(
        self, x: Array, map_mean: _ArrayFunction, map_matrix: _ArrayFunction
    ) -> Array:
        mean, matrix = self._split_observation(x)
        if not self.location:
            return map_matrix(matrix)
        return jnp.concatenate([map_mean(mean)[None], map_matrix(matrix)]).reshape(x.shape)

    def _compute_standard_root(self, factor: Array, matrix: Array) -> Array:
        """A triangular R such that RRᵀ is the standardised `matrix` of an observation."""
        return linalg.solve_lower(factor, linalg.compute_cholesky(matrix))

    def _compute_matrix_statistic(self, matrix: Array) -> Array:
        return linalg.invert_with_log_det(matrix)[0] if self.inverse else matrix

    def standardize_observation(self, standardization: Standardization, x: Array) -> Array:
        if (factor := standardization.scale) is None:
            return x

        def whiten_matrix(matrix: Array) -> Array:
            root = self._compute_standard_root(factor, matrix)
            diagonal = jnp.sum(root**2, 1)
            # A nearly singular matrix must stay positive definite after rounding.
            is_near_singular = jnp.any(jnp.diag(root) ** 2 < _NEAR_SINGULAR_PIVOT * diagonal)
            return root @ root.T + jnp.diag(
                is_near_singular * _PRODUCT_ERROR * len(root) * diagonal
            )

        return self._map_observation(x, standardization.to_standard, whiten_matrix)

    def unstandardize_observation(self, standardization: Standardization, z: Array) -> Array:
        return self._map_observation(
            z, standardization.from_standard, standardization.unstandardize_covariance
        )

    def compute_log_jacobian(
        self, standardization: Standardization, event_shape: Shape
    ) -> Array | float:
        return (event_shape[0] + 1) * super().compute_log_jacobian(standardization, event_shape)

    def compute_observation_mean(self, values: Values, standard_mean: Array) -> Array | None:
        # z is invariant under rotation, so its mean is a multiple of the identity.
        sigma = values[self.covariance]
        return None if self.location else standard_mean[0, 0] * ((sigma + sigma.T) / 2)

    def compute_observation_variances(
        self, values: Values, compute_covariance: Callable[[int, int], Array]
    ) -> Array | None:
        if self.location:
            return None
        sigma = values[self.covariance]
        first, cross = compute_covariance(0, 0), compute_covariance(0, sigma.size - 1)
        return _combine_variances((sigma + sigma.T) / 2, first, (first - cross) / 2)

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        def compute_statistic(x: Array) -> tuple[Array, Array]:
            mean, matrix = self._split_observation(x)
            matrix = self._compute_matrix_statistic(matrix)
            return matrix @ mean if self.inverse else mean, matrix

        def compute_shift_and_factor(mean: Array, matrix: Array) -> tuple[Array, Array]:
            matrix = linalg.invert_with_log_det(matrix)[0] if self.inverse else matrix
            factor = linalg.compute_cholesky(matrix)
            is_regular = jnp.abs(linalg.compute_triangular_log_det(factor)) < math.inf
            mean = jnp.where(is_regular, matrix @ mean if self.inverse else mean, 0.0)
            return mean, jnp.where(is_regular, factor, jnp.eye(len(factor)))

        compute_batch = jnp.vectorize(compute_shift_and_factor, signature="(d),(d,d)->(d),(d,d)")
        shift, factor = compute_batch(*average(compute_statistic))
        return Standardization(shift if self.location else None, factor)

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [1, 2] if self.location else [2]
