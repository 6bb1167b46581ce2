"""Emission scores: the log-density of each row under each state."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.event_ndims import EventNdim
from ...backend.platforms import insert_barrier
from ...backend.reductions import compute_dot, reduce_all
from ...backend.trees import (
    Tree,
    concatenate_leaves,
    pytree,
    replace_if_differentiated,
    static_field,
    sum_terms,
)
from ...core.bound_distribution import clamp_infinite, compute_standardized_natural
from ...core.bound_family import BoundFamily
from ...data.clamping import has_overflowed, is_clamped
from ...data.statistics import classify_observation
from ...derived.censoring import compute_row_log_likelihood
from ...domains.symmetries import Standardization, Values
from ...numerics.hessian_solvers import count_entries
from ...priors.prior import Prior
from . import missing
from .coordinates import Coordinates, create_coordinates

# A statistic with more entries is not formed, if the family has the `inner` hint.
_MAX_STATISTIC_SIZE = 600


class ChunkScores(NamedTuple):
    """The scores of one chunk of rows."""

    values: Array  # Of shape (factors, states, rows); 0 where a factor is not observed.
    mask: Array | None  # Broadcasts against `values`, and is false where that is so.
    # From weights shaped like `values` to the weighted sums of T; None if T is not used.
    sum_statistic: Callable[[Array], Tree] | None


class Scorer(NamedTuple):
    """An emission at one point. The arrays have an axis of factors, then one of states."""

    score_chunk: Callable[[Array, Array | None], ChunkScores]  # Of y and its mask, rows last.
    log_partition: Array
    standardization: Standardization


@pytree
class Emission(abc.ABC):
    """The data of the factors that share a family and a prior, so that one program serves them.

    `x` and `mask`, which is true where x is observed, have an axis of those factors and then one
    of rows. A point has an axis of factors and then one of states.
    """

    family: BoundFamily
    prior: Prior | None
    x: Annotated[Tree, EventNdim(lambda self, _: 2 + len(self.family.event_shape))]
    mask: Annotated[Array | None, EventNdim(lambda self, _: 2 + self.has_missing_entries)]
    factor_indices: tuple[int, ...] = static_field()

    has_missing_entries: ClassVar[bool] = False  # Whether `mask` has a flag for each entry.
    has_free_total: ClassVar[bool] = False

    @abc.abstractmethod
    def prepare_factor(
        self, x: Array, mask: Array | None, weights: Array
    ) -> tuple[Array, Standardization, Array]:
        """For one factor: the rows y to score, their standardization, and what scores omit."""

    @abc.abstractmethod
    def create_scorer(
        self, point: Tree, standardization: Standardization, is_shared: bool
    ) -> Scorer:
        """Unless `is_shared`, each state centres `standardization` on its own location."""

    def detect_clamping(self, values: Values, counts: Array, dtype: np.dtype) -> Array | None:
        """Whether each state's `values` imply that its rows were clamped; None if none can be."""
        test = functools.partial(is_clamped, self.bound_family, dtype=dtype)
        return jax.vmap(test)(values, counts)

    def detect_overflow(self, weights: Array) -> Array | None:
        """Whether a free df could have been fitted to rows that overflowed; None if none can."""
        if not (self.family.spec.is_scale_mixture and self.family.free_shape_names):
            return None
        return jax.vmap(has_overflowed, (0, None))(self.x, weights).any()

    def measure_distance(self, point: Tree, standardization: Standardization) -> Array | None:
        """The largest squared distance of a state from the shared centre, in standard deviations.

        It is None if `is_shared` makes no difference to `create_scorer`.
        """
        return None

    @property
    def factor_count(self) -> int:
        return len(self.factor_indices)

    @property
    def row_size(self) -> int:
        """The number of entries that one state's log-densities of one row work on."""
        entry_count = math.prod(self.family.event_shape)
        return self.factor_count * entry_count ** (1 + self.has_missing_entries)

    @property
    def bound_family(self) -> BoundFamily:
        """The family that the M-step fits."""
        return self.family

    @property
    def is_smooth(self) -> bool:
        """Whether the objective is differentiable in all of these parameters."""
        return not (self.prior and self.prior.l1_names)

    @property
    def nonsmooth_names(self) -> tuple[str, ...]:
        """The parameters that have no Hessian, and so no standard error."""
        return ()

    @property
    def coordinates(self) -> Coordinates:
        return create_coordinates(self.bound_family, self.nonsmooth_names)

    @property
    def _statistic_size(self) -> int:
        return count_entries(self.family.get_natural_shapes())

    @property
    def _forms_statistic(self) -> bool:
        return self._statistic_size <= _MAX_STATISTIC_SIZE or self.family.spec.inner is None

    def map_factors(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """`vmap` over the factors. A single one is spared the batched matrix products."""
        if self.factor_count > 1:
            return jax.vmap(function)(*args)
        return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], args)))

    def map_states(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """`vmap` over the factors, and over the next axis."""
        return self.map_factors(jax.vmap(function), *args)

    def estimate_row_width(self, scored_count: int) -> int:
        """The entries that an E-step holds for each row, over this many states and restarts."""
        if self._forms_statistic:
            return self.factor_count * self._statistic_size
        return scored_count * self.row_size

    def get_row_mask(self, mask: Array | None) -> Array | None:
        """`mask`, if it says which rows are observed."""
        return mask

    def bind_row_family(self, x: Array) -> BoundFamily:
        return self.bound_family

    def check_row(self, x: Array, mask: Array | None) -> tuple[Array, Array]:
        """One observation as it is to be scored, and whether it is valid."""
        is_valid = classify_observation(self.bind_row_family(x), x)[1]
        return x, is_valid & reduce_all(jnp.isfinite(x))

    def mark_kept_rows(self, is_valid: Array, is_observed: Array | bool, weights: Array) -> Array:
        """The rows that keep their value. The others are replaced by one of these."""
        return is_valid

    def impute_row(self, x: Tree) -> Array:
        """An observation that stands for the row `x` in a start."""
        return x

    def compute_features(self, x: Array) -> Array:
        """One observation, in the variable in which the restarts are clustered."""
        return self.bound_family.transform_inverse(x)[0]

    def compute_row_log_probs(self, point: Tree, x: Array, mask: Array | None) -> Array:
        """Each state's log-density of one row, as `Mixture.log_prob` computes it."""

        def score_state(point: Tree, x: Array, mask: Array | None) -> Array:
            distribution = self.coordinates.to_distribution(point)
            return missing.compute_log_prob(
                distribution, x, mask, has_free_total=self.has_free_total
            )

        return self.map_factors(jax.vmap(score_state, (0, None, None)), point, x, mask).sum(0)

    def compute_log_prior(self, point: Tree) -> Array:
        """For one factor and state."""
        if self.prior is None:
            return jnp.zeros(())
        values = self.coordinates.to_distribution(point).values
        return self.prior.compute_log_density(self.bound_family, values)

    def subtract_points(self, end: Tree, start: Tree) -> Tree:
        step = jax.tree.map(jnp.subtract, end, start)
        if (name := self.family.spec.symmetry.angle) in step:
            step[name] -= 2 * jnp.pi * jnp.round(step[name] / (2 * jnp.pi))
        return step

    def perturb_point(self, point: Tree, noise: Tree) -> Tree:
        return self.map_states(self.coordinates.perturb_point, point, noise)

    def _mask_scores(
        self, scores: Array, mask: Array | None, sum_statistic: Callable[[Array], Tree] | None
    ) -> ChunkScores:
        if (mask := self.get_row_mask(mask)) is None:
            return ChunkScores(scores, None, sum_statistic)
        return ChunkScores(jnp.where(mask[:, None], scores, 0.0), mask[:, None], sum_statistic)


@pytree
class CompleteEmission(Emission):
    """Whole observations of an exponential family, whose scores are ⟨η, T⟩ − A.

    Under a shared standardization that is one matrix product, whose transpose sums T.
    """

    @override
    def prepare_factor(
        self, x: Array, mask: Array | None, weights: Array
    ) -> tuple[Array, Standardization, Array]:
        family, spec = self.bound_family, self.family.spec
        y, log_jacobian = jax.vmap(lambda x: self.bind_row_family(x).transform_inverse(x)[:2])(x)
        if (row_mask := self.get_row_mask(mask)) is not None:
            weights = weights * row_mask

        def average_rows(function: Callable[[Array], Tree]) -> Tree:
            return jax.tree.map(
                lambda v: jnp.tensordot(weights, v, 1) / weights.sum(), jax.vmap(function)(y)
            )

        def compute_log_base(x: Array, y: Array) -> Array:
            z = family.standardize_observation(standardization, y)
            # An atom's probability has no units.
            is_atom = spec.static_support.has_atom and x == 0
            log_scale = jnp.where(is_atom, 0.0, family.compute_log_jacobian(standardization))
            return self.bind_row_family(x).compute_log_base(z) - log_scale

        standardization = lax.stop_gradient(
            spec.symmetry.estimate_standardization(average_rows, spec.parameters)
        )
        log_base = jax.vmap(compute_log_base)(x, y) - log_jacobian
        return y, standardization, weights @ self._correct_log_base(log_base, standardization, mask)

    def _correct_log_base(
        self, log_base: Array, standardization: Standardization, mask: Array | None
    ) -> Array:
        return log_base

    def _compute_natural(self, standardization: Standardization, point: Tree) -> tuple[Tree, Array]:
        family = self.bound_family.with_standardization(standardization)
        distribution = self.coordinates.to_distribution(point)
        eta = clamp_infinite(compute_standardized_natural(standardization, distribution))
        log_partition = family.compute_log_partition(eta)
        return eta, log_partition + jnp.where(family.is_in_domain(eta), 0.0, jnp.nan)

    def compute_coefficients(
        self, standardization: Standardization, point: Tree
    ) -> tuple[Tree, Array]:
        """For one state: what multiplies T in the score, and what is subtracted from it."""
        eta, log_partition = self._compute_natural(standardization, point)
        return self.bound_family.add_offset(eta), log_partition

    def _compute_center(self, point: Tree) -> Array:
        values = self.bound_family.fixed_params | self.coordinates.to_distribution(point).values
        return values[self.family.spec.symmetry.center]

    def _score_state(self, eta: Tree, z: Array, mask: Array | None, is_shared: bool) -> Array:
        """⟨η, T⟩ for each of the standardised rows `z`, whose axis is last."""
        family, spec = self.bound_family, self.family.spec
        is_formed = is_shared and self._forms_statistic
        if spec.symmetry.has_outer_product:
            if not is_formed:
                # Fused with the reduction, the matrix product takes three times as long.
                return ((eta[0][:, None] + insert_barrier(eta[1] @ z)) * z).sum(0)
            # T is symmetric, so its upper triangle suffices.
            left, right = np.triu_indices(len(z))
            triangle = (eta[1] + eta[1].T)[left, right] * np.where(left == right, 0.5, 1.0)
            return eta[0] @ z + triangle @ (z[left] * z[right])
        if spec.inner is not None and not is_formed:
            return jax.vmap(functools.partial(family.compute_inner_product, eta), -1)(z)
        statistic = jax.tree.leaves(jax.vmap(family.compute_statistic, -1, -1)(z))
        pairs = zip(jax.tree.leaves(eta), statistic, strict=True)
        if all(t.ndim == 1 for t in statistic):
            if is_shared:
                return concatenate_leaves(eta) @ jnp.stack(statistic)
            return sum_terms(e * t for e, t in pairs)
        return sum_terms(jnp.tensordot(e, t, e.ndim) for e, t in pairs)

    @override
    def create_scorer(
        self, point: Tree, standardization: Standardization, is_shared: bool
    ) -> Scorer:
        family, state_count = self.bound_family, jax.tree.leaves(point)[0].shape[1]
        by_state = jax.tree.map(lambda a: jnp.repeat(a[:, None], state_count, 1), standardization)
        # A shared centre saves nothing for scalars, so they need only the accurate pass.
        is_shared = (is_shared and bool(family.event_shape)) or not family.spec.symmetry.center
        if not is_shared:
            centers = lax.stop_gradient(self.map_states(self._compute_center, point))
            standardization = by_state = by_state._replace(shift=centers)
        coefficients, log_partition = self.map_states(self.compute_coefficients, by_state, point)

        def score_state(
            eta: Tree, standardization: Standardization, y: Array, mask: Array | None
        ) -> Array:
            standardize = functools.partial(family.standardize_observation, standardization)
            return self._score_state(eta, jax.vmap(standardize, -1, -1)(y), mask, is_shared)

        def score_chunk(y: Array, mask: Array | None) -> ChunkScores:
            score_states = jax.vmap(score_state, (0, None if is_shared else 0, None, None))
            products, transpose = jax.vjp(
                lambda eta: self.map_factors(score_states, eta, standardization, y, mask),
                coefficients,
            )
            scores = products - log_partition[..., None]
            return self._mask_scores(scores, mask, lambda weights: transpose(weights)[0])

        return Scorer(score_chunk, log_partition, by_state)

    @override
    def measure_distance(self, point: Tree, standardization: Standardization) -> Array | None:
        if not (self.family.spec.symmetry.center and self.family.event_shape):
            return None

        def measure_state(standardization: Standardization, point: Tree) -> Array:
            distribution = self.coordinates.to_distribution(point)
            center = standardization.to_standard(self._compute_center(point))
            return compute_dot(
                center, compute_standardized_natural(standardization, distribution)[0]
            )

        return self.map_factors(jax.vmap(measure_state, (None, 0)), standardization, point).max()


@pytree
class FreeTotalEmission(CompleteEmission):
    """A Multinomial whose `total_count` is each row's sum. The solver fits single trials."""

    has_free_total: ClassVar[bool] = True

    @property
    @override
    def bound_family(self) -> BoundFamily:
        return missing.bind_total(self.family, jnp.ones(()))

    @override
    def bind_row_family(self, x: Array) -> BoundFamily:
        return missing.bind_total(self.family, x.sum())

    @override
    def compute_coefficients(
        self, standardization: Standardization, point: Tree
    ) -> tuple[Tree, Array]:
        eta, log_partition = self._compute_natural(standardization, point)
        return eta - log_partition, 0 * log_partition

    @override
    def compute_features(self, x: Array) -> Array:
        return jnp.sqrt(x / jnp.maximum(x.sum(), 1))


@pytree
class MissingEntriesEmission(CompleteEmission):
    """Gaussian vectors with missing entries.

    The score has the conditional distribution's A in place of ⟨η, T⟩. Its gradient in η is the
    expected T given the observed entries, so the same transpose sums the statistics.
    """

    has_missing_entries: ClassVar[bool] = True

    @override
    def estimate_row_width(self, scored_count: int) -> int:
        return self.factor_count * scored_count * self._statistic_size

    @override
    def get_row_mask(self, mask: Array | None) -> None:
        return None

    @override
    def check_row(self, x: Array, mask: Any) -> tuple[Array, Array]:
        return super().check_row(jnp.where(mask, x, 0.0), mask)

    @override
    def _correct_log_base(
        self, log_base: Array, standardization: Standardization, mask: Any
    ) -> Array:
        correct = functools.partial(missing.compute_jacobian_correction, standardization)
        return log_base - jax.vmap(correct)(mask)

    @override
    def _score_state(self, eta: Tree, z: Array, mask: Any, is_shared: bool) -> Array:
        integrate = functools.partial(missing.compute_log_integral, self.bound_family, eta)
        return jax.vmap(integrate, -1)(z, mask)

    @override
    def create_scorer(
        self, point: Tree, standardization: Standardization, is_shared: bool
    ) -> Scorer:
        return super().create_scorer(point, standardization, False)

    @override
    def measure_distance(self, point: Tree, standardization: Standardization) -> None:
        return None


@pytree
class RowEmission(Emission):
    """A family with no sufficient statistic, such as Student's t. The scores are log-densities."""

    def compute_log_probs(self, point: Tree, x: Array) -> Array:
        """For one factor and state, the log-density of each row."""
        distribution = self.coordinates.to_distribution(point)
        return jax.vmap(functools.partial(compute_row_log_likelihood, distribution))(x)

    @override
    def prepare_factor(
        self, x: Array, mask: Array | None, weights: Array
    ) -> tuple[Array, Standardization, Array]:
        return x, Standardization(), jnp.zeros(())

    @override
    def create_scorer(
        self, point: Tree, standardization: Standardization, is_shared: bool
    ) -> Scorer:
        def score_chunk(y: Array, mask: Array | None) -> ChunkScores:
            score_states = jax.vmap(self.compute_log_probs, (0, None))
            x = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 1), y)
            scores = self.map_factors(score_states, point, x)
            return self._mask_scores(scores, mask, None)

        return Scorer(score_chunk, jnp.zeros(jax.tree.leaves(point)[0].shape[:2]), standardization)


@pytree
class ShapeEmission(RowEmission):
    """A family with a free shape parameter, on which T and the support depend."""

    @property
    @override
    def is_smooth(self) -> bool:
        return not self.family.spec.order_statistic and super().is_smooth

    @property
    @override
    def nonsmooth_names(self) -> tuple[str, ...]:
        return (name,) if (name := self.family.nonsmooth_parameter) else ()

    @override
    def mark_kept_rows(self, is_valid: Array, is_observed: Array | bool, weights: Array) -> Array:
        # The shape parameter can make the density of a row of weight 0 overflow. A derivative in
        # that weight needs the row all the same.
        is_usable = is_valid & is_observed
        return replace_if_differentiated(is_usable & (weights != 0), is_usable, weights)

    @override
    def compute_features(self, x: Array) -> Array:
        return x

    @override
    def perturb_point(self, point: Tree, noise: Tree) -> Tree:
        spec, moved = self.family.spec, super().perturb_point(point, noise)
        # Moving an end of the support would exclude the observation that lies on it.
        names = self.family.free_shape_names if spec.has_moving_boundary else ()
        return moved | {name: point[name] for name in names}


def choose_emission_type(
    family: BoundFamily, *, has_mask: bool, has_free_total: bool
) -> type[Emission]:
    if family.has_free_shape_parameter:
        return ShapeEmission
    if family.needs_rows:
        return RowEmission
    if has_mask and missing.supports_missing_entries(family.spec):
        return MissingEntriesEmission
    return FreeTotalEmission if has_free_total else CompleteEmission
