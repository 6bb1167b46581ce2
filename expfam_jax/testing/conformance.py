"""`check_family`, which tests any family against integrals of its own density."""

import contextlib
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
lazy import chex

from ..backend.precision import FLOAT64, get_result_dtype, jit_in_float64
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, concatenate_leaves
from ..core.bound_distribution import BoundDistribution, compute_full_natural
from ..core.parameterization import embed_natural
from ..core.spec import RANK_ONE
from ..derived.cumulative import compute_cdf, compute_quantile
from ..derived.density import compute_log_prob
from ..derived.geometry import compute_natural_params
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..distributions.product import Product, ProductDistribution
from ..domains.supports import Interval
from ..numerics.elementary import TINY
from ..numerics.hessian_solvers import extract_rank_one
from ..solver.status import FitWarning
from .nodes import create_integration_nodes

_DRAW_COUNT = 20_000
# Random checks allow this many standard errors.
_MAX_STANDARD_ERRORS = 6
_compute_full_natural = jit_in_float64(compute_full_natural)


def check_family(family: Family | Product, eta: Tree) -> None:
    """Raise `AssertionError` unless the family is consistent at one distribution.

    It checks that the density integrates to 1, that ∇A and ∇²A are the mean and covariance of T,
    that `from_expectation` inverts ∇A, and that each hint agrees with A, T and h. In several
    continuous dimensions the integrals are Monte Carlo ones, good to about 1%.

    >>> import expfam_jax as ef
    >>> ef.testing.check_family(ef.Exponential, -2.0)

    Args:
        family: the family or product to check.
        eta: one valid η, structured like T(x), or one distribution of the family. It has no batch
            axes.
    """
    if isinstance(family, Product):
        parts = eta.factors if isinstance(eta, ProductDistribution) else eta
        for pair in zip(family.factors, parts, strict=True):
            check_family(*pair)
        return
    has_free_natural = bool(family.spec.estimable_names)
    if isinstance(eta, Distribution):
        family = family.given(
            **{n: eta.params[n] for n in family.spec.constants if n not in family.fixed_params}
        )
        eta = eta.natural()
    distribution = family.from_natural(eta) if has_free_natural else family()
    if distribution.batch_shape:
        raise ValueError(
            f"check_family takes one η, not a batch of shape {distribution.batch_shape}."
        )
    with _describe_failure("to_natural must give the shapes of T(x)"):
        shapes = (
            jax.eval_shape(_compute_full_natural, distribution._bound),
            distribution.family._bound.get_natural_shapes(),
        )
        chex.assert_trees_all_equal_shapes(*map(jax.tree.leaves, shapes))
    tolerance = 1e-6 if get_result_dtype(distribution) == FLOAT64 else 1e-4
    mean, fisher = (
        _flatten_to_numpy(distribution.expectation()),
        np.asarray(distribution.fisher_information(), float),
    )
    deviation = np.sqrt(np.abs(np.diag(fisher)))
    max_error = tolerance * (np.abs(mean) + deviation)
    if not family.spec.natural_name:
        given = _flatten_to_numpy(eta)
        _assert_close(
            _flatten_to_numpy(distribution.natural()),
            given,
            tolerance * np.abs(given).max(),
            "to_natural must invert to_parameters",
        )
    with jax.enable_x64(True):
        _check_integrals(distribution._bound, mean, fisher, tolerance)
    if family.spec.hessian == RANK_ONE and len(fisher) > 2:
        _check_rank_one(fisher, tolerance)
    if has_free_natural:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            recovered = distribution.family.from_expectation(distribution.expectation())
        requirement = "from_expectation must invert ∇A (check `start` and `domain`)"
        _assert_close(_flatten_to_numpy(recovered.expectation()), mean, max_error, requirement)
    spec = family.spec.hinted_spec
    if spec.sampler or spec.source or spec.quantile:
        _check_sampler(distribution, mean, deviation, max_error)
    if not spec.static_support.ndim and (spec.tails or spec.source or spec.quantile):
        _check_tails(distribution, tolerance)


@contextlib.contextmanager
def _describe_failure(requirement: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{requirement}: {error}") from None


def _flatten_to_numpy(tree: Tree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def _assert_close(
    actual: ArrayLike, expected: ArrayLike, max_error: ArrayLike, requirement: str
) -> None:
    if not np.all(np.abs(np.asarray(actual) - expected) <= max_error):
        raise AssertionError(
            f"{requirement}: got {np.asarray(actual)}, expected {np.asarray(expected)}."
        )


def _compute_statistic(distribution: BoundDistribution, x: Array) -> Array:
    """T(x) in the family's own natural coordinates, flattened."""
    family = distribution.family
    return concatenate_leaves(
        jax.grad(lambda eta: compute_dot(embed_natural(family, eta), family.compute_statistic(x)))(
            compute_natural_params(distribution)
        )
    )


@jit_in_float64
def _compute_statistics(distribution: BoundDistribution, x: Array) -> Array:
    return jax.vmap(
        lambda x: _compute_statistic(
            distribution, distribution.bound_family.transform_inverse(x)[0]
        )
    )(x.astype(float))


def _compute_engine_log_density(distribution: BoundDistribution, y: Array) -> Array:
    """The engine's log-density of the untransformed y, by way of the observation and back."""
    x, log_slope = y, jnp.zeros(())
    if (family := distribution.bound_family).spec.variant.zero_modifier:
        x = family.transform_forward(y)
        return compute_log_prob(distribution, x) + family.transform_inverse(x)[1]
    for family in distribution.bound_family.list_transformed_families():
        mapping = family.bijector
        # Autodiff is the check on a `log_jacobian`, where it applies.
        bijector_to_check = (
            mapping._replace(log_jacobian=None) if isinstance(family.support, Interval) else mapping
        )
        x, log_slope = mapping.forward(x), log_slope + bijector_to_check.compute_log_jacobian(x)
    return compute_log_prob(distribution, x) + log_slope


@jit_in_float64
def _evaluate_at_nodes(distribution: BoundDistribution) -> tuple[Array, ...]:
    """At each node: its mass, T, and the log-density both as defined and as the engine has it."""
    family, eta = distribution.family, compute_full_natural(distribution)
    log_partition = family.compute_log_partition(eta)

    def compute_defined_log_density(x: Array) -> Array:
        value = compute_dot(family.add_offset(eta), family.compute_statistic(x)) - log_partition
        return jnp.where(
            family.support.contains_in_closure(x), value + family.compute_log_base(x), -jnp.inf
        )

    nodes, log_weights, is_random = create_integration_nodes(
        family.support, family.event_size, compute_defined_log_density
    )
    log_densities = jax.vmap(compute_defined_log_density)(nodes)
    engine = jax.vmap(lambda y: _compute_engine_log_density(distribution, y))(nodes)
    statistics = jax.vmap(lambda x: _compute_statistic(distribution, x))(nodes)
    return (
        jnp.exp(log_densities + log_weights),
        statistics,
        log_densities,
        engine,
        jnp.array(is_random),
    )


def _check_integrals(
    distribution: BoundDistribution, mean: np.ndarray, fisher: np.ndarray, tolerance: float
) -> None:
    masses, statistics, log_densities, engine, is_random = map(
        np.asarray, _evaluate_at_nodes(distribution, dtype=FLOAT64)
    )
    has_mass, count = np.isfinite(masses) & (masses > 1e-200), len(masses)
    masses, centred = masses[has_mass], statistics[has_mass] - mean

    def check_integral(
        first: np.ndarray,
        second: np.ndarray,
        expected: ArrayLike,
        scale: np.ndarray | float,
        requirement: str,
    ) -> None:
        """Compare the integral of first · secondᵀ with `expected`."""
        weighted = masses[:, None] * first
        actual = weighted.T @ second
        error = (
            np.sqrt(np.abs((weighted**2).T @ second**2 - actual**2 / count)) if is_random else 0.0
        )
        _assert_close(
            actual.squeeze(),
            np.squeeze(expected),
            np.squeeze(tolerance * scale + _MAX_STANDARD_ERRORS * error),
            requirement,
        )

    ones, deviation = np.ones((len(masses), 1)), np.sqrt(np.abs(np.diag(fisher)))
    check_integral(
        ones, ones, 1.0, 1.0, "The density must integrate to 1 (check A, h and the support)"
    )
    check_integral(
        ones, statistics[has_mass], mean, np.abs(mean) + deviation, "∇A must be the mean of T"
    )
    scale = deviation + 1e-3 * np.abs(mean)  # An entry of T may be constant.
    check_integral(
        centred, centred, fisher, np.outer(scale, scale), "∇²A must be the covariance of T"
    )
    is_in_bulk = masses > 1e-9 * masses.max()
    relative_error = (
        np.abs(engine[has_mass] - log_densities[has_mass]) / (1 + np.abs(log_densities[has_mass]))
    )[is_in_bulk]
    requirement = (
        "`symmetry`, `inner` and a map's inverse and Jacobian must leave log_prob unchanged"
    )
    _assert_close(relative_error.max(), 0.0, tolerance, requirement)


def _check_tails(distribution: Distribution, tolerance: float) -> None:
    levels = np.array([0.05, 0.4, 0.9])
    probability, slope, density, has_mass = map(
        np.asarray, _evaluate_at_quantiles(distribution._bound, levels, dtype=FLOAT64)
    )
    _assert_close(slope, density, tolerance * density, "The cdf must rise as the density says")
    # At a point mass the level may lie anywhere in the cdf's jump.
    half_jump = np.where(has_mass, density / 2, 0.0)
    _assert_close(
        probability - half_jump, levels, half_jump + tolerance, "`quantile` must invert the cdf"
    )


@jit_in_float64
def _evaluate_at_quantiles(distribution: BoundDistribution, levels: Array) -> tuple[Array, ...]:
    support = distribution.family.spec.static_support

    def evaluate_at_quantile(level: Array) -> tuple[Array, ...]:
        x = compute_quantile(distribution, level, 1 - level)
        density = jnp.exp(compute_log_prob(distribution, x))
        if support.is_discrete:
            probability, before = jax.vmap(compute_cdf, (None, 0))(
                distribution, x - jnp.array([0, 1e-3])
            )
            return probability, probability - before, density, jnp.array(True)
        probability, slope = jax.value_and_grad(compute_cdf, 1)(distribution, x)
        is_atom = (x == 0) & support.has_atom
        if support.has_atom:
            slope = jnp.where(is_atom, probability - compute_cdf(distribution, x - TINY), slope)
        return probability, slope, density, is_atom

    return jax.vmap(evaluate_at_quantile)(levels)


def _check_rank_one(fisher: np.ndarray, tolerance: float) -> None:
    matrix = jnp.asarray(fisher)
    _, column, scale = extract_rank_one(lambda v: (matrix * v).sum(1), jnp.diag(matrix))
    is_off_diagonal = ~np.eye(len(fisher), dtype=bool)
    rebuilt = np.outer(column, column)[is_off_diagonal] / (float(scale) or 1.0)
    _assert_close(
        rebuilt,
        fisher[is_off_diagonal],
        tolerance * np.abs(fisher).max(),
        f"∇²A must be {RANK_ONE}",
    )


def _check_sampler(
    distribution: Distribution, mean: np.ndarray, deviation: np.ndarray, max_error: np.ndarray
) -> None:
    draws = distribution.sample(jax.random.key(0), _DRAW_COUNT)
    with _describe_failure("Draws must have shape + event_shape"):
        chex.assert_shape(draws, (_DRAW_COUNT, *distribution.event_shape))
    _assert_close(
        jnp.isfinite(distribution.log_prob(draws)).mean(),
        1.0,
        0,
        "Every draw must be inside the support",
    )
    draws = distribution.family.spec.static_support.encode_value(draws)
    centred = np.asarray(_compute_statistics(distribution._bound, draws), float) - mean
    error = _MAX_STANDARD_ERRORS / np.sqrt(_DRAW_COUNT)
    _assert_close(
        centred.mean(0) + mean,
        mean,
        max_error + error * deviation,
        "The draws' mean of T must be ∇A",
    )
    squares = centred**2
    allowed = max_error * deviation + error * np.maximum(squares.std(0), deviation**2)
    _assert_close(
        squares.mean(0), deviation**2, allowed, "The draws' variance of T must be ∇²A's diagonal"
    )
