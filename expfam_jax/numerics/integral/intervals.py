"""Integrals over an interval, whose ends may be infinite.

The part on each side of zero gets a coordinate u that reaches every scale in it. With t = sinh u,
the distance to either end shrinks like e^∓t. Beyond float64's range the integrand is assumed to be
a power of that distance, which gives the remainder and shows whether the integral diverges.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.precision import EPSILON
from ...backend.trees import Tree, select_tree, stop_gradient_unless
from ..elementary import log
from ..quadrature import MAX_EXPONENT, compute_sinh_cosh
from ..special import logsumexp
from . import panels, totals
from .single_panel import integrate_single_panel
from .totals import Integrand, PureIntegrand, Term, Total

# The signs that x can have.
type Sides = tuple[int, ...]
BOTH_SIDES = (-1, 1)

# A third derivative with respect to an end stays in range at this distance from it.
_MIN_DISTANCE = 1e-100
# Within this power of 2 of an end's magnitude, x has too few digits to measure the distance.
_MIN_RELATIVE_EXPONENT = -43
# The bounds on the distance from an end to its outermost probe, relative to the piece's width.
_MIN_PROBE_OFFSET, _MAX_PROBE_OFFSET = 1e-40, 2.0**-12
# A remainder is ignored if its log-value is this far below the threshold of significance. Below
# the second margin its derivative is dropped, because that could be NaN.
_REMAINDER_MARGIN, _DERIVATIVE_MARGIN = 24, 1e3
# A change in the log-value within a noise below this counts as growth, so that ∫ dx/x diverges.
_MAX_NOISE = 1e-3
# The total is NaN if the extrapolation of a remainder contributes a larger relative error.
_MAX_REMAINDER_ERROR = 1e-7


class Remainders(NamedTuple):
    """The integrals beyond the two ends of a piece's window."""

    total: Total
    decay_rate: Array  # Of the log-value, per unit of |t|.
    relative_error: Array


class Piece(NamedTuple):
    """The points x = sign · y with y from `near` to `far`. An empty piece has placeholder ends."""

    sign: Array
    near: Array
    far: Array
    is_empty: Array
    unit: Array  # The distance from `near` at t = 0, if `far` is infinite.

    def compute_x(self, t: Array) -> tuple[Array, Array]:
        """x and dx/dt."""
        is_bounded = self.far < jnp.inf
        far = jnp.where(is_bounded, self.far, 2 * self.near + 1)
        stretch, width = self.unit * jnp.exp(t), far - self.near
        rest = 1 / (1 + jnp.where(is_bounded, stretch / width, 0.0))
        distance = stretch * rest
        y = jnp.abs(jnp.where(rest > 0.5, self.near + distance, far - width * rest))
        # The slope is taken at the rounded x, since a singular integrand is sensitive to that.
        rounded = (y - self.near) * jnp.where(is_bounded, (far - y) / width, 1.0)
        slope = distance * rest
        return self.sign * y, slope + lax.stop_gradient(rounded - slope)

    def transform_node(self, u: Array) -> tuple[Array, Array]:
        """x and dx/du."""
        t, cosh = compute_sinh_cosh(u)
        x, slope = self.compute_x(t)
        return x, slope * cosh

    def compute_u(self, x: Array) -> Array:
        """The inverse of `transform_node`, or +inf if x is outside the piece. No derivative."""
        sign, near, far, _, unit = lax.stop_gradient(self)
        distance = sign * x - near
        t = jnp.log(distance / unit) - jnp.log1p(-distance / (far - near))
        return jnp.where((distance > 0) & (sign * x < far), jnp.arcsinh(t), jnp.inf)

    def compute_probes(self) -> Array:
        """For each end, three values of t, from the outermost one inwards. No derivative."""
        _, near, far, _, unit = lax.stop_gradient(self)
        width, ends = far - near, jnp.stack([near, far])
        resolution = jnp.exp2(jnp.floor(jnp.log2(ends)) + _MIN_RELATIVE_EXPONENT)
        is_exact = (ends == 0) | (ends == jnp.inf)
        least = jnp.minimum(_MIN_DISTANCE, _MIN_PROBE_OFFSET * width)
        offset = jnp.clip(resolution, least, width * _MAX_PROBE_OFFSET)[:, None]
        offsets = offset * jnp.where(is_exact[:, None], 1e8, 2.0) ** np.arange(3)
        first = jnp.log(offsets[0] / unit) - jnp.log1p(-offsets[0] / width)
        last = jnp.log(width / unit) + jnp.log(width / offsets[1] - 1)
        largest = jnp.minimum(-np.log(_MIN_DISTANCE), MAX_EXPONENT - jnp.log(unit))
        return jnp.stack([first, jnp.where(is_exact[1], largest * (1 - np.arange(3) / 12), last)])

    def compute_window(self) -> Array:
        """The range of u, which has length zero for an empty piece."""
        return jnp.where(self.is_empty, 0.0, jnp.arcsinh(self.compute_probes()[:, 0]))

    def evaluate_probes(self, pure: PureIntegrand, captured: Tree, *extra: Array) -> Term:
        """The integrand in t at the six probes, followed by any `extra` values of t."""
        t = jnp.append(self.compute_probes(), jnp.array(extra))
        return jax.vmap(lambda t: _apply_jacobian(pure, captured, *self.compute_x(t)))(t)

    def estimate_remainders(self, terms: Term, threshold: Array) -> Remainders:
        """From the `terms` at the probes. Log-values far below `threshold` leave no remainder."""
        spacing = jnp.abs(jnp.diff(self.compute_probes()))
        values, sizes = (
            lax.stop_gradient(part[:6].reshape(2, 3)) for part in (terms.log_value, terms.size)
        )
        outermost, rates = values[:, 0], jnp.diff(values) / spacing
        noise = 16 * EPSILON * (sizes[:, 0] + jnp.abs(outermost))
        is_significant, decay = outermost > threshold - _REMAINDER_MARGIN, values[:, 1] - outermost
        is_growing = decay <= jnp.where(noise < _MAX_NOISE, noise, -noise)
        # An integrand that grows towards an end without a singularity is merely steep.
        is_singular = (jnp.abs(rates[:, 1] - rates[:, 0]) < 0.1) | (spacing[:, 0] > 2)
        is_unbounded = (outermost == jnp.inf) | is_growing & (is_significant | is_singular)
        is_used = ~self.is_empty & is_significant & (decay > noise)
        first, second = (jnp.where(is_used, terms.log_value[i:6:3], i) for i in (0, 1))
        rate = (second - first) / spacing[:, 0]
        limit = jnp.where(~self.is_empty & is_unbounded, jnp.inf, -jnp.inf)
        log_mass = jnp.where(is_used, first - jnp.log(rate), limit)
        error = jnp.where(is_used, jnp.abs(rates[:, 1] / rates[:, 0] - 1), 0.0)
        factor = jax.tree.map(lambda f: f[:6:3], terms.factor)
        return Remainders(Total(log_mass, factor), rate, error)


def create_piece(low: Array | float, high: Array | float, sign: Array) -> Piece:
    """The part of [low, high] that has this `sign`."""
    near, far = jnp.where(sign > 0, low, -high), jnp.where(sign > 0, high, -low)
    near = jnp.where(near >= 0, near, 0.0)
    is_empty = ~(far > near)
    near, far = jnp.where(is_empty, 0.0, near), jnp.where(is_empty, 1.0, far)
    unit = lax.stop_gradient(jnp.minimum(far - near, jnp.maximum(near, 1.0)))
    return Piece(sign, near, far, is_empty, unit)


def _apply_jacobian(pure: PureIntegrand, captured: Tree, x: Array, slope: Array) -> Term:
    term = pure(captured, x)
    return term._replace(log_value=term.log_value + log(slope))


def create_profile(pure: PureIntegrand, captured: Tree, piece: Piece) -> panels.Profile:
    captured, piece = lax.stop_gradient((captured, piece))

    def evaluate_profile(u: Array) -> tuple[Array, Array, Array, Array]:
        x, slope = piece.transform_node(u)
        term = _apply_jacobian(pure, captured, x, slope)
        y = jnp.abs(x)
        # The log of a power of the distance to either end is linear in one of these.
        coordinates = jnp.stack([jnp.log(y - piece.near), -jnp.log(piece.far - y)])
        return term.log_value, term.size, EPSILON * (y / slope + jnp.abs(u)), coordinates

    return evaluate_profile


def map_sides(sides: Sides, function: Callable[[Array], Tree]) -> Tree:
    """Stack the results of `function` for the signs in `sides`."""
    if len(sides) > 1:
        return jax.vmap(function)(jnp.array(sides, float))
    return jax.tree.map(lambda leaf: leaf[None], function(jnp.array(sides[0], float)))


def integrate_piece(
    pure: PureIntegrand, captured: Tree, piece: Piece, spike: Array | None = None
) -> Total:
    """The total over `piece`. If the x of a `spike` is given, it is one of the nodes."""

    def evaluate_term(parameters: tuple[Tree, Piece], u: Array) -> Term:
        captured, piece = parameters
        return _apply_jacobian(pure, captured, *piece.transform_node(u))

    def evaluate_probes(parameters: tuple[Tree, Piece], estimate: panels.MassEstimate) -> Term:
        """The terms at the probes, and last at the reference node."""
        captured, piece = parameters
        terms = piece.evaluate_probes(pure, captured, jnp.sinh(estimate.reference))
        is_used = terms.log_value > estimate.threshold - _DERIVATIVE_MARGIN
        is_used = is_used.at[-1].set(estimate.mass > 0)
        return jax.tree.map(lambda leaf: jax.vmap(stop_gradient_unless)(is_used, leaf), terms)

    parameters, summand = (captured, piece), totals.create_summand(evaluate_term)
    window, split = piece.compute_window(), np.inf if spike is None else piece.compute_u(spike)
    sums, estimate = panels.integrate_panels(
        lambda args: create_profile(pure, *args), summand, parameters, window, split
    )
    terms = totals.call_in_forward_mode(evaluate_probes, parameters, estimate)
    outer, _, errors = piece.estimate_remainders(terms, estimate.threshold)
    inner = totals.finalize_total(terms.log_value[-1], estimate.shift, sums)
    # A divergence at an end takes precedence over a failure inside the window.
    value = jnp.where(outer.log_value.max() == jnp.inf, 0.0, estimate.mark_failure(inner.log_value))
    parts = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), Total(value, inner.factor), outer
    )
    total = totals.sum_totals(parts)
    error = jnp.where(errors > 0, errors * jnp.exp(outer.log_value - total.log_value), 0.0).max()
    return Total(jnp.where(error > _MAX_REMAINDER_ERROR, jnp.nan, total.log_value), total.factor)


def integrate_interval(
    integrand: Integrand,
    low: Array | float,
    high: Array | float,
    sides: Sides = BOTH_SIDES,
    endless: bool = False,
) -> Total:
    """∫ exp f from `low` to `high`.

    One panel is tried first, unless `endless` says that an end is often infinite.
    """
    pure, captured = totals.convert_integrand(integrand)

    def integrate_sides(spike: Array | None = None) -> Total:
        def integrate_side(sign: Array) -> Total:
            return integrate_piece(pure, captured, create_piece(low, high, sign), spike)

        return totals.sum_totals(map_sides(sides, integrate_side))

    if endless:
        return integrate_sides()
    ends = jnp.asarray(low, float), jnp.asarray(high, float)
    return integrate_single_panel(pure, captured, *ends, sides == (1,), integrate_sides)


def choose_part(log_masses: Array, level: Array) -> tuple[Array, Array]:
    """A one-hot mask of the part that contains the quantile `level`, and the level within it."""
    masses = jnp.exp(log_masses - logsumexp(log_masses))
    cumulative, indices = jnp.cumsum(masses), jnp.arange(len(masses))
    last = jnp.where(masses > 0, indices, 0).max()
    mask = indices == jnp.minimum(jnp.sum(cumulative <= level), last)
    inner_level = jnp.where(mask, (level - cumulative) / masses + 1, 0.0).sum()
    return mask, jnp.clip(inner_level, 2.0**-54, 1 - 2.0**-53)


def select_row(mask: Array, stacked: Tree) -> Tree:
    """The row that a one-hot `mask` marks, by selects, which are faster than a gather."""
    rows = [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(mask))]
    return functools.reduce(
        lambda result, i: select_tree(mask[i], rows[i], result), range(len(rows)), rows[0]
    )


def locate_in_integral(
    integrand: Integrand,
    low: Array | float,
    high: Array | float,
    level: Array,
    sides: Sides = BOTH_SIDES,
) -> Array:
    """The x of a draw from exp f, for a uniform `level`. It has no derivative.

    Under `vmap` over `level`, the total mass is computed once.
    """
    pure, captured = totals.convert_integrand(integrand)
    captured, low, high = lax.stop_gradient((captured, low, high))

    def measure_side(sign: Array) -> Tree:
        piece = create_piece(low, high, sign)
        profile = create_profile(pure, captured, piece)
        inner, estimate = panels.estimate_mass(profile, piece.compute_window())
        terms = piece.evaluate_probes(pure, captured)
        outer, rates, _ = piece.estimate_remainders(terms, estimate.threshold)
        return piece, jnp.append(outer.log_value, inner), rates, piece.compute_probes()[:, 0]

    pieces, log_masses, rates, ends = map_sides(sides, measure_side)
    mask, level = choose_part(log_masses.ravel(), level)
    mask = mask.reshape(log_masses.shape)

    def search_side(piece: Piece, log_mass: Array) -> panels.PanelQuantile:
        profile = create_profile(pure, captured, piece)
        return panels.find_quantile(profile, piece.compute_window(), log_mass, level)

    quantiles = jax.vmap(search_side)(pieces, log_masses[:, 2])
    piece, rates, ends, quantile = select_row(mask.any(1), (pieces, rates, ends, quantiles))
    inside = jnp.sinh(quantile.compute_point())
    outside = ends + jnp.array([1, -1]) * jnp.log(level) / rates
    candidates = jnp.append(jnp.clip(outside, -MAX_EXPONENT, MAX_EXPONENT), inside)
    return piece.compute_x(select_row(mask.any(0), candidates))[0]
