"""Standard errors and likelihood intervals of quantities, as functions of one element's solutions.

A parameter's interval is that of the quantity which selects it. Each public callable is a
function for `compute_from_solutions`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import block_diag

from ..backend.event_ndims import EventNdim, Matrices, Scalars
from ..backend.traced_functions import TracedFunction
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..domains.symmetries import Values
from ..numerics.hessian_solvers import MAX_DENSE_SIZE
from ..numerics.profile.secants import linearize_steps
from ..solver.objective import move_off_boundary
from ..solver.solve import SolverResult
from ..solver.status import Status, is_usable_status
from . import uncertainty
from .interval_methods import ADJUSTED
from .likelihood_regions import LikelihoodRegion
from .solutions import FitInputs

# Maps the free parameters of each factor to a 1-D array.
type _FlatQuantity = Callable[[list[Values]], Array]


def _count_entries(families: Iterable[BoundFamily]) -> int:
    return sum(family.count_free_entries() for family in families)


def list_l1_names(factors: Sequence[FitInputs]) -> list[str]:
    return [name for factor in factors if factor.prior for name in factor.prior.l1_names]


def check_region(factors: Sequence[FitInputs]) -> None:
    """Raise if a fit of these factors has no likelihood intervals."""
    if (size := _count_entries(factor.family for factor in factors)) > MAX_DENSE_SIZE:
        raise ValueError(
            f"Profile and adjusted intervals take at most {MAX_DENSE_SIZE} parameter entries in "
            f'each fit, but this one has {size:,}. Use method="wald", or fit fewer columns.'
        )
    if names := list_l1_names(factors):
        raise ValueError(
            f"Profile and adjusted intervals need a smooth prior, but that of {names[0]} is a "
            'Laplace. Use method="wald", or another prior.'
        )


def _add_order_statistics(
    families: Sequence[BoundFamily],
    results: Sequence[SolverResult],
    quantity: _FlatQuantity,
    level: Array,
    ends: Array,
) -> Array:
    """Widen `ends`, in quadrature, for each parameter that the region holds fixed."""
    params = [result.compute_params() for result in results]
    for index, (family, result) in enumerate(zip(families, results, strict=True)):
        for name, (value, variance, slopes) in result.order_statistics.items():
            stderr = jax.tree.map(jnp.zeros_like, params[index]) | {name: jnp.sqrt(variance)}
            limits = uncertainty.compute_intervals(family, params[index], stderr, {}, level)
            center, changes = quantity(params), []
            for limit in limits:
                moved = {n: params[index][n] + s * (limit[name] - value) for n, s in slopes.items()}
                moved = params[index] | moved | {name: limit[name]}
                changes.append(quantity([*params[:index], moved, *params[index + 1 :]]) - center)
            signs = np.array([[-1.0], [1.0]])
            extra = jnp.maximum(signs * changes[0], signs * changes[1])
            squares = jnp.maximum(signs * (ends - center), 0.0) ** 2 + extra**2
            widened = center + signs * uncertainty.compute_safe_sqrt(squares)
            ends = jnp.where(extra > 0, widened, ends)
    return ends


def _find_ends(
    families: Sequence[BoundFamily],
    results: Sequence[SolverResult],
    quantity: _FlatQuantity,
    level: Tree,
    method: str,
    *,
    is_needed: Array | bool = True,
    bounds: Array | None = None,
    may_have_steps: bool = False,
) -> Array:
    if any(result.values for result in results):
        ends = LikelihoodRegion(results, is_needed).find_ends(
            quantity,
            level,
            is_adjusted=method == ADJUSTED,
            bounds=bounds,
            may_have_steps=may_have_steps,
        )
    else:
        ends = jnp.stack([quantity([result.compute_params() for result in results])] * 2)
    return _add_order_statistics(families, results, quantity, level, ends)


class Level(NamedTuple):
    value: Annotated[Array | float, EventNdim(0)]


@dataclasses.dataclass(frozen=True)
class ParameterIntervals:
    """Computes the lower and upper ends for the free parameters of a single factor."""

    method: str

    def __call__(
        self, families: list[BoundFamily], results: list[SolverResult], level: Level
    ) -> list[Values]:
        (family,), params = families, results[0].compute_params()

        def get_bound(side: int, name: str) -> Tree:
            if name == family.spec.symmetry.angle:
                return params[name] + (2 * side - 1) * math.pi
            domain = family.free_domains.get(name)
            bounds = domain.get_bounds(family.event_size) if domain else (-math.inf, math.inf)
            if domain and (extended := family.extended_domains.get(name)):
                is_usual = domain.contains_in_closure(params[name])
                return jnp.where(is_usual, bounds[side], extended.get_bounds(None)[side])
            return jax.tree.map(
                lambda leaf: jnp.full(leaf.shape, bounds[side], float), params[name]
            )

        bounds = [concatenate_leaves({n: get_bound(side, n) for n in params}) for side in (0, 1)]
        ends = _find_ends(
            families,
            results,
            concatenate_leaves,
            level.value,
            self.method,
            bounds=jnp.stack(bounds),
        )
        return [*map(ravel_pytree(params)[1], ends)]


class FitStatus(NamedTuple):
    """Replaces the solution of a fit that has its covariance, but cannot be solved again."""

    status: Scalars

    @property
    def is_usable(self) -> Array:
        return is_usable_status(self.status)


class QuantityInputs(NamedTuple):
    """`function` maps each factor's distribution to a list of arrays."""

    function: TracedFunction
    estimates: list[BoundDistribution]
    sandwich_covariance: Matrices | None


class IntervalInputs(NamedTuple):
    function: TracedFunction
    level: Scalars
    is_needed: Scalars


class _BoundQuantity(NamedTuple):
    compute_entries: _FlatQuantity
    unflatten: Callable[[Array], list[Array]]
    is_usable: Array
    may_have_steps: bool


def _bind_quantity(
    families: Sequence[BoundFamily], results: Sequence[SolverResult], function: TracedFunction
) -> _BoundQuantity:
    is_usable = jnp.all(jnp.stack([result.is_usable for result in results]))
    # A failed fit must not give a NaN derivative in an input that the batch shares.
    families, function = stop_gradient_unless(is_usable, (families, function))
    zeros = jax.tree.map(lambda aval: jnp.zeros(aval.shape), function.program.output_types)

    def compute_entries(params: list[Values]) -> Array:
        return concatenate_leaves(
            function([*map(BoundDistribution, families, params, strict=True)])
        )

    return _BoundQuantity(
        compute_entries, ravel_pytree(zeros)[1], is_usable, _can_have_steps(families)
    )


def _can_have_steps(families: Sequence[BoundFamily]) -> bool:
    """Whether a quantity may be a step function of the parameters, as a count's quantile is."""
    is_discrete = any(f.spec.static_support.is_discrete and f.free_names for f in families)
    return is_discrete and _count_entries(families) <= MAX_DENSE_SIZE


def can_be_irregular(factors: Sequence[FitInputs]) -> bool:
    """Whether a quantity's Wald interval may fail where a profile interval can replace it."""
    families = [factor.family for factor in factors]
    if _count_entries(families) > MAX_DENSE_SIZE or list_l1_names(factors):
        return False
    return _can_have_steps(families) or any(f.has_boundary_parameter for f in families)


@dataclasses.dataclass(frozen=True)
class QuantityIntervals:
    """Computes the lower and upper ends of a quantity, or NaN unless `is_needed`."""

    method: str

    def __call__(
        self, families: list[BoundFamily], results: list[SolverResult], inputs: IntervalInputs
    ) -> list[list[Array]]:
        quantity = _bind_quantity(families, results, inputs.function)
        ends = _find_ends(
            families,
            results,
            quantity.compute_entries,
            inputs.level,
            self.method,
            is_needed=inputs.is_needed,
            may_have_steps=quantity.may_have_steps,
        )
        return [*map(quantity.unflatten, ends)]


class QuantityEstimate(NamedTuple):
    value: list[Array]
    stderr: list[Array]
    is_regular: list[Array]  # False on a boundary or a step, where a Wald interval fails.


def _compute_delta_factors(
    families: list[BoundFamily],
    results: list[SolverResult],
    inputs: QuantityInputs,
    quantity: _BoundQuantity,
) -> tuple[Array, Array]:
    """J and JΣ, for the quantity's Jacobian J in the parameters and their covariance Σ."""
    covariance = inputs.sandwich_covariance
    if covariance is None:
        covariance = block_diag(*map(uncertainty.compute_covariance, results))
    values = [
        estimate.values for estimate in stop_gradient_unless(quantity.is_usable, inputs.estimates)
    ]
    ordered = [[part[n] for n in f.free_names] for f, part in zip(families, values, strict=True)]
    vector, unravel = ravel_pytree(ordered)

    def compute_entries(vector: Array) -> Array:
        pairs = zip(families, unravel(vector), strict=True)
        return quantity.compute_entries(
            [move_off_boundary(f, dict(zip(f.free_names, part, strict=True))) for f, part in pairs]
        )

    is_wide = len(vector) > MAX_DENSE_SIZE
    jacobian = (jax.jacrev if is_wide else jax.jacfwd)(compute_entries)(vector)
    return jacobian, jacobian @ covariance


def compute_quantity_estimate(
    families: list[BoundFamily], results: list[SolverResult], inputs: QuantityInputs
) -> QuantityEstimate:
    """The standard errors come from the delta method, or from secants for a step function."""
    quantity = _bind_quantity(families, results, inputs.function)
    estimates = stop_gradient_unless(quantity.is_usable, inputs.estimates)
    value = quantity.compute_entries([estimate.values for estimate in estimates])
    jacobian, product = _compute_delta_factors(families, results, inputs, quantity)
    stderr = uncertainty.compute_safe_sqrt((jacobian * product).sum(-1))
    is_interior = jnp.all(jnp.stack([result.status != Status.BOUNDARY for result in results]))
    is_regular = jnp.full(value.shape, is_interior)
    if quantity.may_have_steps and isinstance(results[0], FitStatus):
        # The secants of a step function need the likelihood.
        is_regular &= (jacobian != 0).any(-1)
        stderr = fill_nan_unless((jacobian != 0).any(-1), stderr)
    elif quantity.may_have_steps:
        region = LikelihoodRegion(results)
        steps = linearize_steps(
            lambda point: quantity.compute_entries(region.compute_params(point)), region.optimum
        )
        stderr = jnp.where(steps.is_step, lax.stop_gradient(steps.stderr), stderr)
        is_regular &= ~steps.is_step
    stderr = fill_nan_unless(quantity.is_usable & ~jnp.isnan(value), stderr)
    flags = jax.tree.map(lambda flag: flag > 0, quantity.unflatten(1.0 * is_regular))
    return QuantityEstimate(quantity.unflatten(value), quantity.unflatten(stderr), flags)


def compute_quantity_covariance(
    families: list[BoundFamily], results: list[SolverResult], inputs: QuantityInputs
) -> Array:
    quantity = _bind_quantity(families, results, inputs.function)
    jacobian, product = _compute_delta_factors(families, results, inputs, quantity)
    return fill_nan_unless(quantity.is_usable, product @ jacobian.T)
