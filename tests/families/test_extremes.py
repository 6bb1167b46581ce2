"""Univariate families far into their tails, at seeded random parameters, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from tests.exact import CASE_COUNT, REFERENCES, evaluate_exactly

# Float32 differs only by a wrapper that all families share, so a few represent the others.
FLOAT32_FAMILIES = ["Gamma", "NegativeBinomial", "LogNormal", "VonMises"]
RUNS = [(name, np.float64) for name in REFERENCES] + [
    (name, np.float32) for name in FLOAT32_FAMILIES
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "float_type"), RUNS, ids=[f"{n}-{t.__name__}" for n, t in RUNS])
def test_tails_quantiles_and_moments_match_mpmath(name, float_type, rng):
    reference, is_float64 = REFERENCES[name], float_type is np.float64
    params, tolerance = reference.draw_parameters(rng), 1e-9 if is_float64 else 1e-6
    tail_exponents = np.geomspace(0.7, 600 if is_float64 else 60, CASE_COUNT)
    q, is_upper = (
        np.exp(-rng.permutation(tail_exponents)).astype(float_type),
        np.arange(CASE_COUNT) % 2 == 1,
    )
    is_discrete = getattr(ef, name).spec.static_support.is_discrete
    margin, limit = 1e-5, 1e140 if is_float64 else 1e30

    @jax.jit
    def evaluate_methods(params, q):
        d = getattr(ef, name)(*params)
        x = jnp.where(is_upper, d.inverse_survival(q), d.icdf(q))
        # A quantile may round to an end of the support; the rest is tested just inside it.
        ends = jnp.clip(d.icdf(jnp.array([[0], [1]], float_type)), -limit, limit)
        low, high = ends + jnp.array([[1], [-1]]) * (
            0 if is_discrete else margin * jnp.abs(ends) + 1 / limit
        )
        points = jnp.clip(x, low, high)
        moments = {
            m: getattr(d, m)() for m in ("mean", "variance", "entropy") if getattr(reference, m)
        }
        return x, points, d.log_prob(points), (d.log_cdf(points), d.log_survival(points)), moments

    with jax.enable_x64(is_float64):
        results = evaluate_methods([p.astype(float_type) for p in params], q)
    x, points, log_prob, tails, moments = jax.tree.map(np.asarray, results)

    def compute_log_tails(x):
        return evaluate_exactly(lambda *a: [mp.log(t) for t in reference.tails(*a)], x, *params).T

    assert_allclose(
        log_prob, evaluate_exactly(reference.log_prob, points, *params), tolerance, tolerance
    )
    expected = compute_log_tails(points)
    assert_allclose(tails, expected, tolerance, tolerance)
    for moment, actual in moments.items():
        assert_allclose(
            actual,
            evaluate_exactly(getattr(reference, moment), *params),
            tolerance,
            tolerance * (moment == "entropy"),
        )

    # Each tail crosses its target between x and the adjacent representable value.
    def compute_excess(tails):
        return np.where(is_upper, np.log(q) - tails[1], tails[0] - np.log(q))

    is_inside = x == points
    assert is_inside.sum() >= CASE_COUNT / 3
    if is_discrete:
        assert np.all(compute_excess(expected) >= -tolerance)
        is_first = x == getattr(ef, name).spec.static_support.low
        assert np.all(
            is_first | (compute_excess(compute_log_tails(np.where(is_first, x, x - 1))) < 0)
        )
    else:
        sensitivity = np.exp(log_prob - np.where(is_upper, expected[1], expected[0])) * np.abs(
            points
        )
        max_error = tolerance * (1 - np.log(q)) + sensitivity * np.finfo(float_type).eps * (
            4 if is_float64 else 1
        )
        assert np.all((np.abs(compute_excess(expected)) <= max_error) | ~is_inside)
