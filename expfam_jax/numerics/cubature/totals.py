"""The integral over a chart, with derivatives of any order."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.jaxprs import convert_closure
from ...backend.trees import Tree
from ..integral import Integrand, Total
from ..integral.totals import (
    PureIntegrand,
    Summand,
    create_summand,
    finalize_total,
    run_differentiable_loop,
)
from .charts import Chart
from .refinement import TOLERANCE, Rule, find_rule
from .tiles import TILE_LENGTH, loop_over_chunks

# The sum uses other nodes than the search, so that their agreement is an independent test.
_CELL_OFFSET = 0.1180339887


def separate_parameters(integrand: Integrand, chart: Chart) -> tuple[PureIntegrand, list[Array]]:
    """`convert_closure`, for an integrand that takes the points of `chart`."""
    return convert_closure(integrand, jnp.zeros(chart.event_size))


def _sum_tiles(
    integrand: PureIntegrand, summand: Summand, parameters: Tree, fixed: tuple[Rule, Chart]
) -> tuple[Tree, tuple[()]]:
    rule, chart = fixed

    def sum_chunk(start: Array) -> Tree:
        indices, is_used = rule.tiles.slice_chunk(start)
        nodes = rule.tiles.list_nodes(chart, indices, _CELL_OFFSET)
        logs = nodes.evaluate_logs(functools.partial(integrand, parameters))
        masses = jnp.exp(logs - rule.log_maximum).reshape(-1, len(is_used))
        masses = jnp.where(is_used, masses, 0.0).ravel()
        # T may be infinite where there is no mass, which would make a derivative NaN.
        points = jnp.where(masses[:, None] > 0, nodes.points, rule.mode)
        return summand(parameters, points, masses, rule.mode)

    def add_chunk(start: Array, sums: Tree) -> Tree:
        return jax.tree.map(jnp.add, sums, sum_chunk(start))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_chunk, jnp.int32(0)))
    return loop_over_chunks(chart.axis_count, lambda _: rule.tiles.length, add_chunk, zeros), ()


def integrate_chart(integrand: Integrand, chart: Chart) -> Total:
    """Integrate over the image of `chart`. The result is NaN unless the rule passes its tests."""
    pure, parameters = separate_parameters(integrand, chart)
    rule = find_rule(functools.partial(pure, lax.stop_gradient(parameters)), chart)
    # With a reverse-mode gradient, the Hessian's sum over the nodes is a matrix product.
    sums, _ = run_differentiable_loop(
        functools.partial(_sum_tiles, pure),
        create_summand(pure),
        parameters,
        (rule, chart),
        is_reverse=True,
    )
    log_unit = rule.log_maximum + jnp.log(rule.tiles.widths / TILE_LENGTH).sum()
    total = finalize_total(pure(parameters, rule.mode).log_value, log_unit, sums)
    agrees = jnp.abs(lax.stop_gradient(sums[0]) / rule.total - 1) <= TOLERANCE
    # As a factor, the NaN reaches the derivatives too, which a select would make 0.
    validity = jnp.where(rule.is_accurate & agrees, 1.0, jnp.nan)
    return jax.tree.map(lambda value: validity * value, total)
