"""Integrals whose tails decay slowly, or diverge, beyond the range of float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.numerics.quadrature import build_line_rule
from expfam_jax.numerics.tail_remainders import LineRule, add_remainders

RATES = np.array([-0.01, 0.0, 1e-4, 0.01, 0.05, 0.3])


@jax.jit
def integrate_tilted(rates, is_power, shape):
    """E[exp((1 − rate) y)] for a Gamma y, by a rule in z = exp(y) if `is_power`, or else in y."""
    t, weights = build_line_rule(lambda t: shape * t - jnp.exp(t), ())
    y = jnp.exp(t)
    terms = weights * jnp.exp(shape * t - rates[:, None] * y - jax.lax.lgamma(shape))
    mask, weights = y < 400, weights * y
    nodes, weights = jnp.where(
        is_power, jnp.exp(y) * jnp.stack([y**0, weights]), jnp.stack([y, weights])
    )
    mask &= y > 1e-12
    terms = jnp.where(mask, terms, 0.0).T
    return add_remainders(
        terms.sum(0), terms, LineRule(nodes, weights, mask, jnp.array([0, jnp.inf]))
    )


@pytest.mark.parametrize("is_power", [False, True])
def test_remainder_completes_a_slowly_decaying_integral(is_power):
    expected = np.append([np.inf, np.inf], 1 / RATES[2:])
    assert_allclose(integrate_tilted(RATES, is_power, 1.0), expected, 1e-9)


def test_integrand_that_turns_beyond_the_nodes_is_not_reported_as_divergent():
    assert_allclose(integrate_tilted(RATES, False, 2.0)[:3], [np.inf, np.inf, np.nan])


@pytest.mark.slow
def test_exponential_of_students_t_has_no_mean_at_any_finite_df():
    family = ef.StudentT.transformed(jnp.exp, jnp.log)
    df = np.array([1.0, 30.0, 300.0, 1e4, 1e8, np.inf])
    assert_allclose(family(df).mean(), [np.inf] * 5 + [np.exp(0.5)], 1e-10)
