"""The conjugate prior that every family has: p(η) ∝ exp(⟨η, χ⟩ − ν A(η))."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..backend.batching import Shape, broadcast_map, get_batch_shape, index_batch
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import EventNdim, Scalars, get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.precision import (
    Float64Value,
    get_result_dtype,
    jit_in_float64,
    round_to_result_dtype,
)
from ..backend.reductions import compute_absolute_dot, compute_dot, is_true_for_all
from ..backend.trees import Tree, fill_nan_unless, is_traced, pytree, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution, clamp_infinite
from ..core.bound_family import BoundFamily
from ..core.curved import require_full_family
from ..core.inspection import get_series_chunk_size
from ..core.parameterization import embed_natural
from ..derived import geometry
from ..derived.cancellation import discard_inaccurate
from ..derived.density import SumWithMagnitude
from ..distributions.distribution import Distribution
from ..distributions.family import Family, get_free_natural_shapes, match_expectation
from ..domains.symmetries import Values
from ..inputs.conversion import DataLike, as_parameter, as_shape, check_key
from ..inputs.labels import align_arguments
from ..inputs.messages import describe_index
from ..inputs.validation import check_broadcast, find_first_failure, format_tree
from ..numerics import linalg, random
from ..numerics.hessian_solvers import count_entries
from ..numerics.integral import Term, integrate_around_mode, locate_around_mode
from ..solver.status import Status


def conjugate_prior(family: Family, chi: Tree, nu: DataLike) -> ConjugatePrior:
    """The prior p(η) ∝ exp(⟨η, χ⟩ − ν A(η)), equivalent to ν observations whose T sums to χ.

    >>> import expfam_jax as ef
    >>> prior = ef.conjugate_prior(ef.Poisson, chi=2.0, nu=1.0)
    >>> round(float(ef.posterior(ef.Poisson, [3, 1], prior=prior).dist.mode().rate), 5)
    2.0

    Args:
        family: the family of the observations.
        chi: χ, structured like T(x). Any extra leading axes are batch axes.
        nu: ν, which must not be negative. Its shape broadcasts against the batch axes of `chi`.

    Returns:
        The prior, which `fit` and `posterior` accept.
    """
    if not isinstance(family, Family):
        raise TypeError(f"The first argument must be a family, such as ef.Gamma, not {family!r}.")
    family, chi = family._read_natural(chi, "chi")
    require_full_family(family._bound, "conjugate_prior")
    aligned, labels = align_arguments({"nu": nu}, {"nu": 0}, family._axis_labels)
    count = as_parameter(aligned["nu"], "nu", False)
    prior = ConjugatePrior(family._with_labels(labels), chi, count)
    check_broadcast(prior, get_event_ndims(prior), "chi and nu")
    if is_traced(prior):
        return prior
    if (index := find_first_failure(_map_batch(prior, function=_is_valid))) is not None:
        location = describe_index(index)
        raise ValueError(f"chi must be finite, and nu finite and not negative{location}.")
    return prior


def get_natural_ndims(family: BoundFamily) -> Tree:
    """The event ndim of each leaf of the family's η, and so of χ."""
    return jax.tree.map(lambda shape: shape.ndim, get_free_natural_shapes(family))


@pytree
class ConjugatePrior:
    """A distribution over a family's η, or a batch of them. `ef.conjugate_prior` creates one.

    Attributes:
        family: the family of the observations.
        chi: χ, the sum of T over the observations to which the prior is equivalent.
        nu: ν, the number of those observations.
    """

    family: Family
    chi: Annotated[Tree, EventNdim(lambda prior, _: get_natural_ndims(prior.family._bound))]
    nu: Scalars

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of priors."""
        return get_batch_shape(self, get_event_ndims(self))

    def __getitem__(self, index: object) -> ConjugatePrior:
        return index_batch(self, get_event_ndims(self), index)

    def __repr__(self) -> str:
        chi, nu = format_tree(self.chi), format_tree(self.nu)
        return f"conjugate_prior({self.family!r}, chi={chi}, nu={nu})"

    def mode(self) -> Distribution:
        """The distribution whose η is the prior's mode. Its E[T] is χ/ν."""
        return self.family.from_expectation(_map_batch(self, function=_compute_mean_statistic))

    def log_normalizer(self) -> Array:
        """log ∫ exp(⟨η, χ⟩ − ν A(η)) dη, by quadrature, for an η of one or two entries."""
        return round_to_result_dtype(compute_normalizers(self), dtype=get_result_dtype(self)).value

    def log_prob(self, eta: Tree) -> Array:
        """The normalized log-density, for an η of one or two entries.

        Args:
            eta: η, structured like T(x). Its leading axes broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape, which is −inf outside the domain of η.
        """
        eta = self.family._read_natural(eta, "eta")[1]
        dtype = get_result_dtype(self, eta)
        return _compute_log_prob(self, eta, compute_normalizers(self), dtype=dtype)

    def sample(self, key: Array, shape: int | Shape = ()) -> Tree:
        """Independent draws, for an η of one or two entries. They have no gradient.

        Args:
            key: a JAX random key.
            shape: the number of draws, or the shape of an array of them.

        Returns:
            η, structured like T(x), with leading axes `shape + batch_shape`.
        """
        check_key(key, "sample")
        draws = _draw_natural(self, key, shape=as_shape(shape))
        _check_normalizable(jax.tree.leaves(draws)[0])
        return draws


@pytree
class NaturalPrior:
    """One element of a `ConjugatePrior`, as the engine uses it."""

    prior: ConjugatePrior

    def is_valid(self) -> Array:
        return _is_valid(self.prior)

    def compute_terms(self, family: BoundFamily, values: Values) -> SumWithMagnitude:
        """The unnormalized log-density over the named parameters."""
        dist = BoundDistribution(family, {name: values[name] for name in family.free_names})
        is_named = family.spec.has_named_parameters
        log_jacobian = geometry.compute_natural_log_jacobian(dist) if is_named else 0.0
        term = _compute_term(self.prior, geometry.compute_natural_params(dist))
        return SumWithMagnitude(term.log_value + log_jacobian, term.size)


def _is_valid(prior: ConjugatePrior) -> Array:
    is_finite = is_true_for_all(jnp.isfinite, (prior.chi, prior.nu))
    return is_finite & (prior.nu >= 0) & prior.family._bound.is_valid({})


def _compute_mean_statistic(prior: ConjugatePrior) -> Tree:
    return jax.tree.map(lambda chi: chi / prior.nu, prior.chi)


def _compute_term(prior: ConjugatePrior, eta: Tree) -> Term:
    """The unnormalized log-density, which is NaN outside the domain of η."""
    family = prior.family._bound
    full_eta = embed_natural(family, eta)
    log_partition, magnitude = family.compute_log_partition_and_terms(full_eta)
    is_inside = jnp.isfinite(log_partition) & family.is_in_domain(full_eta)
    if family.spec.is_truncated:
        is_inside &= family.is_valid(family.to_parameters(full_eta))
    value = fill_nan_unless(is_inside, compute_dot(eta, prior.chi) - prior.nu * log_partition)
    magnitude = prior.nu * (jnp.abs(log_partition) + magnitude)
    return Term(value, compute_absolute_dot(eta, prior.chi) + magnitude)


class WhitenedPrior(NamedTuple):
    """A prior in coordinates z where its mode is 0 and its curvature is the identity."""

    prior: ConjugatePrior
    to_natural: Callable[[Array], Tree]
    log_jacobian: Array
    size: int

    def integrate_function(
        self, function: Callable[[Tree], Tree], log_weight: Callable[[Tree], Array] | None = None
    ) -> tuple[Array, Tree]:
        """∫ function(η) exp(⟨η, χ⟩ − ν A(η)) dη, as the log of a scale and a factor.

        `log_weight(η)` is added to the exponent, so the nodes follow it too.
        """
        prior = stop_gradient_unless(jnp.isfinite(self.log_jacobian), self.prior)

        def compute_term(z: Array) -> Term:
            eta = self.to_natural(z)
            log_value, size, _ = _compute_term(prior, eta)
            if log_weight is not None:
                extra = log_weight(eta)
                log_value, size = log_value + extra, size + jnp.abs(extra)
            return Term(log_value, size, function(eta))

        total = integrate_around_mode(compute_term, self.size)
        return total.log_value + self.log_jacobian, total.factor

    def compute_normalizer(self) -> SumWithMagnitude:
        """The log-normalizer, and the magnitude of its integrand's terms at the mode."""
        magnitude = _compute_term(self.prior, self.to_natural(jnp.zeros(self.size))).size
        return SumWithMagnitude(self.integrate_function(lambda _: ())[0], magnitude)


def whiten_prior(prior: ConjugatePrior) -> WhitenedPrior:
    if (size := count_entries(get_free_natural_shapes(prior.family._bound))) > 2:
        raise ValueError(
            f"This needs the prior's normaliser, an integral over the {size} entries of η, and "
            'the limit is 2. For an approximation, use ef.posterior(..., method="laplace").'
        )
    frozen = lax.stop_gradient(prior)
    family = frozen.family._bound
    values, status = match_expectation(family, _compute_mean_statistic(frozen))
    dist = BoundDistribution(family, values)
    mode, unravel = ravel_pytree(clamp_infinite(geometry.compute_natural_params(dist)))
    factor = linalg.compute_cholesky(frozen.nu * geometry.compute_fisher_natural(dist))
    axes = fill_nan_unless(status == Status.CONVERGED, linalg.solve_lower(factor, jnp.eye(size)).T)

    def to_natural(z: Array) -> Tree:
        return unravel(mode + linalg.multiply_vector(axes, z))

    return WhitenedPrior(prior, to_natural, linalg.compute_triangular_log_det(axes), size)


def compute_normalizers(prior: ConjugatePrior) -> Float64Value:
    """Each element's `WhitenedPrior.compute_normalizer`. An eager call raises if one is NaN."""
    normalizers = _compute_normalizers(prior)
    _check_normalizable(normalizers.value.value)
    return normalizers


def _check_normalizable(values: Array) -> None:
    if not is_traced(values) and (index := find_first_failure(~jnp.isnan(values))) is not None:
        raise ValueError(
            f"The conjugate prior{describe_index(index)} has no normaliser that can be computed. "
            "It needs nu > 0, a chi/nu that equals E[T] at some η, and no redundant entry in T."
        )


@jit_in_float64
def _map_batch(prior: ConjugatePrior, *, function: Callable[[ConjugatePrior], Tree]) -> Tree:
    return broadcast_map(function, (prior,), get_event_ndims(prior))


@jit_in_float64
def _compute_normalizers(prior: ConjugatePrior) -> Float64Value:
    def compute_element(prior: ConjugatePrior) -> SumWithMagnitude:
        return whiten_prior(prior).compute_normalizer()

    chunk_size = get_tuning().nested_integral_count
    return Float64Value(
        map_in_chunks(compute_element, (prior,), get_event_ndims(prior), chunk_size)
    )


@jit_in_float64
def _compute_log_prob(prior: ConjugatePrior, eta: Tree, normalizer: SumWithMagnitude) -> Array:
    def compute_element(prior: ConjugatePrior, normalizer: SumWithMagnitude, eta: Tree) -> Array:
        value = _compute_term(prior, eta).log_value
        is_outside = jnp.isnan(value) & is_true_for_all(jnp.isfinite, eta)
        value = jnp.where(is_outside, -jnp.inf, value) - normalizer.value
        return discard_inaccurate(value, normalizer.magnitude)

    family = prior.family._bound
    ndims = get_event_ndims((prior, normalizer)) + jax.tree.leaves(get_natural_ndims(family))
    chunk_size = get_series_chunk_size(family)
    return map_in_chunks(compute_element, (prior, normalizer, eta), ndims, chunk_size)


@jit_in_float64
def _draw_natural(prior: ConjugatePrior, key: Array, *, shape: Shape) -> Tree:
    def draw_element(prior: ConjugatePrior, seed: Array) -> Tree:
        prior, to_natural, _, size = whiten_prior(lax.stop_gradient(prior))
        u = random.draw_uniform(seed), random.draw_uniform(seed, 1)
        z = locate_around_mode(lambda z: _compute_term(prior, to_natural(z)), size, u)
        return to_natural(z)

    seeds, tuning = random.create_seeds(key, shape + prior.batch_shape), get_tuning()
    chunk_size = tuning.inversion_draws // 2 if shape else tuning.nested_integral_count
    return map_in_chunks(draw_element, (prior, seeds), [*get_event_ndims(prior), 0], chunk_size)
