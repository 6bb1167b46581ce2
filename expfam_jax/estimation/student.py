"""The likelihood of a Student's t, and its start by EM, whose steps are weighted Gaussian fits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.reductions import sum_entries
from ..backend.trees import pytree, select_tree
from ..core.bound_distribution import BoundDistribution, standardize_distribution
from ..core.bound_family import BoundFamily
from ..data.clamping import has_overflowed
from ..data.statistics import summarize_rows
from ..derived.density import SumWithMagnitude, compute_log_density
from ..domains.symmetries import Values
from ..numerics import student
from ..solver.likelihood import ROW_MAGNITUDE, FitContext, MeanStatistics, RowLikelihood, Rows

# The likelihood can have several modes in df, so EM visits each of these. The first is a Gaussian.
_DF_GRID = (1e30, 12.0, 4.0, 1.0, 0.25)
# The start for data that a Gaussian fits best on the grid, but whose excess kurtosis is positive.
_NEARLY_GAUSSIAN_DF = 40.0
# EM leaves a df once the log of each entry's scale changes by less. Newton's method does the rest.
_LOG_SCALE_TOLERANCE = 0.03
_MAX_STEPS = 120
# Sums of squares of entries up to this magnitude are finite.
_MAX_START_ENTRY = 1e100


@pytree
class StudentLikelihood(RowLikelihood):
    """Evaluates the rows in standardised coordinates, where a distant location loses no digits."""

    is_clamped: Array  # Whether overflow would bias df. The loss is then NaN, which fails the fit.

    def compute_loss(self, context: FitContext, values: Values) -> SumWithMagnitude:
        family = context.family.bind_fixed_params(values)
        fixed_params = family.spec.symmetry.standardize_parameters(
            context.standardization, context.family.fixed_params
        )
        distribution = BoundDistribution(family, fixed_params | values)
        standardization, eta, standard = standardize_distribution(distribution)

        def compute_term(x: Array) -> Array:
            y, log_slope, _ = family.transform_inverse(x)
            y = family.standardize_observation(context.standardization, y)
            z = standard.standardize_observation(standardization, y)
            return compute_log_density(standard, eta, z) - log_slope

        log_scale = standard.compute_log_jacobian(standardization)
        total = self.rows.weights @ jax.vmap(compute_term)(self.rows.x)
        total += jnp.where(self.is_clamped, jnp.nan, 0.0)
        magnitude = lax.stop_gradient(jnp.abs(log_scale)) + ROW_MAGNITUDE * (family.event_size or 1)
        return SumWithMagnitude(log_scale - total / self.summary.weight, magnitude)


class _Candidate(NamedTuple):
    score: Array
    df: Array
    summary: MeanStatistics


class _State(NamedTuple):
    precisions: Array  # The expected precision of each row.
    grid_index: Array | int
    log_scale: Array
    best: _Candidate
    has_light_tails: Array | bool
    step_count: Array | int


def create_student_likelihood(family: BoundFamily, rows: Rows) -> StudentLikelihood:
    """The likelihood, which starts from the weighted summary at the likeliest df of the grid."""
    spec, is_df_free = family.spec, family.has_free_shape_parameter
    frozen, (x, weights) = lax.stop_gradient((family, rows))
    is_clamped = has_overflowed(x, weights)
    # A summary that overflowed would mark these valid observations as invalid.
    x = jnp.where(is_clamped & jnp.isfinite(x), jnp.clip(x, -_MAX_START_ENTRY, _MAX_START_ENTRY), x)
    size, count = max(family.event_size or 1, 1), weights.sum()
    grid = jnp.array(_DF_GRID if is_df_free else [_DF_GRID[0], frozen.get_constants()["df"]])
    gaussian = BoundFamily(spec, family.event_size, frozen.fixed_params | {"df": jnp.ones(())})
    y = jax.vmap(lambda row: gaussian.transform_inverse(row)[0])(x)

    def run_m_step(precisions: Array) -> tuple[MeanStatistics, Array, Array]:
        """The summary; and under its Gaussian, the squared distances and the log of the scale."""
        summary = summarize_rows(gaussian, Rows(x, weights * precisions))
        values = gaussian.compute_start_hint(summary.mean)
        values = spec.symmetry.unstandardize_parameters(summary.standardization, values)
        distribution = BoundDistribution(gaussian, values | gaussian.fixed_params)
        standardization, _, _ = standardize_distribution(distribution)
        distances = jax.vmap(
            lambda row: sum_entries(gaussian.standardize_observation(standardization, row) ** 2)
        )(y)
        return summary, distances, jnp.asarray(gaussian.compute_log_jacobian(standardization))

    def run_em_step(state: _State) -> _State:
        summary, distances, log_scale = run_m_step(state.precisions)
        df, is_first = grid[state.grid_index], state.step_count == 0
        score = weights @ student.compute_log_density(df, distances, size) / count - log_scale
        change = jnp.abs(log_scale - state.log_scale)
        has_converged = (state.grid_index == 0) | (change < _LOG_SCALE_TOLERANCE * size)
        # A fixed df leaves nothing to compare.
        is_best = is_first | (has_converged & ((score > state.best.score) | (not is_df_free)))
        best = select_tree(is_best, _Candidate(score, df, summary), state.best)
        # At the Gaussian, the likelihood's derivative in 1/df is the excess kurtosis.
        is_light = weights @ distances**2 / count <= size * (size + 2)
        has_light_tails = jnp.where(is_first, is_light, state.has_light_tails)
        # The last df is visited only if each heavier tail so far has fitted better.
        continues = jnp.isfinite(score) & ~(has_converged & ~is_best & (df <= 1))
        index = jnp.where(continues, state.grid_index + has_converged, len(grid))
        df = grid[jnp.minimum(index, len(grid) - 1)]
        precisions = (df + size) / (df + distances)
        return _State(precisions, index, log_scale, best, has_light_tails, state.step_count + 1)

    ones, zero = jnp.ones(len(x)), jnp.zeros(())
    placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_m_step, ones)[0])
    final = lax.while_loop(
        lambda state: (state.grid_index < len(grid)) & (state.step_count < _MAX_STEPS),
        run_em_step,
        _State(ones, 0, zero, _Candidate(zero, zero, placeholder), False, 0),
    )
    gaussian_df = jnp.where(final.has_light_tails, jnp.inf, _NEARLY_GAUSSIAN_DF)
    df = jnp.where(final.best.df < _DF_GRID[0], final.best.df, gaussian_df)
    summary = final.best.summary._replace(weight=rows.weights.sum())
    return StudentLikelihood(
        summary, rows, {"df": df} if is_df_free else {}, is_clamped & is_df_free
    )
