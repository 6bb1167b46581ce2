"""Integrals of a log-concave function of one or two variables, along rays from its mode at 0.

The integrand may be NaN outside its domain.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.jaxprs import convert_closure
from ...backend.precision import EPSILON
from ...backend.trees import Tree
from ..roots import bisect_interval
from . import intervals, panels, totals
from .totals import Integrand, PureIntegrand, Term, Total

_FULL_TURN = (0, 2 * math.pi)
# A ray ends where the log-value is this far below that of the mode.
_NEGLIGIBLE_DECAY = 200
# The error of a ray's integral, in units of rounding. It is larger with a factor, which may be
# infinite at the boundary of the domain, since that boundary is known only to rounding.
_RAY_ERROR, _RAY_ERROR_WITH_FACTOR = 100.0, 1e8


def _restrict_to_ray(integrand: Integrand, direction: Array) -> tuple[Integrand, Array]:
    """The integrand in the radius, and the radius at which it is negligible or undefined."""
    threshold = integrand(0 * direction).log_value - _NEGLIGIBLE_DECAY

    def is_significant(exponent: Array) -> Array:
        return integrand(jnp.exp2(exponent) * direction).log_value > threshold

    def evaluate_radius(r: Array) -> Term:
        term = integrand(r * direction)
        value = jnp.where(jnp.isnan(term.log_value), -jnp.inf, term.log_value)
        term = term._replace(log_value=value + (len(direction) - 1) * jnp.log(r))
        return totals.normalize_factor(term) if jax.tree.leaves(term.factor) else term

    exponent = bisect_interval(is_significant, jnp.asarray(-64.0), 128, 60).low
    return evaluate_radius, lax.stop_gradient(jnp.exp2(exponent))


def _integrate_ray(integrand: Integrand, direction: Array) -> Total:
    radial, radius = _restrict_to_ray(integrand, direction)
    piece = intervals.create_piece(jnp.zeros(()), radius, jnp.ones(()))
    return intervals.integrate_piece(*totals.convert_integrand(radial), piece)


def _integrate_half_lines(integrand: Integrand) -> Total:
    return jax.vmap(functools.partial(_integrate_ray, integrand))(jnp.array([[-1.0], [1.0]]))


def _compute_direction(angle: Array) -> Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def _marginalize_radius(integrand: Integrand) -> tuple[PureIntegrand, list[Array]]:
    def evaluate_angle(angle: Array) -> Term:
        total = _integrate_ray(integrand, _compute_direction(angle))
        error = _RAY_ERROR_WITH_FACTOR if jax.tree.leaves(total.factor) else _RAY_ERROR
        return Term(total.log_value, integrand(jnp.zeros(2)).size + error, total.factor)

    return convert_closure(evaluate_angle, jnp.zeros(()))


def _create_profile(pure: PureIntegrand, captured: list[Array]) -> panels.Profile:
    def evaluate_profile(angle: Array) -> tuple[Array, Array, Array, Array]:
        term = pure(lax.stop_gradient(captured), angle)
        return term.log_value, term.size, EPSILON * (1 + angle), angle[None]

    return evaluate_profile


def integrate_around_mode(integrand: Integrand, size: int) -> Total:
    """The total in `size` dimensions. A factor's integral is exp(log_value) · factor."""
    if size == 1:
        return totals.sum_totals(_integrate_half_lines(integrand))
    pure, captured = _marginalize_radius(integrand)
    summand = totals.create_summand(pure)
    sums, estimate = panels.integrate_panels(
        functools.partial(_create_profile, pure),
        lambda parameters, nodes, masses, _: summand(parameters, nodes, masses, None),
        captured,
        jnp.array(_FULL_TURN),
    )
    total = totals.finalize_total(0.0, estimate.shift, sums)
    return total._replace(log_value=estimate.mark_failure(total.log_value))


def locate_around_mode(integrand: Integrand, size: int, levels: Tree) -> Array:
    """A draw, from uniform `levels` for its direction and its radius. It has no derivative."""
    if size == 1:
        logs = _integrate_half_lines(integrand).log_value
        direction = jnp.where(levels[0] < jax.nn.sigmoid(logs[0] - logs[1]), -1.0, 1.0)[None]
    else:
        profile, window = _create_profile(*_marginalize_radius(integrand)), jnp.array(_FULL_TURN)
        log_mass = panels.estimate_mass(profile, window)[0]
        angle = panels.find_quantile(profile, window, log_mass, levels[0]).compute_point()
        direction = _compute_direction(angle)
    radial, limit = _restrict_to_ray(integrand, direction)
    radius = intervals.locate_in_integral(radial, 0.0, limit, levels[1], (1,))
    return lax.stop_gradient(radius * direction)
