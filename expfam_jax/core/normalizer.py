"""Numerical totals of exp f over a support, and draws from the density that it defines."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.chunking import map_in_chunks, map_row_chunks
from ..backend.platforms import get_tuning
from ..backend.trees import Tree
from ..domains.atom_support import step_off_zero
from ..domains.manifolds import Manifold
from ..domains.supports import Finite, Integers, Line, Support
from ..domains.truncated_support import TruncatedSupport
from ..numerics import integral
from ..numerics.elementary import LOG_ZERO, LOG_ZERO_THRESHOLD
from ..numerics.integral import Integrand, Total
from ..numerics.integral.totals import sum_totals
from ..numerics.special import logsumexp

MAX_OUTCOMES = 2**24
# A longer range of integers is summed outwards from its mode.
_MAX_LISTED_INTEGERS = 4096


def check_support(support: Support) -> None:
    """Raise unless totals over this set can be computed."""
    if isinstance(support, Manifold):
        support.require_integrable()
    elif isinstance(support, Finite):
        if len(support.values) > MAX_OUTCOMES:
            raise ValueError(
                f"The support lists {len(support.values):,} outcomes, but without a log_partition "
                f"the limit is {MAX_OUTCOMES:,}."
            )
    elif support.ndim or not isinstance(support, Line | Integers):
        raise ValueError(
            f"A log_partition cannot be computed over {support.description}. Write one, or use "
            "an interval, the circle, the sphere, the torus, integers or ef.support.finite."
        )


def count_outcomes(support: Support) -> int | None:
    """Return the number of outcomes before any truncation, if a total enumerates them."""
    support = support.untruncated
    if isinstance(support, Finite):
        return len(support.values)
    low, high = support.low, support.high
    if isinstance(support, Integers) and isinstance(low, int) and isinstance(high, int):
        return count if (count := high - low + 1) <= _MAX_LISTED_INTEGERS else None
    return None


def _get_outcome_table(support: Support) -> Array:
    table = support.table if isinstance(support, Finite) else support.list_outcomes()
    assert table is not None
    return table


def _evaluate_terms(support: Support, integrand: Integrand, rows: Array) -> tuple[Array, Tree]:
    logs, _, factors = jax.vmap(integrand)(rows.astype(float))
    if isinstance(support, TruncatedSupport):
        logs = jnp.where((rows >= support.low) & (rows <= support.high), logs, -jnp.inf)
    return jnp.maximum(logs, LOG_ZERO), factors


def _sum_terms(logs: Array, factors: Tree) -> Total:
    log_total = logsumexp(logs)
    means = jax.tree.map(lambda f: jnp.tensordot(jnp.exp(logs - log_total), f, 1), factors)
    return Total(log_total, means)


def _sum_over_table(support: Support, integrand: Integrand) -> Total:
    table, row_count = _get_outcome_table(support), get_tuning().outcome_rows
    if len(table) <= row_count:
        return _sum_terms(*_evaluate_terms(support, integrand, table))

    def sum_chunk(first: Array) -> Total:
        # The last chunk overlaps the one before it, whose rows it masks.
        start = jnp.minimum(first, len(table) - row_count)
        rows = lax.dynamic_slice_in_dim(table, start, row_count)
        logs, factors = _evaluate_terms(support, integrand, rows)
        return _sum_terms(
            jnp.where(start + jnp.arange(row_count) >= first, logs, LOG_ZERO), factors
        )

    return _sum_terms(*map_in_chunks(sum_chunk, (jnp.arange(0, len(table), row_count),), [0], 1))


def exclude_atom(integrand: Integrand) -> Integrand:
    """The integrand of the continuous part of a support that has an atom."""
    return lambda x: integrand(step_off_zero(x))


def _compute_atom_and_rest(support: Support, integrand: Integrand, endless: bool = False) -> Total:
    """The totals at the atom and over the continuous part, along a first axis."""
    log_mass, _, factor = integrand(zero := jnp.zeros(()))
    atom = Total(jnp.where(support.contains_value(zero), log_mass, -jnp.inf), factor)
    rest = compute_total(support.without_atom, exclude_atom(integrand), endless)
    return jax.tree.map(lambda *parts: jnp.stack(parts), atom, rest)


def compute_total(support: Support, integrand: Integrand, endless: bool = False) -> Total:
    """Sum or integrate exp f over `support`. `endless` says that a traced end is often infinite."""
    if isinstance(support, Manifold):
        return support.compute_total(integrand)
    if support.has_atom:
        return sum_totals(_compute_atom_and_rest(support, integrand, endless))
    if count_outcomes(support):
        total = _sum_over_table(support, integrand)
        is_zero = total.log_value < LOG_ZERO_THRESHOLD
        return total._replace(log_value=jnp.where(is_zero, -jnp.inf, total.log_value))
    low, high = support.low * 1.0, support.high * 1.0
    if support.is_discrete:
        return integral.sum_over_integers(integrand, low, high, support.signs)
    return integral.integrate_interval(integrand, low, high, support.signs, endless=endless)


def invert_cdf(support: Support, integrand: Integrand, uniform: Array) -> Array:
    """Convert a uniform draw. The result has no derivative."""
    if support.has_atom:
        logs = lax.stop_gradient(_compute_atom_and_rest(support, integrand).log_value)
        share = jax.nn.sigmoid(logs[0] - logs[1])
        rescaled = jnp.where(uniform > share, (uniform - share) / (1 - share), 0.5)
        x = invert_cdf(support.without_atom, exclude_atom(integrand), rescaled)
        return jnp.where(uniform > share, step_off_zero(x), 0.0)
    if count_outcomes(support):
        table = _get_outcome_table(support)
        logs = map_row_chunks(
            lambda rows: _evaluate_terms(support, integrand, rows)[0],
            [table],
            get_tuning().outcome_rows,
        )
        cumulative = lax.stop_gradient(jnp.cumsum(jnp.exp(logs - logs.max())))
        return table[jnp.searchsorted(cumulative, uniform * cumulative[-1])].astype(float)
    locate = integral.locate_in_sum if support.is_discrete else integral.locate_in_integral
    return locate(integrand, support.low * 1.0, support.high * 1.0, uniform, support.signs)
