"""Tail probabilities of a scalar x, and the quantiles that invert them.

The log of the smaller tail is computed, by a hint or by a sum or integral, and gives the other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.branches import run_fallback
from ..backend.platforms import get_tuning
from ..backend.precision import EPSILON
from ..backend.trees import select_tree
from ..core.bijectors import Bijector
from ..core.bound_distribution import (
    BoundDistribution,
    clamp_infinite,
    clip_to_bounds,
    compute_full_natural,
    compute_standard_form,
    find_base_distribution,
    get_hint_arguments,
    restore_limit,
)
from ..core.bound_family import BoundFamily
from ..core.inspection import find_statistic_leaves
from ..core.normalizer import compute_total, exclude_atom
from ..core.spec import FamilySpec
from ..core.zero_masses import can_be_zero
from ..core.zero_modified import ZeroModified
from ..domains.supports import Circle, Line, Support
from ..domains.truncated_support import TruncatedSupport
from ..numerics import quadrature, roots
from ..numerics.elementary import LOG_ZERO, LOG_ZERO_THRESHOLD, TINY
from ..numerics.implicit import attach_root_jvp, evaluate_with_slope
from ..numerics.integral import Integrand
from ..numerics.integral.sums import sum_both_tails
from ..numerics.special import logsumexp
from ..numerics.tail_probabilities import LogTails, Tail, select_smaller_tail
from . import moments
from .anchoring import attach_anchor, standardize_at_anchor
from .asymptotes import Asymptote, Endpoint, find_endpoint
from .density import build_frozen_log_density, compute_log_prob
from .zero_mixture import ZeroMixture, find_zero_mixture

# Up to this many outcomes, a masked sum for each x is faster than a cumulative sum.
_MAX_MASKED_OUTCOMES = 16
# A listed fraction may have been rounded down by this relative error in float32.
_FLOAT32_ROUNDING = 6e-8
# A value this absolute plus this relative distance below an outcome is above all smaller outcomes.
_OUTCOME_OFFSET, _RELATIVE_OUTCOME_OFFSET = 1e-9, 1e-15
# Beyond this |A|, the terms of a sum have lost digits that standardization may preserve.
_MAX_SUMMED_LOG_PARTITION = 1e3
# A tail is NaN if rounding the terms of its integrand may leave a larger relative error in its log.
_MAX_ERROR = 1e-5
# An interval narrower than this fraction of its distance from 0 holds too few floats for a rule.
_MIN_RELATIVE_WIDTH = 1e-9
# This far below the bulk, the log of a tail is that of an exponential tail, to 1e-12.
_FAR_TAIL = 1e6
# The rounding error of a log tail, by which a count's cdf may fall short of a probability.
_LOG_TAIL_ERROR = 1e-12
# Beyond this coordinate t, eᵗ is out of range. A search that ends within the margin has diverged.
_MAX_COORDINATE, _COORDINATE_MARGIN = 708.0, 1e-6
# Halley's step leaves an error of about the cube of the score's residual, if its correction to
# Newton's step is small. Otherwise the error is about the square.
_SMALL_CORRECTION, _CUBIC_TOLERANCE, _QUADRATIC_TOLERANCE = 1e-5, 5e-6, 1e-8
# This residual is accepted if rounding prevents any further step.
_STALLED_TOLERANCE = 1e-3
# A bracket of this relative width holds only a few floats.
_BRACKET_TOLERANCE = 4e-15
# After this many steps, every second step bisects the bracket.
_TRUSTED_STEP_COUNT = 10


def get_tail_chunk_size(spec: FamilySpec) -> int:
    """The number of tail probabilities to compute at once."""
    spec = spec.hinted_spec
    is_fast = spec.tails or spec.source or spec.dimension
    return get_tuning().hinted_tail_count if is_fast else get_tuning().integral_count


def compute_support_bounds(dist: BoundDistribution) -> Array:
    """The least and greatest values of x."""
    if (source := find_base_distribution(dist, "tails")) is not None:
        bounds, bijector = compute_support_bounds(source[0]), source[1]
        if bijector is None:
            return bounds
        return clip_to_bounds(dist, jnp.sort(bijector.map_endpoints(*bounds)))
    if (mixture := find_zero_mixture(dist)) is not None:
        low, high = compute_support_bounds(mixture.parent)
        return jnp.array([jnp.minimum(low, 0.0), jnp.maximum(high, 0.0)])
    support = dist.bound_family.support
    bounds = jnp.array([support.low, support.high], float)
    is_angle = isinstance(support, Circle)
    return compute_standard_form(dist)[0].from_standard(bounds) if is_angle else bounds


def compute_cdf(dist: BoundDistribution, x: Array) -> Array:
    return compute_tails(dist, x).cdf


def compute_log_cdf(dist: BoundDistribution, x: Array) -> Array:
    return restore_limit(compute_tails(dist, x).logs[0], dist)


def compute_log_survival(dist: BoundDistribution, x: Array) -> Array:
    return restore_limit(compute_tails(dist, x).logs[1], dist)


def compute_tails(dist: BoundDistribution, x: Array) -> Tail:
    return extend_tails(dist, x, functools.partial(_compute_interior_tail, dist))


def extend_tails(
    dist: BoundDistribution, x: Array, compute_interior: Callable[[Array], Tail]
) -> Tail:
    """The tail at any x, from `compute_interior` between the ends of the support of `dist`."""
    family, (low, high) = dist.bound_family, lax.stop_gradient(compute_support_bounds(dist))
    if isinstance(family.observed_support, Circle):
        center = compute_standard_form(dist)[0].from_standard(jnp.zeros(()))
        x = center + family.observed_support.wrap_angle(x - center)
    is_below = (x < low) | (x == -jnp.inf) if family.support.is_discrete else x <= low
    if family.support.has_atom:
        is_below &= (x != 0) | (low > 0)
    is_above = x >= high
    is_inside = ~(is_below | is_above | jnp.isnan(x))
    safe_x = jnp.where(is_inside, x, jnp.clip(family.get_example(), low, high))
    tail, outside = compute_interior(safe_x), jnp.where(jnp.isnan(x), jnp.nan, -jnp.inf)
    if tail.is_upper is True:
        # Keeping the flag constant avoids computing the other tail.
        return Tail(jnp.where(is_inside, tail.log_value, jnp.where(is_below, 0.0, outside)), True)
    return select_tree(is_inside, tail, Tail(outside, is_above))


def _compute_interior_tail(dist: BoundDistribution, x: Array) -> Tail:
    spec = dist.family.spec
    if (source := find_base_distribution(dist, "tails")) is not None:
        base, bijector = source
        return _transform_tail(base, bijector, x) if bijector else compute_tails(base, x)
    if (mixture := find_zero_mixture(dist)) is not None:
        return _compute_mixture_tail(mixture, x)
    x = jnp.floor(x) if spec.static_support.is_integer else x
    if spec.tails is not None:
        hinted = spec.tails(x, **get_hint_arguments(spec.tails, dist))
        return hinted if isinstance(hinted, Tail) else select_smaller_tail(*hinted)
    if (outcomes := dist.bound_family.support.list_outcomes()) is not None:
        return _sum_outcomes(dist, outcomes, x)
    if spec.static_support.is_integer and not spec.has_numerical_log_partition:
        return _sum_counts(dist, x)
    if spec.static_support.has_atom:
        return _integrate_tails_with_atom(dist, x)
    return _integrate_tails(dist, x)


def _compute_mixture_tail(mixture: ZeroMixture, x: Array) -> Tail:
    family, point = mixture.parent.bound_family, x
    if can_be_zero(family.spec):
        # Below 0 the parent's lower tail has the same nonzero outcomes, and nothing to subtract.
        is_at_zero = (jnp.floor(x) if _is_count(family) else x) == 0
        point = jnp.where(is_at_zero, exclude_outcome(family, jnp.zeros(())), x)
    logs = compute_tails(mixture.parent, point).logs
    return select_tail(*mixture.compute_log_tails(x, logs, point >= 0))


def _is_count(family: BoundFamily) -> bool:
    return family.spec.static_support.is_integer and not family.spec.is_transformed


def _is_increasing(base: BoundDistribution, bijector: Bijector) -> Array:
    first, last = bijector.map_endpoints(*compute_support_bounds(base))
    return first < last


def _transform_tail(base: BoundDistribution, bijector: Bijector, x: Array) -> Tail:
    y, is_increasing = bijector.compute_preimage(x), _is_increasing(base, bijector)
    # A decreasing bijector maps X ≤ x to Y ≥ y, which includes any mass at y.
    is_discrete = base.family.spec.static_support.is_discrete
    before = exclude_outcome(base.bound_family, y) if is_discrete else y
    log_tail, is_upper = compute_tails(base, jnp.where(is_increasing, y, before))
    if (endpoint := find_endpoint(base, bijector, y)) is not None:
        fit = functools.partial(fit_tail_asymptote, base, bijector, endpoint)
        log_tail = run_fallback(endpoint.is_near, lambda: fit().compute_log_value(x), log_tail)
        is_upper = jnp.where(endpoint.is_near, endpoint.is_upper, is_upper)
    return Tail(log_tail, is_upper == is_increasing)


def exclude_outcome(family: BoundFamily, x: Array) -> Array:
    """A value below x, and above every smaller outcome. Beside an atom, only 0 is an outcome."""
    if family.spec.static_support.has_atom:
        return jnp.where(x == 0, -TINY, x)
    if isinstance(variant := family.spec.variant, ZeroModified):
        return exclude_outcome(variant.get_parent_family(family), x)
    before = x - _OUTCOME_OFFSET - _RELATIVE_OUTCOME_OFFSET * jnp.abs(x)
    if not (family.spec.is_transformed and family.spec.static_support.is_integer):
        return before
    # The family's own bijector would round such a near value back to x.
    count = family.transform_inverse(x)[0]
    neighbor = jnp.fmin(*map(family.transform_forward, (count - 0.25, count + 0.25)))
    return jnp.where(count == jnp.round(count), jnp.fmin(before, neighbor), before)


def fit_tail_asymptote(base: BoundDistribution, bijector: Bijector, end: Endpoint) -> Asymptote:
    """The asymptote of the log of the probability between y and the endpoint `end`."""
    return end.fit_asymptote(
        bijector, lambda y: jnp.where(end.is_upper, *compute_tails(base, y).logs[::-1])
    )


def select_tail(log_lower: Array, log_upper: Array) -> Tail:
    log_tail, is_upper = select_smaller_tail(log_lower, log_upper)
    return Tail(jnp.where(log_tail < LOG_ZERO_THRESHOLD, -jnp.inf, log_tail), is_upper)


def _sum_outcomes(dist: BoundDistribution, outcomes: Array, x: Array) -> Tail:
    log_masses = jax.vmap(lambda x: jnp.maximum(compute_log_prob(dist, x), LOG_ZERO))(outcomes)
    x = x if dist.family.spec.static_support.is_integer else x + _FLOAT32_ROUNDING * jnp.abs(x)
    if len(outcomes) <= _MAX_MASKED_OUTCOMES:
        masks = outcomes <= x, ~(outcomes <= x)
        return select_tail(*(logsumexp(jnp.where(mask, log_masses, LOG_ZERO)) for mask in masks))
    count = jnp.searchsorted(outcomes, x, side="right")
    log_upper = lax.cumlogsumexp(log_masses, reverse=True)[count]
    return select_tail(lax.cumlogsumexp(log_masses)[count - 1], log_upper)


def _sum_counts(dist: BoundDistribution, k: Array) -> Tail:
    """Sum both tails term by term, where a few hundred terms total exp A."""
    family, eta = dist.bound_family, clamp_infinite(compute_full_natural(dist))
    integrand, bounds = family.create_integrand(eta), compute_support_bounds(dist)
    logs, has_converged = sum_both_tails(lambda k: integrand(k).log_value, k, *bounds)
    log_total = logsumexp(logs)
    tolerance = quadrature.MASS_TOLERANCE * (1 + jnp.abs(log_total))
    is_complete = jnp.abs(log_total - family.compute_log_partition(eta)) < tolerance
    is_accurate = has_converged & is_complete & (jnp.abs(log_total) < _MAX_SUMMED_LOG_PARTITION)
    logs -= log_total
    logs = run_fallback(~is_accurate, lambda: jnp.stack(_integrate_tails(dist, k).logs), logs)
    return select_tail(*logs)


def _integrate_tails(dist: BoundDistribution, x: Array) -> Tail:
    form, spec = standardize_at_anchor(dist), dist.family.spec
    is_count = spec.static_support.is_integer and not spec.has_numerical_log_partition
    if is_count and form.standardization.scale is None:
        # Only large counts reach this point, and their terms cancel.
        form = attach_anchor(form.family, form.standardization, form.eta)
    support, z = form.family.support, form.to_standard(x)
    # A reflection reverses the order: X ≤ x is then Z ≥ z.
    is_reversed = form.standardization.apply_scale(jnp.ones(())) < 0
    last = z - jnp.where(is_reversed, 1.0, 0.0) if support.is_discrete else z
    intervals = jnp.array([[-jnp.inf, last], [last + float(support.is_discrete), jnp.inf]])
    integrand = form.family.create_integrand(clamp_infinite(form.eta))
    is_unbounded = not (spec.is_bounded or spec.is_truncated)

    def integrate_interval(bounds: Array) -> Array:
        return compute_total(TruncatedSupport(support, *bounds), integrand, is_unbounded).log_value

    logs = _replace_unresolved(jax.vmap(integrate_interval)(intervals), integrand, z, support)
    lower, upper = logs - logsumexp(jnp.maximum(logs, LOG_ZERO))
    log_tail, is_upper = select_tail(*select_tree(is_reversed, (upper, lower), (lower, upper)))
    error = lax.stop_gradient(EPSILON * integrand(z).size / jnp.maximum(-log_tail, 1.0))
    return Tail(jnp.where(error > _MAX_ERROR, jnp.nan, log_tail), is_upper)


def _integrate_tails_with_atom(dist: BoundDistribution, x: Array) -> Tail:
    """Integrate the continuous part on each side of x, and add the atom to its own side."""
    family, eta = dist.bound_family, clamp_infinite(compute_full_natural(dist))
    support, integrand = family.support.without_atom, exclude_atom(family.create_integrand(eta))
    # At an end of the continuous part one integral is empty, so x moves inside and they are summed.
    is_before, is_after = x <= support.low, x >= support.high
    cut = jnp.where(is_before | is_after, family.get_example(), x)

    def integrate_interval(bounds: Array) -> Array:
        return compute_total(TruncatedSupport(support, *bounds), integrand, True).log_value

    logs = jax.vmap(integrate_interval)(jnp.array([[-jnp.inf, cut], [cut, jnp.inf]]))
    logs = _replace_unresolved(logs, integrand, cut, support) - family.compute_log_partition(eta)
    terms = jnp.maximum(jnp.append(logs, compute_log_prob(dist, jnp.zeros(()))), LOG_ZERO)
    is_lower = jnp.array([~is_before, is_after, x >= 0])
    return select_tail(*(logsumexp(jnp.where(m, terms, LOG_ZERO)) for m in (is_lower, ~is_lower)))


def _replace_unresolved(logs: Array, integrand: Integrand, z: Array, support: Support) -> Array:
    """Estimate the log-mass on either side of z, if it lies on too few floats to integrate over.

    That happens in a short interval at an end of the support, or in a steep tail.
    """
    log_value, slope = evaluate_with_slope(lambda z: integrand(z).log_value, z)
    widths = lax.stop_gradient(jnp.stack([z - support.low, support.high - z]))
    rates = lax.stop_gradient(jnp.stack([slope, -slope]))
    is_short = (widths < _MIN_RELATIVE_WIDTH * jnp.abs(z)) & (not support.is_discrete)
    is_steep = (rates * jnp.abs(z) > _FAR_TAIL) & (log_value < logs[::-1] - _FAR_TAIL)
    lengths = jnp.where(is_steep, -jnp.expm1(-rates * widths) / rates, widths)
    estimates = jnp.where(is_short | is_steep, log_value + jnp.log(lengths), jnp.nan)
    return jnp.where(logs < jnp.inf, logs, estimates)


def invert_probability(dist: BoundDistribution, q: Array, *, upper: bool, rounding: float) -> Array:
    """The x whose lower or `upper` tail is q. `rounding` is the relative error that q may have."""
    return compute_quantile(dist, *((1 - q, q) if upper else (q, 1 - q)), rounding * q)


def compute_quantile(
    dist: BoundDistribution, below: Array, above: Array, slack: Array | float = 0.0
) -> Array:
    """The x with these probabilities below and above it. They sum to 1, and the smaller is exact.

    A count is the least one whose cdf reaches `below`, to within the rounding error `slack`.
    """
    solve = functools.partial(_compute_interior_quantile, dist, slack=slack)
    return extend_quantile(dist, below, above, solve)


def extend_quantile(
    dist: BoundDistribution, below: Array, above: Array, solve: Callable[[Array, Array], Array]
) -> Array:
    """An end of the support of `dist` if a probability is 0, and otherwise `solve` of the two."""
    (low, high), is_inside = compute_support_bounds(dist), (below > 0) & (above > 0)
    safe_below, safe_above = select_tree(is_inside, (below, above), (0.5, 0.5))
    x = clip_to_bounds(dist, solve(safe_below, safe_above))
    bound = jnp.where(below == 0, low, jnp.where(above == 0, high, jnp.nan))
    return jnp.where(is_inside, x, bound)


def _compute_interior_quantile(
    dist: BoundDistribution, below: Array, above: Array, slack: Array | float
) -> Array:
    if (source := find_base_distribution(dist, "tails")) is not None:
        base, bijector = source
        if bijector is None:
            return compute_quantile(base, below, above, slack)
        # A decreasing bijector swaps the tails, and reverses the direction of the slack.
        is_increasing, swapped = _is_increasing(base, bijector), (above, below, -slack)
        below, above, slack = select_tree(is_increasing, (below, above, slack), swapped)
        y = compute_quantile(base, below, above, slack)
        if (endpoint := find_endpoint(base, bijector, y)) is None:
            return bijector.forward(y)
        log_tail = jnp.log(jnp.where(endpoint.is_upper, above, below))
        return run_fallback(
            endpoint.is_near,
            lambda: fit_tail_asymptote(base, bijector, endpoint).compute_x(log_tail),
            bijector.forward(jnp.where(endpoint.is_near, endpoint.nodes[0], y)),
        )
    if (mixture := find_zero_mixture(dist)) is not None:
        return _compute_mixture_quantile(mixture, below, above, slack)
    spec = dist.family.spec
    hinted = spec.quantile and spec.quantile(
        below, above, **get_hint_arguments(spec.quantile, dist)
    )
    if spec.static_support.is_discrete and (hinted is None or spec.tails):
        return _find_least_outcome(*lax.stop_gradient((dist, below, above, slack, hinted)))
    if hinted is not None:
        return hinted
    solve = _solve_quantile_with_atom if spec.static_support.has_atom else _solve_quantile
    return solve(dist, below, above)


def _compute_mixture_quantile(
    mixture: ZeroMixture, below: Array, above: Array, slack: Array | float
) -> Array:
    """The parent's quantile on whichever side of 0 has one, and otherwise 0."""
    parent, slack = mixture.parent, lax.stop_gradient(slack)
    support = parent.family.spec.static_observed_support

    def search_side(sign: Array | float) -> Array:
        sides = select_tree(sign > 0, (below, above), (above, below))
        near, far = mixture.to_parent_probabilities(*sides)
        is_inside = (near > 0) & (far < 1)
        sides = select_tree(sign > 0, (near, far), (far, near))
        lower, upper = select_tree(is_inside, sides, (0.5, 0.5))
        x = compute_quantile(parent, lower, upper, slack * jnp.exp(-mixture.log_weight))
        return jnp.where(is_inside & ~(sign * x <= 0), x, 0.0)

    if support is None or support.low < 0:
        return jax.vmap(search_side)(jnp.array([-1.0, 1.0])).sum()
    is_zero = compute_cdf_excess(mixture.masses, below, above, slack) >= 0
    x = search_side(1.0)
    return jnp.where(is_zero, 0.0, jnp.maximum(x, 1.0) if _is_count(parent.family) else x)


def _solve_quantile_with_atom(dist: BoundDistribution, below: Array, above: Array) -> Array:
    """0 if the probability lies in the cdf's jump there, and otherwise the root of the tails."""
    frozen, zero = lax.stop_gradient(dist), jnp.zeros(())
    logs, mass = compute_tails(frozen, zero).logs, jnp.exp(compute_log_prob(frozen, zero))
    has_negative = frozen.bound_family.support.low < 0
    negative, positive = jnp.where(has_negative, jnp.exp(logs[0]) - mass, 0.0), jnp.exp(logs[1])
    is_atom = (below > negative) & (compute_cdf_excess(logs, below, above, EPSILON * below) >= 0)
    # The search needs a probability that has a root: the middle of the larger continuous part.
    half = jnp.maximum(negative, positive) / 2
    middle = select_tree(negative > positive, (half, 1 - half), (1 - half, half))
    x = _solve_quantile(dist, *select_tree(is_atom, middle, (below, above)))
    return jnp.where(is_atom, 0.0, x)


def _compute_score(logs: LogTails) -> Array:
    """Increases with x about as a normal quantile does, and preserves the digits of either tail."""
    lower, upper = (jnp.sqrt(1 - 2 * log_tail) for log_tail in logs)
    return upper - lower


def compute_tail_score(dist: BoundDistribution, x: Array) -> Array:
    return _compute_score(compute_tails(dist, x).logs)


def compute_cdf_excess(logs: LogTails, below: Array, above: Array, slack: Array | float) -> Array:
    """A value that is not negative where the cdf reaches `below`, from the smaller tail."""
    smaller = jnp.where(below < above, below, above)
    margin = jnp.clip(slack / smaller, -0.5, 0.5) + jnp.sign(slack) * _LOG_TAIL_ERROR
    excess = jnp.where(below < above, logs[0] - jnp.log(smaller), jnp.log(smaller) - logs[1])
    return excess + lax.stop_gradient(margin)


def _find_least_outcome(
    dist: BoundDistribution, below: Array, above: Array, slack: Array | float, guess: Array | None
) -> Array:
    def compute_excess(k: Array) -> Array:
        return compute_cdf_excess(compute_tails(dist, k).logs, below, above, slack)

    family, (low, high) = dist.bound_family, compute_support_bounds(dist)
    outcomes = family.support.list_outcomes()
    if outcomes is not None and len(outcomes) == 2:
        return jnp.where(compute_excess(outcomes[0]) >= 0, outcomes[0], outcomes[1])
    if outcomes is not None and not family.support.is_integer:
        return outcomes[jnp.argmax(jax.vmap(compute_excess)(outcomes) >= 0)]
    if guess is None and find_statistic_leaves(family).identity is not None:
        score = _compute_score((jnp.log(below), jnp.log(above)))
        guess = moments.compute_mean(dist) + jnp.sqrt(moments.compute_variance(dist)) * score
    return roots.find_least_integer(compute_excess, low if guess is None else guess, low, high)


class _Coordinate:
    """An unbounded coordinate t that increases with x."""

    def __init__(self, dist: BoundDistribution) -> None:
        self.dist, self.form = dist, standardize_at_anchor(dist)
        line = self.form.family.support
        assert isinstance(line, Line)
        self.line = line

    def compute_x(self, t: Array) -> Array:
        z, _ = self.line.from_line(self.form.direction * t)
        return self.form.standardization.from_standard(z)

    def compute_t(self, z: Array) -> Array:
        return self.form.direction * self.line.to_line(z)

    def compute_log_density(self, t: Array) -> Array:
        z, log_jacobian = self.line.from_line(self.form.direction * t)
        log_prob = compute_log_prob(self.dist, self.form.standardization.from_standard(z))
        return log_prob + (log_jacobian + self.form.log_jacobian)

    def estimate_center(self) -> Array:
        """A value of t in the bulk of the distribution."""
        form, family, leaves = self.form, self.form.family, find_statistic_leaves(self.form.family)
        if leaves.identity is not None:
            x = moments.compute_mean(self.dist)
        elif leaves.logarithm is not None or family.spec.log_observation is not None:
            x = jnp.exp(moments.compute_mean(self.dist, jnp.log))
        elif form.standardization.shift is not None and not family.spec.is_truncated:
            return self.compute_t(jnp.zeros(()))
        else:
            frozen = build_frozen_log_density(family, form.eta)
            mode = quadrature.find_mode_on_line(self.line.transform_log_density(frozen))[0]
            return form.direction * mode
        t = self.compute_t(form.to_standard(x))
        return jnp.nan_to_num(t, posinf=30.0, neginf=-_MAX_COORDINATE)


def _compute_score_residual(t: Array, dist: BoundDistribution, below: Array, above: Array) -> Array:
    score = compute_tail_score(dist, _Coordinate(dist).compute_x(t))
    return score - _compute_score((jnp.log(below), jnp.log(above)))


def _compute_tail_slopes(logs: LogTails, log_density: Array) -> LogTails:
    return jnp.exp(log_density - logs[0]), -jnp.exp(log_density - logs[1])


def _compute_score_slope(logs: LogTails, log_density: Array) -> Array:
    return jax.jvp(_compute_score, (logs,), (_compute_tail_slopes(logs, log_density),))[1]


def _split_bracket(bracket: roots.Bracket) -> Array:
    return jnp.sinh((jnp.arcsinh(bracket.low) + jnp.arcsinh(bracket.high)) / 2)


def _solve_quantile(dist: BoundDistribution, below: Array, above: Array) -> Array:
    """Halley's method on the score of the tails, inside a bracket."""
    frozen, target = lax.stop_gradient((dist, _compute_score((jnp.log(below), jnp.log(above)))))
    coordinate = _Coordinate(frozen)
    evaluate_density = jax.jit(lambda t: evaluate_with_slope(coordinate.compute_log_density, t))

    def propose_step(search: roots.RootSearch) -> roots.RootStep:
        t, x = search.x, coordinate.compute_x(search.x)
        (log_density, density_slope), logs = evaluate_density(t), compute_tails(frozen, x).logs
        tangents = _compute_tail_slopes(logs, log_density), density_slope
        slope, curvature = jax.jvp(_compute_score_slope, (logs, log_density), tangents)
        residual = target - _compute_score(logs)
        step, limit = residual / slope, 2.0 * 4 ** jnp.minimum(search.step_count, 5)
        correction = step * curvature / (2 * slope)
        step = jnp.where(jnp.abs(correction) < 0.5, step / (1 + correction), step)
        proposal = t + jnp.clip(step, -limit, limit)
        is_cubic = jnp.abs(correction) < _SMALL_CORRECTION
        tolerance = jnp.where(is_cubic, _CUBIC_TOLERANCE, _QUADRATIC_TOLERANCE)
        tolerance *= jnp.minimum(slope, 1.0)
        # In a far tail, rounding may make the slope so steep that no step changes t.
        has_stalled = proposal == t
        if dist.family.spec.is_truncated:
            # In a narrow interval, many values of t round to one x.
            has_stalled |= coordinate.compute_x(proposal) == x
        is_final = jnp.abs(residual) < jnp.where(has_stalled, _STALLED_TOLERANCE, tolerance)
        is_trusted = (search.step_count < _TRUSTED_STEP_COUNT) | (search.step_count % 2 == 0)
        is_final |= jnp.isnan(residual)
        return roots.RootStep(residual > 0, residual, proposal, is_trusted, is_final)

    ends = coordinate.compute_t(jnp.array([coordinate.line.low, coordinate.line.high], float))
    first, last = (jnp.clip(t, -_MAX_COORDINATE, _MAX_COORDINATE) for t in (ends.min(), ends.max()))
    # The start is the quantile of a Gaussian that has the curvature at the center.
    center = jnp.clip(coordinate.estimate_center(), -700, 700)
    precision = -evaluate_with_slope(lambda t: evaluate_density(t)[1], center)[1]
    guess = center + jnp.where(precision > 0, jnp.clip(target * lax.rsqrt(precision), -2, 2), 0.0)
    start = jnp.where((center > first) & (center < last), center, (first + last) / 2)
    start = jnp.where((guess > first) & (guess < last), guess, start)
    args = propose_step, _split_bracket, start, roots.Bracket(first, last)
    result = roots.search_root(*args, tolerance=_BRACKET_TOLERANCE)
    # The score is infinite where x is out of float64's range. A quantile there rounds to a bound.
    is_low_infinite, is_high_infinite = map(jnp.isinf, result.residuals)
    has_failed = ~result.is_final & (is_low_infinite != is_high_infinite)
    underflows = (result.x < _COORDINATE_MARGIN - _MAX_COORDINATE) | has_failed & is_low_infinite
    overflows = (result.x > _MAX_COORDINATE - _COORDINATE_MARGIN) | has_failed & is_high_infinite
    t = jnp.where(underflows | overflows, start, result.x)
    x = _Coordinate(dist).compute_x(attach_root_jvp(_compute_score_residual, t, dist, below, above))
    low, high = compute_support_bounds(dist)
    return jnp.where(underflows, low, jnp.where(overflows, high, x))
