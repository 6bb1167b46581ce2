"""The highest point of a log-density over a set of vectors or matrices."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backend.jaxprs import convert_closure
from ..backend.reductions import mark_argmax
from ..backend.trees import fill_nan_unless
from ..domains.array_supports import Simplex, Sphere
from ..domains.supports import Domain, Endpoint
from ..numerics.hessian_solvers import MAX_DENSE_SIZE, ConjugateGradientSolver, DenseSolver
from ..numerics.implicit import attach_minimizer_jvp
from ..numerics.newton import Outcome, minimize_objective
from ..numerics.quadrature import LogDensity
from ..numerics.scalar_maximum import MIN_POLE_ORDER

# Newton's method starts from the highest few of some fixed, scattered points.
_CANDIDATE_COUNT, _START_COUNT = 64, 4
_CANDIDATE_SPREAD = 2.0
_MAX_STEP_COUNT = 300
# An entry on a boundary is held this far inside it, relative to any nonzero bound.
_BOUNDARY_DISTANCE, _RELATIVE_BOUNDARY_DISTANCE = 1e-100, 1e-15
# The unconstrained coordinate of such an entry, at which it has no share of a sum.
_BOUNDARY_COORDINATE = 230.0
# A search that approaches a boundary without end has reached it within this distance.
_LIMIT_DISTANCE = 1e-11
# An exchange of one count must raise the log-probability by this fraction of its magnitude.
_MIN_RELATIVE_GAIN = 1e-14


def maximize_product_of_powers(powers: Array) -> Array:
    """The maximum of ∏ xᵢ^pᵢ on the simplex. If no power is positive, a vertex or the centre."""
    parts = jnp.where(powers > 0, powers, 0.0)
    degenerate = jnp.where(powers.max() == 0, powers == 0, mark_argmax(powers))
    parts = jnp.where(parts.sum() > 0, parts, degenerate)
    return parts / parts.sum()


def maximize_projection(direction: Array) -> Array:
    """The unit vector x with the greatest ⟨direction, x⟩. If all are equal, the first axis."""
    largest = lax.stop_gradient(jnp.abs(direction).max())
    scaled = direction / jnp.where(largest > 0, largest, 1.0)
    scaled = jnp.where(largest > 0, scaled, jnp.arange(len(direction)) == 0)
    return scaled / jnp.linalg.norm(scaled)


class _Exchange(NamedTuple):
    counts: Array
    is_improving: Array


def maximize_over_compositions(log_mass: LogDensity, mean: Array, total: Endpoint) -> Array:
    """Round `mean` to counts with this `total`, and move single counts while that is a gain.

    The result is the global maximum if `log_mass` is a sum of concave functions of each entry.
    """
    counts, units = jnp.floor(mean), jnp.eye(len(mean))
    counts += jnp.argsort(jnp.argsort(counts - mean)) < total - counts.sum()

    def exchange_count(state: _Exchange) -> _Exchange:
        x = state.counts
        raised, lowered = (jax.vmap(log_mass)(x + sign * units) for sign in (1, -1))
        gains = jnp.where((units == 0) & (x > 0), raised[:, None] + lowered, -jnp.inf)
        target, source = jnp.divmod(jnp.argmax(jnp.nan_to_num(gains, nan=-jnp.inf)), len(x))
        moved, value = x + units[target] - units[source], log_mass(x)
        is_gain = (x[source] > 0) & (log_mass(moved) - value > _MIN_RELATIVE_GAIN * jnp.abs(value))
        return _Exchange(jnp.where(is_gain, moved, x), is_gain)

    start = _Exchange(counts, jnp.array(True))
    return lax.while_loop(lambda state: state.is_improving, exchange_count, start).counts


class _Search(NamedTuple):
    point: Array
    loss: Array  # It is infinite if the search failed.
    outcome: Array


def _find_poles(log_density: LogDensity, domain: Domain, size: int | None) -> Array:
    """For each entry, −1 or +1 if the density is unbounded at its lower or upper end, or else 0."""
    example = domain.get_example(size)
    sides = jnp.zeros(example.shape)
    for side, end in _list_finite_ends(domain):

        def measure_order(is_selected: Array, side: int = side, end: float = end) -> Array:
            x = _to_value(domain, jnp.zeros(example.shape), side * is_selected)
            return jax.jvp(log_density, (x,), (is_selected * (end - x),))[1]

        orders = jax.vmap(measure_order)(jnp.eye(len(example)))
        is_pole = orders > MIN_POLE_ORDER
        # A constraint such as a fixed sum needs one entry that stays inside.
        is_constrained = ~domain.get_independent_mask(example).all()
        is_pole &= ~(is_constrained & is_pole.all() & mark_argmax(-orders))
        sides = jnp.where(is_pole, side, sides)
    return sides


def _list_finite_ends(domain: Domain) -> list[tuple[int, float]]:
    """The side and the value of each static bound that every entry of a vector shares."""
    # On the simplex an entry reaches 1 only through the others.
    sides = () if domain.ndim != 1 else (-1,) if isinstance(domain, Simplex) else (-1, 1)
    ends = ((side, domain.low if side < 0 else domain.high) for side in sides)
    return [(side, end) for side, end in ends if isinstance(end, float) and np.isfinite(end)]


def _to_value(domain: Domain, u: Array, sides: Array) -> Array:
    """The value at the coordinates u, with each entry that has a side held beside that bound."""
    x = domain.from_unconstrained(jnp.where(sides == 0, u, sides * _BOUNDARY_COORDINATE))
    for side, end in _list_finite_ends(domain):
        distance = max(_BOUNDARY_DISTANCE, _RELATIVE_BOUNDARY_DISTANCE * abs(end))
        x = jnp.where(sides == side, end - side * distance, x)
    return x


def maximize_over_domain(
    log_density: LogDensity, domain: Domain, size: int | None, starts: Array | None = None
) -> Array:
    """The highest maximum that Newton's method finds, with its derivatives; NaN if it finds none.

    `starts` are in unconstrained coordinates. An entry at whose bound the density is unbounded is
    put on that bound, and the other entries are maximised beside it.
    """
    shape = domain.get_shape(size)
    pure, captured = convert_closure(log_density, jnp.zeros(shape))
    frozen_density = functools.partial(pure, lax.stop_gradient(captured))
    sides = _find_poles(frozen_density, domain, size)

    def compute_loss(u: Array, function: LogDensity = frozen_density) -> Array:
        return -function(_to_value(domain, u, sides))

    def get_free_mask(u: Array) -> Array:
        held = jnp.where(sides == 0, u, sides * _BOUNDARY_COORDINATE)
        return domain.get_independent_mask(held) & (sides == 0)

    if starts is None:
        candidates = jnp.asarray(
            np.random.default_rng(0).normal(0, _CANDIDATE_SPREAD, (_CANDIDATE_COUNT, *shape))
        )
        losses = jnp.nan_to_num(jax.vmap(compute_loss)(candidates), nan=jnp.inf)
        starts = candidates[jnp.argsort(losses)[:_START_COUNT]]
    solver = DenseSolver if np.prod(shape) <= MAX_DENSE_SIZE else ConjugateGradientSolver

    def search_from(start: Array) -> _Search:
        solution = minimize_objective(
            lambda u: (loss := compute_loss(u), jnp.abs(loss)),
            start,
            get_free_mask(start),
            solver,
            max_steps=_MAX_STEP_COUNT,
            convex=False,
        )
        is_found = (solution.outcome <= Outcome.UNBOUNDED) | jnp.all(solution.gradient == 0)
        loss = jnp.where(is_found, solution.value, jnp.inf)
        return _Search(solution.point, loss, solution.outcome)

    def repeat_search(starts: Array, _: None) -> tuple[Array, _Search]:
        searches = jax.vmap(search_from)(starts)
        return jax.vmap(domain.from_unconstrained)(searches.point), searches

    # A search on a sphere stays in one hemisphere, so a second one continues from its end.
    pass_count = 2 if isinstance(domain, Sphere) else 1
    passes = lax.scan(repeat_search, lax.stop_gradient(starts), length=pass_count)[1]
    points, losses, outcomes = (leaf[-1] for leaf in passes)
    best = jnp.argmin(losses)
    u, limits = points[best], sides
    for side, end in _list_finite_ends(domain):
        is_near = jnp.abs(_to_value(domain, u, sides) - end) < _LIMIT_DISTANCE
        limits = jnp.where(is_near & (outcomes[best] != Outcome.MINIMUM), side, limits)
    loss = functools.partial(compute_loss, function=log_density)
    u = attach_minimizer_jvp(loss, u, get_free_mask(u) & (limits == 0), solver)
    x = _to_value(domain, u, limits)
    for side, end in _list_finite_ends(domain):
        x = jnp.where(limits == side, end, x)
    return fill_nan_unless(losses[best] < jnp.inf, x)
