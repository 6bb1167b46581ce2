"""Integrands, their totals, and derivatives of a total that a loop of unknown length computes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ...backend.jaxprs import convert_closure
from ...backend.primitives import Primitive, create_elementwise_primitive
from ...backend.trees import Tree, concatenate_leaves, sum_terms
from ..elementary import LOG_ZERO
from ..implicit import evaluate_with_slope
from ..special import logsumexp

# An infinite factor is clipped to this, so that it can be divided by its own norm.
_MAX_FACTOR = 1e300


class Term(NamedTuple):
    """An integrand at one point."""

    log_value: Array
    size: Array  # The magnitude of the terms that cancel in `log_value`, which sets its error.
    factor: Tree = ()  # Bounded values to be averaged under the integrand.


class Total(NamedTuple):
    """`log_value` is +inf if the total diverges, and NaN if it cannot be computed."""

    log_value: Array
    factor: Tree


Integrand = Callable[[Array], Term]
# An integrand that takes the arrays that it closes over as its first argument.
type PureIntegrand = Callable[[Tree, Array], Term]
# The sums over one group of nodes, from (parameters, nodes, masses, reference node).
type Summand = Callable[..., Tree]


def convert_integrand(integrand: Integrand) -> tuple[PureIntegrand, list[Array]]:
    """`convert_closure`, for an integrand."""

    def evaluate_term(x: Array) -> Term:
        term = integrand(x)
        return term._replace(size=jnp.asarray(term.size, float))

    return convert_closure(evaluate_term, jnp.zeros(()))


def normalize_factor(term: Term, floor: Array | float = 1.0) -> Term:
    """Move the norm of an unbounded factor into the log-value, so that the nodes follow it.

    They do not follow a factor that is smaller than `floor`.
    """
    factor = jax.tree.map(
        lambda f: jnp.clip(jnp.nan_to_num(f), -_MAX_FACTOR, _MAX_FACTOR), term.factor
    )
    entries = jnp.append(concatenate_leaves(factor), floor)
    largest = lax.stop_gradient(jnp.abs(entries).max())
    norm = largest * jnp.sqrt(jnp.sum((entries / largest) ** 2))
    return Term(term.log_value + jnp.log(norm), term.size, jax.tree.map(lambda f: f / norm, factor))


def sum_totals(parts: Total) -> Total:
    """The sum of the totals along the first axis."""
    logs = parts.log_value
    if len(logs) == 1:
        return jax.tree.map(lambda leaf: leaf[0], parts)
    bounded = jnp.clip(logs, LOG_ZERO, -LOG_ZERO)
    log_total = logsumexp(bounded)
    weights = jnp.exp(bounded - log_total)

    def combine_factors(factors: Array) -> Array:
        pairs = zip(weights, factors, strict=True)
        return sum_terms(jnp.where(weight > 0, weight * factor, 0.0) for weight, factor in pairs)

    maximum = lax.stop_gradient(logs.max())
    log_total = jnp.where(jnp.isfinite(maximum), log_total, maximum)
    log_total = jnp.where(jnp.isnan(logs).any(), jnp.nan, log_total)
    return Total(log_total, jax.tree.map(combine_factors, parts.factor))


# x − stop_gradient(x) and its exponential. As primitives they need x only for a derivative.
_increment_p = create_elementwise_primitive(jnp.zeros_like, lambda tangent, _: tangent)
_exp_increment_p: Primitive = create_elementwise_primitive(
    jnp.ones_like, lambda tangent, x: tangent * _exp_increment_p.bind(x)
)


def create_summand(integrand: PureIntegrand) -> Summand:
    """Sums of the masses and of mass times factor, with derivatives in the integrand's parameters.

    The derivatives of f at the reference node, if any, are left out so that no variance cancels.
    """

    def sum_nodes(parameters: Tree, nodes: Array, masses: Array, reference: Array | None) -> Tree:
        center = 0.0 if reference is None else integrand(parameters, reference).log_value
        logs, _, factors = jax.vmap(lambda node: integrand(parameters, node))(nodes)
        weights = masses * _exp_increment_p.bind(logs - center)

        def sum_weighted(values: Array) -> Array:
            return jnp.where(masses > 0, jnp.moveaxis(values, 0, -1) * weights, 0.0).sum(-1)

        return sum_weighted(jnp.ones(1)), jax.tree.map(sum_weighted, factors)

    return sum_nodes


def create_zero_sums(summand: Summand, parameters: Tree, nodes: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(summand, parameters, nodes, nodes, 0.0))


def finalize_total(center: Array | float, shift: Array, sums: Tree) -> Total:
    """From a summand's `sums` in units of exp(shift), and `center`, f at its reference node."""
    has_mass = sums[0] > 0
    mass = jnp.where(has_mass, sums[0], 1.0)
    value = shift + _increment_p.bind(jnp.asarray(center, float)) + jnp.log(mass)
    return Total(jnp.where(has_mass, value, -jnp.inf), jax.tree.map(lambda s: s / mass, sums[1]))


def run_differentiable_loop(
    loop: Callable[[Summand, Tree, Tree], tuple[Tree, Tree]],
    summand: Summand,
    parameters: Tree,
    fixed: Tree,
    *,
    is_reverse: bool = False,
) -> tuple[Tree, Tree]:
    """`loop(summand, parameters, fixed)`, with derivatives of any order, forward or reverse.

    Its first result must be linear in the summand, and the second has no derivative. A derivative
    is then the same loop over the summand's Jacobian. Neither function may close over a tracer.
    With `is_reverse` the first Jacobian is taken in reverse mode.
    """

    @jax.custom_jvp
    def run_loop(parameters: Tree, fixed: Tree) -> tuple[Tree, Tree]:
        return loop(summand, parameters, fixed)

    def compute_jvp(primals: Tree, tangents: Tree) -> Tree:
        perturbed = {
            i: t
            for i, t in enumerate(jax.tree.leaves(tangents[0]))
            if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
        }

        def sum_with_jacobians(parameters: Tree, *nodes: Array) -> Tree:
            leaves, structure = jax.tree.flatten(parameters)

            def compute_jacobian(i: int) -> Tree:
                def sum_at(leaf: Array) -> Tree:
                    replaced = [*leaves[:i], leaf, *leaves[i + 1 :]]
                    return summand(jax.tree.unflatten(structure, replaced), *nodes)

                leaf = leaves[i]
                if is_reverse:
                    return jax.jacrev(sum_at)(leaf)
                return (
                    jax.jacfwd(sum_at)(leaf) if leaf.ndim else evaluate_with_slope(sum_at, leaf)[1]
                )

            jacobians = [*map(compute_jacobian, perturbed)]
            return summand(parameters, *nodes), jacobians

        def contract_tangents(value: Array, *jacobians: Array) -> Array:
            pairs = zip(jacobians, perturbed.values(), strict=True)
            parts = ((j * t).sum(range(value.ndim, j.ndim)) for j, t in pairs)
            return sum_terms([jnp.zeros_like(value), *parts])

        (sums, jacobians), aux = run_differentiable_loop(loop, sum_with_jacobians, *primals)
        zeros = jax.tree.map(jnp.zeros_like, aux)
        return (sums, aux), (jax.tree.map(contract_tangents, sums, *jacobians), zeros)

    run_loop.defjvp(compute_jvp, symbolic_zeros=True)
    sums, aux = run_loop(parameters, lax.stop_gradient(fixed))
    return sums, lax.stop_gradient(aux)


def call_in_forward_mode(function: Callable[..., Tree], parameters: Tree, fixed: Tree) -> Tree:
    """`function(parameters, fixed)`, always differentiated forwards, where a select drops a NaN."""
    return run_differentiable_loop(lambda f, *args: (f(*args), ()), function, parameters, fixed)[0]
