"""One regression's Cox-Reid adjusted likelihood, in t, the logarithm of 1 / concentration.

The adjustment subtracts half the log-determinant of the coefficients' information, which accounts
for their estimation. The means stay at their fitted values, being orthogonal to the concentration.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.trees import fill_nan_unless, pytree, select_tree, static_field
from ...domains.symmetries import Values
from ...numerics.implicit import attach_root_jvp, evaluate_with_slope
from ...numerics.linalg import compute_log_det, invert_by_sweeping, restrict_to_free
from ...numerics.roots import Bracket, RootSearch, RootStep, search_root
from .data import Layout, cast_to_float, map_rows
from .design import Design
from .measures import FittedModel
from .objective import Row
from .operators import LinearOperator
from .responses import GlmResponse, transform_response

# Outside this range of t, the concentration is at a limit.
_MIN_LOG_DISPERSION, _MAX_LOG_DISPERSION = -20.0, 12.0
_MAX_STEP = 2.0
# A search ends with a Newton step this short. A quadrature rule's centre need not be exact.
_MAXIMUM_TOLERANCE, _CENTER_TOLERANCE = 1e-6, 0.02
# A standardised column with a smaller fraction of its norm outside the earlier ones is dependent.
_RANK_TOLERANCE = 1e-10
# Gauss-Hermite nodes and weights, for an integrand near the standard normal density.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
# The quadrature rule is at most this many times as wide as the prior.
_MAX_WIDTH_RATIO = 2.0


def _to_shape_params(response: GlmResponse, name: str, log_dispersion: Array) -> Values:
    return {name: response.family.get_domain(name).low + jnp.exp(-log_dispersion)}


@pytree
class AdjustedLikelihood:
    response: GlmResponse  # With one predictor.
    rows: Row  # An unused row holds valid values.
    weights: Array
    columns: LinearOperator
    free: Array  # The columns that are linearly independent in the used rows.
    shape_name: str = static_field()
    layout: Layout = static_field()

    @jax.jit
    def compute_value(self, log_dispersion: Array) -> Array:
        shape_params = _to_shape_params(self.response, self.shape_name, log_dispersion)

        def evaluate_row(row: Row) -> tuple[Array, Array]:
            row = row._replace(fixed_params=row.fixed_params | shape_params)
            loss, family = self.response.differentiate_loss(row), self.response.bind_row(row).family
            log_base = family.compute_log_base(transform_response(family, row.y)[0])
            return log_base - loss.value, loss.expected[0, 0]

        values, information = map_rows(evaluate_row, self.rows)
        gram = self.columns.sum_gram(self.weights * information, self.layout)
        return self.weights @ values - compute_log_det(restrict_to_free(gram, self.free)) / 2

    def to_concentration(self, log_dispersion: Array) -> Array:
        return _to_shape_params(self.response, self.shape_name, log_dispersion)[self.shape_name]

    def compute_score(self, log_dispersion: Array) -> Array:
        return evaluate_with_slope(self.compute_value, log_dispersion)[1]


def build_adjusted_likelihood(fit: FittedModel, design: Design, name: str) -> AdjustedLikelihood:
    """`name` is the shape parameter's. A row whose mean is at a limit has no information on it."""
    data, layout = fit.data, fit.settings.layout
    response, predictor = fit.response.drop_shape_predictors(), fit.compute_predictor(data)
    weights, fixed_params, y = cast_to_float((data.weights, data.fixed_params, data.y))
    is_used = (weights > 0) & ~predictor.is_limit & (fit.estimate.has_values > 0)
    first = jnp.argmax(is_used)
    safe_params = {
        key: value[first if len(value) > 1 else 0] for key, value in fixed_params.items()
    }
    bound = response.bind_params(safe_params | _to_shape_params(response, name, jnp.zeros(())))
    safe_row = Row(safe_params, bound.family.get_example(), (bound.get_example_predictor(),))
    rows = map_rows(
        lambda flag, row: select_tree(flag, row, safe_row),
        is_used,
        Row(fixed_params, y, (predictor.z,)),
    )
    columns = design.standardize_columns(data.x, layout)
    gram = lax.stop_gradient(columns).sum_gram(1.0 * is_used, layout)
    free = invert_by_sweeping(gram, ~design.is_aliased, _RANK_TOLERANCE)[1] > 0
    weights = jnp.where(is_used, weights, 0.0)
    return AdjustedLikelihood(
        response, rows, weights, columns, free & ~design.is_aliased, name, layout
    )


class _Mode(NamedTuple):
    location: Array
    curvature: Array  # Of the negated log-posterior.


def _find_mode(
    likelihood: AdjustedLikelihood, center: Array, precision: Array | float, tolerance: float
) -> _Mode:
    """The mode of t under a normal prior, without derivatives. The search starts at `center`."""
    likelihood, center, precision = lax.stop_gradient((likelihood, center, precision))

    def compute_step(search: RootSearch) -> RootStep:
        score, slope = evaluate_with_slope(likelihood.compute_score, search.x)
        score, curvature = score - precision * (search.x - center), precision - slope
        step = jnp.where(curvature > 0, score / curvature, jnp.sign(score) * _MAX_STEP)
        proposal = search.x + jnp.clip(step, -_MAX_STEP, _MAX_STEP)
        proposal = jnp.clip(proposal, _MIN_LOG_DISPERSION, _MAX_LOG_DISPERSION)
        is_final = ~(jnp.abs(proposal - search.x) >= tolerance)
        return RootStep(score > 0, score, proposal, jnp.array(True), is_final, curvature)

    # The bracket is wider than the range, so that a search can end at a limit.
    low, high = (jnp.full((), t) for t in (_MIN_LOG_DISPERSION - 1, _MAX_LOG_DISPERSION + 1))
    search = search_root(
        compute_step, lambda ends: (ends.low + ends.high) / 2, center, Bracket(low, high), carry=low
    )
    return _Mode(search.x, search.carry)


def maximize_adjusted_likelihood(likelihood: AdjustedLikelihood, start: Array) -> Array:
    """The best t, which may be infinite; NaN if no residual degrees of freedom remain."""
    root = _find_mode(likelihood, start, 0.0, _MAXIMUM_TOLERANCE).location
    has_residual_df = likelihood.weights.sum() > likelihood.free.sum()
    is_interior = (root > _MIN_LOG_DISPERSION) & (root < _MAX_LOG_DISPERSION)

    def compute_residual(t: Array, likelihood: AdjustedLikelihood, has_root: Array) -> Array:
        return jnp.where(has_root, likelihood.compute_score(t), t)

    root = attach_root_jvp(compute_residual, root, likelihood, is_interior & has_residual_df)
    return fill_nan_unless(has_residual_df, jnp.where(is_interior, root, jnp.sign(root) * jnp.inf))


def compute_log_mean_dispersion(
    likelihood: AdjustedLikelihood, center: Array, scale: Array
) -> Array:
    """log E[exp t] in the posterior, for a normal prior on t with this `center` and `scale`."""
    mode = _find_mode(likelihood, center, scale**-2, _CENTER_TOLERANCE)
    max_width = _MAX_WIDTH_RATIO * lax.stop_gradient(scale)
    nodes = mode.location + _NODES * jnp.fmin(lax.rsqrt(mode.curvature), max_width)
    log_weights = lax.map(likelihood.compute_value, nodes) - ((nodes - center) / scale) ** 2 / 2
    log_weights += np.log(_WEIGHTS) + _NODES**2 / 2
    return jnp.log(jax.nn.softmax(log_weights) @ jnp.exp(nodes))
