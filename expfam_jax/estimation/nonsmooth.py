"""Fits with a parameter in which the likelihood is not smooth, such as a Laplace's location."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.trees import Tree, concatenate_leaves, stop_gradient_unless
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..core.zero_modified import ZeroModified
from ..data.censoring import impute_rows
from ..data.statistics import bind_widest_support
from ..derived.censoring import CensoredValue, compute_row_log_likelihood
from ..domains.symmetries import Values
from ..numerics.implicit import attach_root_jvp
from ..solver.likelihood import Rows
from ..solver.objective import LogPrior
from ..solver.solve import NonsmoothEstimate, SolverResult
from ..solver.status import Status

# Fits the other parameters, with this one fixed in the family.
type Solve = Callable[[BoundFamily, Rows, LogPrior | None], SolverResult]

# The search covers sinh of this many times the data's spread, on either side of their mean.
_SEARCH_RADIUS, _BISECTION_COUNT = 6.0, 56
# A total score below this fraction of its terms is 0, and a relative distance below it is too.
_TOLERANCE = 1e-10


def undo_later_maps(family: BoundFamily, x: Array) -> Array:
    """x as an observation of the family that declared the shape parameters, or else an atom."""
    family = family.bind_fixed_params(family.get_example_values())
    while family.spec.inherits_search:
        x, family = family.bijector.compute_preimage(x), family.base_family
    if isinstance(variant := family.spec.variant, ZeroModified):
        return jnp.where(
            x == 0, variant.atom, undo_later_maps(variant.get_parent_family(family), x)
        )
    return x


def _compute_scores(family: BoundFamily, result: SolverResult, value: Array, x: Tree) -> Values:
    """The derivatives of each row's log-likelihood."""
    params = result.problem.parameterization.unstandardize_parameters(result.values)
    params = params | {family.nonsmooth_parameter: value}

    def compute_terms(name: str, value: Array) -> Array:
        distribution = BoundDistribution(family, params | {name: value})
        return jax.vmap(compute_row_log_likelihood, (None, 0))(distribution, x)

    # The scores that a caller ignores are then never computed.
    return {name: jax.jacfwd(compute_terms, 1)(name, value) for name, value in params.items()}


def _maximize_profile(
    solve: Solve, family: BoundFamily, rows: Rows, prior: LogPrior | None
) -> tuple[Array, Array]:
    """The maximum of the profile likelihood, and whether it is the end of a row's interval.

    Bisection finds where the score changes sign. It is NaN if the score never does.
    """
    name, statistic = family.nonsmooth_parameter, family.spec.order_statistic
    assert statistic is not None
    domain, frozen = family.get_domain(name), lax.stop_gradient((family, rows, prior))

    def sum_scores(value: Array, family: BoundFamily, rows: Rows, prior: LogPrior | None) -> Tree:
        result = solve(family.bind_fixed_params({name: value}), rows, prior)
        scores = rows.weights * _compute_scores(family, result, value, rows.x)[name]
        # Beyond the least observation, the data are invalid.
        is_valid = result.status != Status.INVALID_DATA
        return jnp.where(is_valid, scores.sum(), -jnp.inf), jnp.abs(scores).sum()

    def to_argument(x: Array) -> Array:
        return jnp.vectorize(lambda entry: undo_later_maps(family, entry))(x)

    weights = frozen[1].weights
    points = to_argument(impute_rows(bind_widest_support(family), rows.x, weights))
    points = domain.to_unconstrained(lax.stop_gradient(points))
    center = jnp.average(points, weights=weights)
    spread = jnp.where(weights != 0, jnp.abs(points - center), 0.0).max()
    spread = jnp.where(spread > 0, spread, 1.0)

    def to_value(t: Array) -> Array:
        return domain.from_unconstrained(center + spread * jnp.sinh(t))

    def find_plateau_end(side: Array) -> Array:
        def bisect(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            t, step = state
            total, magnitude = sum_scores(to_value(t), *frozen)
            return t + jnp.where(total >= -side * _TOLERANCE * magnitude, step, -step), step / 2

        initial = jnp.zeros(()), jnp.asarray(_SEARCH_RADIUS / 2, float)
        t = lax.fori_loop(0, _BISECTION_COUNT, bisect, initial)[0]
        return jnp.where(jnp.abs(t) < _SEARCH_RADIUS * (1 - _TOLERANCE), to_value(t), jnp.nan)

    def snap_to_row(value: Array) -> tuple[Array, Array]:
        ends = to_argument(concatenate_leaves((rows.x.bounds, rows.x.window)))
        distances = jnp.abs(domain.to_unconstrained(ends) - domain.to_unconstrained(value))
        distances = jnp.nan_to_num(lax.stop_gradient(distances), nan=jnp.inf)
        is_end = distances.min() < _TOLERANCE * (spread + _TOLERANCE**0.5 * jnp.abs(center))
        return jnp.where(is_end, ends[jnp.argmin(distances)], value), is_end

    roots = jax.vmap(find_plateau_end)(jnp.array(statistic.plateau_ends))
    values, is_end = jax.vmap(snap_to_row)(roots)
    is_smooth = ~is_end.all() & jnp.isfinite(roots).all()
    args = stop_gradient_unless(is_smooth, (family, rows, prior))
    root = attach_root_jvp(lambda *args: sum_scores(*args)[0], values.mean(), *args)
    return jnp.where(is_smooth, root, values.mean()), ~is_smooth


def solve_nonsmooth(
    solve: Solve, family: BoundFamily, rows: Rows, prior: LogPrior | None
) -> SolverResult:
    """Estimate the parameter by an order statistic, and then fit the others."""
    name, statistic = family.nonsmooth_parameter, family.spec.order_statistic
    assert statistic is not None
    domain, weights, is_breakpoint = family.get_domain(name), rows.weights, jnp.array(True)
    if is_censored := isinstance(rows.x, CensoredValue):
        value, is_breakpoint = _maximize_profile(solve, family, rows, prior)
        has_estimate = is_finite = jnp.isfinite(value)
        substitute = bind_widest_support(family).fixed_params[name]
    else:
        y = jax.vmap(lambda x: undo_later_maps(family, x))(rows.x)
        if modifier := family.spec.variant.zero_modifier:
            weights = jnp.where(y == modifier.atom, 0.0, weights)
        value, is_finite = statistic.select_value(y, weights), jnp.isfinite(rows.x).all()
        has_estimate, substitute = weights.sum() > 0, domain.get_example(None)
    value = jnp.where(has_estimate, value, substitute)
    value = stop_gradient_unless(domain.contains_value(value) & is_finite, value)
    result = solve(family.bind_fixed_params({name: value}), rows, prior)
    if is_censored:
        is_reported = has_estimate | (result.status == Status.INVALID_DATA)
        result = result._replace(status=jnp.where(is_reported, result.status, Status.NO_MLE.value))
    value, (x, weights) = stop_gradient_unless(result.is_usable, (value, rows))
    scores = _compute_scores(family, result, value, x)
    score, slopes = scores.pop(name), {}
    if is_censored and scores:
        # Censoring correlates the estimates, as a regression of this score on the others shows.
        others = jnp.stack(list(scores.values()))
        coef = jnp.linalg.solve(others * weights @ others.T, others @ (weights * score))
        coef = jnp.where(is_breakpoint & statistic.is_superefficient, 0.0, jnp.nan_to_num(coef))
        score, slopes = score - coef @ others, dict(zip(scores, -coef, strict=True))
    information = statistic.compute_information(score, weights)
    information = jnp.where(is_breakpoint, information, weights @ score**2)
    estimate = NonsmoothEstimate(value, 1 / information, slopes)
    return result._replace(order_statistics={name: estimate})
