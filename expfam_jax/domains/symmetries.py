"""Transformations of x under which a family is closed, and which therefore standardise it."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..backend.batching import Shape
from ..backend.reductions import find_maximum, sum_entries
from ..backend.trees import Tree
from ..numerics import linalg
from ..numerics.elementary import log
from .supports import Support

Values = dict[str, Array]
ToNatural = Callable[[Values], Tree]
# Maps a function of one observation to its mean over the data.
Average = Callable[[Callable[[Array], Tree]], Tree]

# In standardised coordinates, a scale at which the data say almost nothing about the location.
_DIFFUSE_SCALE = 1e6


class Standardization(NamedTuple):
    """The coordinates z in which x = shift + scale · z. `scale` may be lower triangular."""

    shift: Array | None = None
    scale: Array | None = None

    @property
    def is_matrix(self) -> bool:
        return self.scale is not None and self.scale.ndim == 2

    def to_standard(self, x: Array) -> Array:
        x = x if self.shift is None else x - self.shift
        if self.scale is None:
            return x
        return linalg.solve_lower(self.scale, x) if self.is_matrix else x / self.scale

    def apply_scale(self, z: Array) -> Array:
        if self.scale is None:
            return z
        if not self.is_matrix:
            return self.scale * z
        return linalg.multiply_vector(self.scale, z) if z.ndim == 1 else self.scale @ z

    def from_standard(self, z: Array) -> Array:
        return self.apply_scale(z) if self.shift is None else self.shift + self.apply_scale(z)

    def unstandardize_covariance(self, covariance: Array) -> Array:
        if not self.is_matrix:
            return self.apply_scale(self.apply_scale(covariance))
        product = self.apply_scale(self.apply_scale(covariance).T)
        return (product + product.T) / 2


class Symmetry:
    """The trivial symmetry, and the interface of the others.

    In each method, `values` holds a distribution's named parameters.
    """

    # The parameters that the symmetry transforms. An empty name means that there is none.
    # A dataclass redeclares its own with `field()`, so that they do not inherit this default.
    location = scale = covariance = angle = ""

    has_center = False  # Whether `location` is a point in the space of x.
    normalized = False  # Whether A is 0 at the η that the named parameters give.
    is_discrete = False  # Whether the standardisation is a step function of η.
    is_shift_invariant = False  # Whether adding a constant to η keeps the distribution.
    is_quadratic = False  # Whether T is x, and a projection of xxᵀ.
    has_outer_product = False  # Whether T is exactly (x, xxᵀ).

    @property
    def parameter_names(self) -> set[str]:
        """The parameters that standardisation sets to 0, 1 or the identity."""
        return {self.location, self.scale, self.covariance, self.angle} - {""}

    @property
    def matrix_parameter_names(self) -> set[str]:
        """The parameters that the symmetry transforms, if it multiplies x by matrices."""
        return set()

    @property
    def center(self) -> str:
        """The parameter to which x → x + a adds a, for every a in the space of x."""
        return self.location if self.has_center else ""

    @property
    def is_trivial(self) -> bool:
        return not (self.parameter_names or self.is_discrete or self.is_shift_invariant)

    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        """Return the standardisation that makes this distribution standard, and η under it."""
        standardization = Standardization()
        return standardization, self.to_standardized_natural(standardization, values, to_natural)

    def to_standardized_natural(
        self, standardization: Standardization, values: Values, to_natural: ToNatural
    ) -> Tree:
        """Return this distribution's η under any standardisation, such as another's."""
        values = self.standardize_parameters(standardization, values)
        return self.normalize_natural(to_natural(values))

    def normalize_natural(self, eta: Tree) -> Tree:
        """Return the canonical η among those that give the same distribution."""
        return eta

    def project_statistic(self, tree: Tree) -> Tree:
        """Project a tree that is structured like T onto the subspace that T is known to lie in."""
        return tree

    def standardize_observation(self, standardization: Standardization, x: Array) -> Array:
        return standardization.to_standard(x)

    def unstandardize_observation(self, standardization: Standardization, z: Array) -> Array:
        return standardization.from_standard(z)

    def standardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        return values

    def unstandardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        return values

    def unstandardize_mean(self, standardization: Standardization, mean: Tree) -> Tree | None:
        """Return E[T(x)] from E[T(z)], or None if the map of the named parameters determines it."""
        return None

    def compute_summary_loss(self, values: Values, mean: Tree) -> tuple[Array, Array] | None:
        """Return A(η) − ⟨η, `mean`⟩ up to a constant, and the magnitude of its terms.

        The result is None unless the symmetry gives it faster than A does.
        """
        return None

    def compute_log_jacobian(
        self, standardization: Standardization, event_shape: Shape
    ) -> Array | float:
        """Return log |det dx/dz|."""
        if (scale := standardization.scale) is None:
            return 0.0
        if standardization.is_matrix:
            return linalg.compute_triangular_log_det(scale)
        return sum_entries(log(jnp.abs(scale))) * (math.prod(event_shape) // scale.size)

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        """Return a standardisation for each data set of a batch."""
        return Standardization()

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        """Return the number of event axes of each leaf that `estimate_standardization` gives."""
        return []

    def refine_standardization(
        self, standardization: Standardization, mean: Tree, fixed_params: Values
    ) -> tuple[Standardization, Tree, Array | bool]:
        """Return the solver's standardisation, E[T] under it, and whether the data span it."""
        return standardization, mean, True

    def remove_whitening(
        self, standardization: Standardization, mean: Tree
    ) -> tuple[Standardization, Tree]:
        """Keep only each entry's scale in a refined `standardization`, and convert E[T] to that."""
        return standardization, mean

    def exclude_redundant(self, masks: Values) -> Values:
        """Clear, in each free parameter's mask, the coordinates that another one duplicates."""
        return masks

    def implies_curved_family(self, size: int | None) -> bool:
        """Return whether a family with this symmetry is known to be curved."""
        return False

    def make_diffuse(self, values: Values) -> Values:
        """Return parameters so dispersed that the data say little about the location."""
        return values

    def is_isotropic(self, free_names: Collection[str], has_hint: bool = False) -> bool:
        """Return whether a fit's Hessian is invariant under rotation in standardised coordinates.

        `has_hint` says that the family declares `hessian="isotropic"`.
        """
        return has_hint

    def compute_variances(
        self,
        values: Values,
        multiply_covariance: Callable[[Values], Values],
        free_names: Collection[str],
    ) -> Values | None:
        """Return the variance of each estimated entry, if a few matrix-vector products fix them."""
        return None

    def compute_observation_mean(self, values: Values, standard_mean: Array) -> Array | None:
        """Return E[x] from E[z], if that needs no standardisation."""
        return None

    def compute_observation_variances(
        self, values: Values, compute_covariance: Callable[[int, int], Array]
    ) -> Array | None:
        """Return the variance of each entry of x, if a few entries of Cov(z) fix them.

        `compute_covariance` takes two indices into the flattened z.
        """
        return None


class Reflection(Symmetry):
    """Reversing a bounded range of integers negates a scalar η, as in a Bernoulli or Binomial."""

    is_discrete = True

    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        eta = to_natural(values)
        sign = jnp.where(eta > 0, -1.0, 1.0)
        return Standardization((eta > 0) * (support.low + support.high + 0.0), sign), sign * eta

    def to_standardized_natural(
        self, standardization: Standardization, values: Values, to_natural: ToNatural
    ) -> Tree:
        return standardization.apply_scale(to_natural(values))

    def compute_log_jacobian(self, standardization: Standardization, event_shape: Shape) -> float:
        return 0.0


class CommonShift(Symmetry):
    """Adding one number to every entry of η keeps the distribution, as with softmax logits.

    Args:
        normalized: whether `to_natural` gives the η at which A is 0. A density then skips A.
    """

    is_shift_invariant = True

    def __init__(self, normalized: bool = False) -> None:
        self.normalized = normalized

    def normalize_natural(self, eta: Tree) -> Tree:
        return jnp.where(eta == jnp.inf, 0.0, eta - find_maximum(eta))


def map_by_name(values: Values, functions: Mapping[str, Callable[[Array], Array]]) -> Values:
    """Apply each function to the value of the same name, and keep the other values."""
    return {
        name: functions[name](value) if name in functions else value
        for name, value in values.items()
    }


class _Elementwise(Symmetry):
    """x → a + b·x, where one parameter may follow x and another may follow b."""

    @property
    def _shift_name(self) -> str:
        return self.location or self.angle

    def to_standard_form(
        self, values: Values, to_natural: ToNatural, support: Support
    ) -> tuple[Standardization, Tree]:
        names = self._shift_name, self.scale
        standard = map_by_name(values, {names[0]: jnp.zeros_like, names[1]: jnp.ones_like})
        shift, scale = (values[name] if name else None for name in names)
        return Standardization(shift, scale), to_natural(standard)

    def standardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        functions = {
            self._shift_name: standardization.to_standard,
            self.scale: Standardization(None, standardization.scale).to_standard,
        }
        return map_by_name(values, functions)

    def unstandardize_parameters(self, standardization: Standardization, values: Values) -> Values:
        functions = {
            self._shift_name: standardization.from_standard,
            self.scale: standardization.apply_scale,
        }
        return map_by_name(values, functions)


@dataclasses.dataclass(frozen=True)
class LocationScale(_Elementwise):
    """The family is closed under x → a + b·x.

    Args:
        location: the name of the parameter that is transformed as x is.
        scale: the name of the parameter that is multiplied by b.
    """

    location: str = dataclasses.field()
    scale: str = dataclasses.field()

    has_center = True

    def make_diffuse(self, values: Values) -> Values:
        return map_by_name(values, {self.scale: lambda scale: jnp.full_like(scale, _DIFFUSE_SCALE)})

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        is_shared = not parameters[self.scale].ndim
        center, magnitude = average(lambda x: (x, jnp.abs(x).mean() if is_shared else jnp.abs(x)))
        return Standardization(center, jnp.where(magnitude > 0, magnitude, 1.0))

    def standardize_observation(self, standardization: Standardization, x: Array) -> Array:
        # XLA would store a quotient that T uses twice, but it fuses a product into the sums.
        shift, scale = standardization
        return Standardization(shift).to_standard(x) * (1.0 if scale is None else 1 / scale)

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [parameters[self.location].ndim, parameters[self.scale].ndim]


@dataclasses.dataclass(frozen=True)
class Location(_Elementwise):
    """A family of scalars is closed under x → a + x.

    Args:
        location: the name of the parameter to which a is added.
    """

    location: str = dataclasses.field()

    has_center = True

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        return Standardization(average(lambda x: x))

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [0]


@dataclasses.dataclass(frozen=True)
class Scale(_Elementwise):
    """A family of scalars is closed under x → b·x.

    Args:
        scale: the name of the parameter that is multiplied by b.
    """

    scale: str = dataclasses.field()

    def estimate_standardization(
        self, average: Average, parameters: Mapping[str, Support]
    ) -> Standardization:
        # The geometric mean keeps both high and low powers of the data in range.
        mean_log, nonzero_fraction = average(
            lambda x: (jnp.where(x == 0, 0.0, log(jnp.abs(x))), 1.0 * (x != 0))
        )
        divisor = jnp.where(nonzero_fraction > 0, nonzero_fraction, 1.0)
        return Standardization(None, jnp.exp(mean_log / divisor))

    def get_standardization_ndims(
        self, standardization: Standardization, parameters: Mapping[str, Support]
    ) -> list[int]:
        return [0]


@dataclasses.dataclass(frozen=True)
class Rotation(_Elementwise):
    """A family on the circle is closed under x → x + a.

    Args:
        angle: the name of the parameter to which a is added.
    """

    angle: str = dataclasses.field()
