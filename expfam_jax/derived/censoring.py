"""The log-likelihood of a value that is known only to lie in an interval."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.event_ndims import Scalars
from ..backend.host import evaluate_on_host
from ..backend.trees import pytree, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution, compute_full_natural, restore_limit
from ..core.bound_family import BoundFamily
from ..core.spec import FamilySpec
from ..core.variants import Variant
from ..domains.supports import Circle, Interval
from ..numerics.special import log1mexp
from ..numerics.tail_probabilities import Tail
from .cancellation import can_cancel, compute_accurate_log_prob, has_cancelled, refine_value
from .cumulative import compute_tails, exclude_outcome
from .density import SumWithMagnitude, compute_log_prob_terms

type DensityTerms = Callable[[BoundDistribution, Array], SumWithMagnitude]
type TailFunction = Callable[[BoundDistribution, Array], Tail]

# Below this fraction of its tail, an interval's midpoint rule is more accurate than a difference.
_NARROW_FRACTION = 1e-5
# A bound on the relative rounding error of a log tail.
_TAIL_ERROR = 1e-13
# The log of a ratio of tails that is 0 to rounding, with all its derivatives.
_NEGLIGIBLE_LOG_RATIO = -300.0
_PROBE_COORDINATES = (-1.3, -0.4, 0.7, 1.1)


def _select_log_tail(tail: Tail, is_upper: Array | bool) -> Array:
    """Unlike `Tail.logs`, this keeps the other tail's infinite slope out of a gradient."""
    if tail.is_upper is is_upper:
        return tail.log_value
    is_stored = tail.is_upper == is_upper
    complement = log1mexp(jnp.where(is_stored, -1.0, jnp.minimum(tail.log_value, 0.0)))
    return jnp.where(is_stored, tail.log_value, complement)


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds(abc.ABC):
    """The ends of intervals. A subclass says which are infinite, so that fewer tails are needed."""

    low: Scalars
    high: Scalars

    @abc.abstractmethod
    def list_ends(self) -> list[Array]:
        """The points at which `compute_log_mass` needs the tails."""

    @abc.abstractmethod
    def compute_log_mass(self, family: BoundFamily, tails: list[Tail]) -> tuple[Array, Array]:
        """log P(low < X ≤ high), and that probability as a fraction of the tail that holds it."""

    def intersect_with(self, other: Bounds) -> Bounds:
        kind = LowerBound if type(self) is type(other) is LowerBound else TwoBounds
        # Unlike `maximum`, a select gives a tie's whole derivative to one bound.
        low = jnp.where(self.low < other.low, other.low, self.low)
        return kind(low, jnp.where(self.high > other.high, other.high, self.high))

    def get_nearer_end(self) -> Array:
        """The end that is nearer to 0."""
        return jnp.where(jnp.abs(self.low) < jnp.abs(self.high), self.low, self.high)

    def get_midpoint(self) -> Array:
        """The midpoint if both ends are finite, or else the finite end if there is one."""
        low = jnp.where(self.low == -jnp.inf, self.high, self.low)
        return low / 2 + jnp.where(self.high == jnp.inf, low, self.high) / 2


@pytree
class LowerBound(Bounds):
    """Each interval is a point, or has no upper end."""

    def list_ends(self) -> list[Array]:
        return [self.low]

    def compute_log_mass(self, family: BoundFamily, tails: list[Tail]) -> tuple[Array, Array]:
        return _select_log_tail(tails[0], True), jnp.ones(())

    def get_nearer_end(self) -> Array:
        return self.low


@pytree
class OneBound(Bounds):
    """Each interval is a point, or has an infinite end."""

    def list_ends(self) -> list[Array]:
        return [jnp.where(self.high == jnp.inf, self.low, self.high)]

    def compute_log_mass(self, family: BoundFamily, tails: list[Tail]) -> tuple[Array, Array]:
        return _select_log_tail(tails[0], self.high == jnp.inf), jnp.ones(())


@pytree
class TwoBounds(Bounds):
    """Any intervals. For an angle they are arcs, anticlockwise from `low`."""

    def list_ends(self) -> list[Array]:
        return [self.low, self.high]

    def compute_log_mass(self, family: BoundFamily, tails: list[Tail]) -> tuple[Array, Array]:
        first, last = tails
        # The difference is taken between the tails that do not contain the median.
        is_upper = first.is_upper == (first.log_value < -math.log(2))
        ends = _select_log_tail(first, is_upper), _select_log_tail(last, is_upper)
        outer, inner = jnp.where(is_upper, *ends), jnp.where(is_upper, *ends[::-1])
        log_ratio = jnp.where(inner == -jnp.inf, -jnp.inf, inner - outer)
        is_empty = log_ratio >= 0
        safe_ratio = jnp.where(is_empty, -1.0, jnp.maximum(log_ratio, _NEGLIGIBLE_LOG_RATIO))
        log_fraction = jnp.where(log_ratio > _NEGLIGIBLE_LOG_RATIO, log1mexp(safe_ratio), 0.0)
        value = jnp.where(is_empty, -jnp.inf, outer + log_fraction)
        fraction = lax.stop_gradient(jnp.abs(log_ratio))
        if not isinstance(family.observed_support, Circle):
            return value, fraction
        # The tails meet opposite the mean, and an arc may contain that point.
        length = self.high - self.low
        is_wrapped = (log_ratio > 0) | ((length > math.pi) & (fraction < _NARROW_FRACTION))
        wrapped = jnp.logaddexp(_select_log_tail(first, True), _select_log_tail(last, False))
        value = jnp.where(length >= 2 * math.pi, 0.0, jnp.where(is_wrapped, wrapped, value))
        return value, jnp.where(length > math.pi, 1.0, fraction)


@pytree
class CensoredValue:
    """Censored observations, as the engine takes them. Every leaf has the same shape.

    Attributes:
        bounds: the closed interval of each value. Equal ends make it exact.
        window: the closed interval in which it could be observed, if there is one.
        open_side: −1 where `bounds` excludes its lower end, and +1 its upper. None stands for 0.
    """

    bounds: Bounds
    window: Bounds | None = None
    open_side: Scalars | None = None

    @property
    def shape(self) -> Shape:
        return self.bounds.low.shape

    @property
    def ndim(self) -> int:
        return self.bounds.low.ndim

    @property
    def size(self) -> int:
        return self.bounds.low.size

    @property
    def is_exact(self) -> Array:
        return self.bounds.low == self.bounds.high

    def __len__(self) -> int:
        return len(self.bounds.low)

    def __getitem__(self, index: object) -> Self:
        return jax.tree.map(lambda leaf: leaf[index], self)

    def astype(self, dtype: Any) -> Self:
        return jax.tree.map(lambda leaf: leaf.astype(dtype), self)

    def compute_ranges(self, family: BoundFamily) -> tuple[Bounds, Bounds | None]:
        """The value's interval within its window, and the window, both as low < X ≤ high."""
        bounds = _to_half_open(family, self.bounds, self.open_side)
        if self.window is None:
            return bounds, None
        window = _to_half_open(family, self.window, None)
        return bounds.intersect_with(window), window

    def is_in_window(self, x: Array) -> Array | bool:
        return self.window is None or (x >= self.window.low) & (x <= self.window.high)


def has_point_masses(family: BoundFamily) -> bool:
    return family.spec.static_support.is_discrete or family.spec.static_support.has_atom


def _compute_survival_residuals(*, spec: FamilySpec) -> Array:
    """The log survival over ⟨η, T⟩, less 1, at a few generic parameters and observations."""

    def compute_residual(u: Array) -> Array:
        domains = enumerate(spec.parameters.items(), 1)
        values = {name: domain.get_probe_value(u / i, None) for i, (name, domain) in domains}
        dist = BoundDistribution(BoundFamily(spec, None, {}), values)
        x = dist.bound_family.support.get_probe_value(3 * u, None)
        product = compute_full_natural(dist) * dist.bound_family.compute_statistic(x)
        return compute_tails(dist, x).log_value / product - 1

    return jax.vmap(compute_residual)(jnp.array(_PROBE_COORDINATES))


@functools.lru_cache(1024)
def has_linear_log_survival(spec: FamilySpec) -> bool:
    """Whether the `tails` hint gives log P(X > x) = ηT(x), so that hazards are proportional."""
    is_plain = type(spec.variant) is Variant and spec.has_named_parameters and spec.offset is None
    if not (is_plain and spec.tails and type(spec.support) is Interval):
        return False
    if len(spec.estimable_names) != 1 or spec.symmetry.has_center or spec.is_scale_mixture:
        return False
    if not isinstance(BoundFamily(spec, None, {}).get_natural_shapes(), jax.ShapeDtypeStruct):
        return False
    return bool(
        np.abs(evaluate_on_host(_compute_survival_residuals, spec=spec)).max() < _TAIL_ERROR
    )


def _to_half_open(family: BoundFamily, bounds: Bounds, open_side: Array | None) -> Bounds:
    if not has_point_masses(family):
        return bounds
    side = 0.0 if open_side is None else open_side

    def move_below(x: Array, is_moved: Array | bool) -> Array:
        return jnp.where(is_moved & jnp.isfinite(x), exclude_outcome(family, x), x)

    return type(bounds)(move_below(bounds.low, side >= 0), move_below(bounds.high, side > 0))


def _compute_each_tail(
    dist: BoundDistribution, points: list[Array], compute_tail: TailFunction = compute_tails
) -> list[Tail]:
    """A loop compiles the tails only once."""
    if len(points) == 1:
        return [compute_tail(dist, points[0])]
    tails = lax.map(functools.partial(compute_tail, dist), jnp.stack(points))
    return list(map(Tail, *map(jnp.unstack, tails), strict=True))


def compute_interval_log_prob(dist: BoundDistribution, bounds: Bounds) -> Array:
    """log P(low < X ≤ high)."""
    tails = _compute_each_tail(dist, bounds.list_ends())
    return bounds.compute_log_mass(dist.bound_family, tails)[0]


def compute_row_terms(
    dist: BoundDistribution,
    x: Array | CensoredValue,
    compute_density: DensityTerms = compute_log_prob_terms,
    compute_tail: TailFunction = compute_tails,
) -> SumWithMagnitude:
    """The log-likelihood of one row, which is an observation or a `CensoredValue`."""
    if not isinstance(x, CensoredValue):
        return compute_density(dist, x)
    family, is_exact = dist.bound_family, x.is_exact
    bounds, window = x.compute_ranges(family)
    ends = stop_gradient_unless(~is_exact, bounds.list_ends())
    tails = _compute_each_tail(dist, ends + (window.list_ends() if window else []), compute_tail)
    log_mass, fraction = bounds.compute_log_mass(family, tails[: len(ends)])
    can_be_narrow = isinstance(bounds, TwoBounds) and not family.spec.static_support.is_discrete
    is_narrow = can_be_narrow and (fraction < _NARROW_FRACTION) & (bounds.low < bounds.high)
    # An unused density must be finite, as it is at an end of the interval inside the support.
    support, end = family.observed_support, bounds.get_nearer_end()
    end = jnp.where((end > support.low) & (end < support.high), end, family.get_example())
    point = jnp.where(is_narrow, bounds.get_midpoint(), lax.stop_gradient(end))
    point = jnp.where(is_exact, x.bounds.low, point)
    log_density, magnitude = compute_density(dist, point)
    if can_be_narrow:
        midpoint = log_density + jnp.log(jnp.where(is_narrow, bounds.high - bounds.low, 1.0))
        # The rule fails on a wide interval of little mass, as between two modes.
        error = jnp.abs(midpoint - log_mass) * fraction
        is_narrow &= ~(error > _TAIL_ERROR * (1 + jnp.abs(log_mass)))
        log_mass = jnp.where(is_narrow, midpoint, log_mass)
    log_density = jnp.where(x.is_in_window(point), log_density, -jnp.inf)
    value = jnp.where(is_exact, log_density, restore_limit(log_mass, dist))
    magnitude = jnp.where(is_exact, magnitude, jnp.abs(log_mass))
    if window is not None:
        log_window = window.compute_log_mass(family, tails[len(ends) :])[0]
        value, magnitude = value - log_window, magnitude + jnp.abs(log_window)
    value = jnp.where(x.bounds.low <= x.bounds.high, value, jnp.nan)
    return SumWithMagnitude(value, lax.stop_gradient(magnitude))


def compute_row_log_likelihood(dist: BoundDistribution, x: Array | CensoredValue) -> Array:
    return compute_row_terms(dist, x).value


def compute_censored_log_prob(dist: BoundDistribution, x: CensoredValue) -> Array:
    """`compute_row_log_likelihood`, with the digits that `log_prob` has at large parameters."""

    def compute_density(dist: BoundDistribution, x: Array) -> SumWithMagnitude:
        value, magnitude = compute_log_prob_terms(dist, x)
        if can_cancel(dist.family.spec):
            recompute = functools.partial(compute_accurate_log_prob, *lax.stop_gradient((dist, x)))
            value = refine_value(value, has_cancelled(value, magnitude), recompute)
        return SumWithMagnitude(value, magnitude)

    return compute_row_terms(dist, x, compute_density).value
