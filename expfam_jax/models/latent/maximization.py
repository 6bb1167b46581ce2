"""The M-step of one emission: the solver's estimate, or one Newton step towards it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.branches import compute_if_any
from ...backend.reductions import compute_dot
from ...backend.trees import Tree, add_scaled, concatenate_leaves, fill_nan_unless
from ...data.statistics import summarize_rows
from ...domains.symmetries import Values
from ...estimation.likelihoods import guess_shape, solve_data
from ...estimation.nonsmooth import undo_later_maps
from ...numerics.hessian_solvers import Vector, compute_column
from ...solver.likelihood import Rows
from ...solver.objective import choose_hessian_solver
from ...solver.search import SolverOptions
from .accumulation import create_accumulator
from .emissions import Emission, RowEmission

# These bound the Newton decrement per unit weight. Above the first, a state may be collapsing.
_MAX_DECREMENT = 0.25
# Below this, a logarithm that still takes steps of `_MIN_DIVERGING_STEP` approaches a boundary.
_DIVERGING_DECREMENT, _MIN_DIVERGING_STEP = 1e-5, 0.4
# Below this, EM is about to converge, so the solver must confirm any point that is not regular.
_FINAL_DECREMENT = 1e-10
# Nearer to a boundary than this logarithm, rounding error may dominate the derivatives.
_MAX_REGULAR_COORDINATE = 10.0
# So large a gradient in a logarithm, with so small a decrement, means that the Hessian overflowed.
# The state is then too narrow for the solver to detect its collapse.
_STEEP_GRADIENT, _OVERFLOW_DECREMENT = 1e-3, 1e-40


class EmissionStep(NamedTuple):
    point: Tree  # NaN for a state that has no estimate.
    gradient: Tree  # Of the total objective, at the point that the step started from.
    is_partial: Array | bool


@dataclasses.dataclass(frozen=True)
class Maximizer:
    """Solves each state's problem from scratch. The cost of that is small for a summary."""

    emission: Emission

    def estimate_values(self, statistics: Tree, options: SolverOptions) -> Values:
        """The solver's estimates; NaN for a state that has none."""
        # The points of EM are in the coordinates of each parameter's usual domain.
        emission, options = self.emission, options._replace(extends_ranges=False)

        def solve_state(x: Array, statistics: Tree) -> Values:
            data = create_accumulator(emission).to_solver_data(x, statistics)
            family, prior = emission.bound_family, emission.prior
            return solve_data(data, family, prior, options=options).compute_params()

        return emission.map_factors(jax.vmap(solve_state, (None, 0)), emission.x, statistics)

    def guess_point(self, statistics: Tree, state_count: int) -> Tree:
        """The point that the first step starts from, or NaN."""
        shape = self.emission.factor_count, state_count
        return jax.tree.map(
            lambda leaf: jnp.full((*shape, *leaf.shape), jnp.nan),
            self.emission.coordinates.get_shapes(),
        )

    def run_step(
        self, point: Tree, statistics: Tree, is_active: Array, allows_partial: Array
    ) -> EmissionStep:
        """The step from `point`, whose E-step gave `statistics`; arbitrary unless `is_active`."""
        differentiate = jax.vmap(jax.grad(self._compute_objective), (0, 0, None))
        gradient = self.emission.map_factors(differentiate, point, statistics, self.emission.x)
        return EmissionStep(self._estimate_point(statistics, is_active), gradient, False)

    def _estimate_point(self, statistics: Tree, is_active: Array) -> Tree:
        # NaN ends the solver at once. A collapsed run would otherwise repeat its failing search.
        statistics = fill_nan_unless(is_active, statistics)
        values = self.estimate_values(statistics, SolverOptions(is_differentiable=False))
        return self.emission.map_states(self.emission.coordinates.to_point, values)

    def _compute_objective(self, point: Tree, statistics: Tree, x: Array) -> Array:
        """For one factor and state: the expected complete-data log-likelihood and the log-prior."""
        expected = create_accumulator(self.emission).compute_expected_log_prob(point, statistics, x)
        return expected + self.emission.compute_log_prior(point)


def _compute_gradient(function: Callable[[Vector], Array], vector: Vector) -> Vector:
    """In scalars, forward mode keeps each derivative elementwise up to one weighted sum."""
    if any(part.ndim for part in vector):
        return jax.grad(function)(vector)
    linear = jax.linearize(function, vector)[1]
    return [compute_column(lambda v: [linear(v)], vector, i)[0] for i in range(len(vector))]


def _find_largest(tree: Tree, mask: Array) -> Array:
    return jnp.where(mask, jnp.abs(concatenate_leaves(tree)), 0.0).max()


class _NewtonStep(NamedTuple):
    point: Tree
    gradient: Tree
    decrement: Array  # Twice the predicted improvement of the total objective.
    is_reliable: Array
    is_regular: Array  # Whether a small `decrement` proves that `point` is a maximum.
    has_collapsed: Array


class NewtonMaximizer(Maximizer):
    """For rows, where each of the solver's iterations is a pass over the data.

    One Newton step from the current point has the fixed points and the local rate of EM (Lange,
    1995). The solver runs only to decide on a collapse or a boundary, or where that step fails.
    """

    @override
    def guess_point(self, statistics: Array, state_count: int) -> Tree:
        emission, family = self.emission, self.emission.family
        if family.spec.start is None:
            return super().guess_point(statistics, state_count)

        def guess_state(x: Array, weights: Array) -> Tree:
            x = jax.vmap(emission.impute_row)(x)
            guess = self._guess_shape(x, weights) if family.has_free_shape_parameter else {}
            at_guess = family.bind_fixed_params(guess)
            summary = summarize_rows(at_guess, Rows(x, weights))
            hint = at_guess.compute_start_hint(summary.mean)
            values = family.spec.symmetry.unstandardize_parameters(summary.standardization, hint)
            return emission.coordinates.to_point(values | guess)

        return emission.map_factors(jax.vmap(guess_state, (None, 0)), emission.x, statistics)

    def _guess_shape(self, x: Array, weights: Array) -> Values:
        family = self.emission.family
        return guess_shape(family, jax.vmap(functools.partial(undo_later_maps, family))(x), weights)

    @override
    def run_step(
        self, point: Tree, statistics: Array, is_active: Array, allows_partial: Array
    ) -> EmissionStep:
        run_states = jax.vmap(self._run_newton_step, (0, 0, None))
        step = self.emission.map_factors(run_states, point, statistics, self.emission.x)
        is_final = step.decrement.sum() < _FINAL_DECREMENT * statistics.sum()
        is_partial = allows_partial & step.is_reliable.all() & (step.is_regular.all() | ~is_final)
        needs_solver = is_active & ~is_partial
        estimate = functools.partial(self._estimate_point, statistics, needs_solver)
        point = compute_if_any(needs_solver, estimate, step.point)
        point = fill_nan_unless(~step.has_collapsed.any(), point)
        return EmissionStep(point, step.gradient, is_partial)

    def _run_newton_step(self, point: Tree, weights: Array, x: Array) -> _NewtonStep:
        coordinates = self.emission.coordinates
        solver = choose_hessian_solver(self.emission.family, self.emission.prior)
        is_free, vector = coordinates.resolve_point(point).is_free, solver.pack_tree(point)

        def compute_loss(vector: Vector) -> Array:
            return -self._compute_objective(solver.unpack_vector(vector, point), weights, x)

        descent, product = jax.linearize(functools.partial(_compute_gradient, compute_loss), vector)
        ascent = [-entry for entry in descent]
        hessian = solver(product, vector, solver.pack_tree(is_free))
        direction, is_definite = hessian.solve_linear(ascent)
        gradient, step = (solver.unpack_vector(v, point) for v in (ascent, direction))
        decrement, weight = compute_dot(ascent, direction), weights.sum()
        is_log = concatenate_leaves(coordinates.mark_log_coordinates(point))
        has_boundary = concatenate_leaves(coordinates.mark_boundary_coordinates(point))
        log_step = _find_largest(step, is_log)
        is_diverging = log_step > _MIN_DIVERGING_STEP
        is_diverging &= decrement < _DIVERGING_DECREMENT * weight
        is_steep = _find_largest(gradient, is_log) > _STEEP_GRADIENT * weight
        return _NewtonStep(
            add_scaled(point, 1 / jnp.maximum(log_step, 1.0), step),
            gradient,
            decrement,
            is_reliable=(decrement < _MAX_DECREMENT * weight) & ~is_diverging,
            is_regular=is_definite
            & (_find_largest(point, has_boundary) < _MAX_REGULAR_COORDINATE)
            & ~is_steep,
            has_collapsed=is_steep & (decrement < _OVERFLOW_DECREMENT * weight),
        )


def create_maximizer(emission: Emission, accelerate: bool) -> Maximizer:
    is_partial = accelerate and isinstance(emission, RowEmission)
    return NewtonMaximizer(emission) if is_partial else Maximizer(emission)
