"""Nodes and weights for integrating over any support, without using the family's sampler."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.trees import select_tree
from ..domains.array_supports import Compositions, Sphere
from ..domains.manifolds import Manifold
from ..domains.supports import Domain, Support
from ..numerics import newton, random
from ..numerics.hessian_solvers import DenseSolver
from ..numerics.integral import Term
from ..numerics.quadrature import LogDensity
from ..numerics.special import log_binomial

_DRAW_COUNT = 100_000
_PROPOSAL_DF = 6


def create_integration_nodes(
    support: Support, size: int | None, log_density: LogDensity
) -> tuple[Array, Array, bool]:
    """Nodes, log-weights, and whether they are random, as they are in several dimensions."""
    if (rule := support.build_quadrature_rule(log_density)) is not None:
        return rule[0], jnp.log(rule[1]), False
    if isinstance(support, Manifold):
        return *_sample_manifold(support, log_density), True
    if isinstance(support, Compositions):
        (length,) = support.get_shape(size)
        # Uniform over the set: multinomial draws whose probabilities are uniform on the simplex.
        shares = np.random.default_rng(0).dirichlet(np.ones(length), _DRAW_COUNT)
        total = jnp.asarray(support.high, float)
        counts = random.draw_multinomial(
            random.create_seeds(jax.random.key(0), (_DRAW_COUNT,)), total, jnp.asarray(shares)
        )
        return (
            counts,
            jnp.full(_DRAW_COUNT, log_binomial(total + length - 1, total) - math.log(_DRAW_COUNT)),
            True,
        )
    assert isinstance(support, Domain)
    return *_sample_around_mode(support, size, log_density), True


def _sample_manifold(support: Manifold, log_density: LogDensity) -> tuple[Array, Array]:
    """Draws from an envelope of the density if there is one, and otherwise uniform draws."""
    (length,), rng = support.get_shape(None), np.random.default_rng(0)
    if isinstance(support, Sphere):
        log_area = math.log(2) + length / 2 * math.log(math.pi) - math.lgamma(length / 2)
        points = rng.normal(size=(_DRAW_COUNT, length))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    else:
        log_area = length * math.log(2 * math.pi)
        points = rng.uniform(-math.pi, math.pi, (_DRAW_COUNT, length))
    nodes, log_weights = jnp.asarray(points), jnp.full(_DRAW_COUNT, log_area)
    if support.is_integrable:
        envelope = support.build_envelope(lambda x: Term(log_density(x), jnp.zeros(())))
        weighted = envelope.draw_weighted_points(
            random.create_seeds(jax.random.key(0), (_DRAW_COUNT,))
        )
        nodes, log_weights = select_tree(envelope.is_valid, weighted, (nodes, log_weights))
    return nodes, log_weights - math.log(_DRAW_COUNT)


def _sample_around_mode(
    domain: Domain, size: int | None, log_density: LogDensity
) -> tuple[Array, Array]:
    """Student-t draws, shaped by the Laplace approximation in the set's own coordinates."""
    with jax.ensure_compile_time_eval():
        indices = np.nonzero(
            np.asarray(domain.get_independent_mask(jnp.zeros(domain.get_shape(size))))
        )
    count = len(indices[0])

    def to_value(u: Array) -> Array:
        return domain.from_unconstrained(jnp.zeros(domain.get_shape(size)).at[indices].set(u))

    def compute_log_volume(u: Array) -> Array:
        return jnp.linalg.slogdet(jax.jacfwd(lambda u: to_value(u)[indices])(u))[1]

    def compute_loss(u: Array) -> Array:
        return -log_density(to_value(u)) - compute_log_volume(u)

    start, free = jnp.zeros(count), jnp.ones(count, bool)
    solution = newton.minimize_objective(
        lambda u: (compute_loss(u), 0.0 * u[0]),
        start,
        free,
        DenseSolver,
        max_steps=200,
        convex=False,
    )
    factor = jnp.linalg.cholesky(jnp.linalg.inv(jax.hessian(compute_loss)(solution.point)))
    rng = np.random.default_rng(0)
    t = rng.normal(size=(_DRAW_COUNT, count)) / np.sqrt(
        rng.chisquare(_PROPOSAL_DF, (_DRAW_COUNT, 1)) / _PROPOSAL_DF
    )
    power = (_PROPOSAL_DF + count) / 2
    constant = (
        math.lgamma(power)
        - math.lgamma(_PROPOSAL_DF / 2)
        - count / 2 * math.log(_PROPOSAL_DF * math.pi)
    )
    log_proposal = (
        constant - power * np.log1p((t * t).sum(1) / _PROPOSAL_DF) - jnp.log(jnp.diag(factor)).sum()
    )
    u = solution.point + t @ factor.T
    return jax.vmap(to_value)(u), jax.vmap(compute_log_volume)(u) - log_proposal - math.log(
        _DRAW_COUNT
    )
