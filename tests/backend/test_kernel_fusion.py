"""A program that is rewritten for a CPU gives the original's values, with fewer kernels."""

import copy
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from expfam_jax.backend.jaxprs import call_unless_differentiated, walk_equations
from expfam_jax.backend.kernel_fusion import fuse_kernels
from expfam_jax.backend.tuning import CPU_TUNING
from expfam_jax.numerics.special import log_gamma

# Every group becomes a kernel, however little it gains.
TUNING = copy.replace(CPU_TUNING, min_saved_loops=-99)
OPERATIONS = [
    lambda a, b: a * b - 0.5,
    lambda a, b: jnp.tanh(a) / (1 + b * b),
    lambda a, b: jnp.where(a > b, a, jnp.ones(3) * 2),
    lambda a, b: jnp.floor(a).astype(jnp.int32) + b,
    lambda a, b: a.astype(jnp.float32) + (b > 0),
    lambda a, b: jnp.sum(a) * b,
    lambda a, b: jnp.atleast_1d(a).sum(-1, keepdims=True) + jnp.max(b),
    lambda a, b: jnp.flip(a) + lax.stop_gradient(b),
    lambda a, b: jnp.sum(jnp.ravel(a)[:1] * jnp.ravel(b)[-1]),
]


def rewrite_function(function):
    return functools.partial(fuse_kernels, function, TUNING)


def assert_rewrite_preserves_values(function, *args, rtol=1e-13):
    actual, expected = jax.jit(rewrite_function(function))(*args), list(jax.jit(function)(*args))
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=rtol, atol=rtol)


def list_primitives(jaxpr):
    """The names of the equations, and of those in their kernels and calls."""
    return [equation.primitive.name for equation in walk_equations(jaxpr)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), min_size=6))
def test_random_programs_keep_their_values(steps):
    def run_steps(*values):
        values = list(values)
        for operation, i, j in steps:
            result = operation(values[i % len(values)], values[j % len(values)])
            values.append(jnp.clip(result, -9.0, 9.0))
        return values[-5:]

    rng = np.random.default_rng(0)
    shapes = [(), (1,), (3,), (2, 1), (1, 3), (2, 3)]
    # The steps that round to float32 may round a fused product differently.
    assert_rewrite_preserves_values(run_steps, *map(rng.standard_normal, shapes), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (5, 1, 3), (4001,)])
def test_a_run_of_elementwise_operations_is_one_kernel(shape, rng):
    def compute_results(x, scale):
        quotient = log_gamma(x) / scale
        return [jnp.exp(quotient), quotient + x, quotient > 0, jnp.int32(x), x]

    args = rng.uniform(0.1, 5, shape), np.float64(3)
    assert_rewrite_preserves_values(compute_results, *args)
    jaxpr = jax.make_jaxpr(rewrite_function(compute_results))(*args)
    assert list_primitives(jaxpr).count("elementwise_kernel") == 1


@pytest.mark.parametrize("length", [5, 64, 1024])
def test_independent_small_sums_share_their_reductions(length, rng):
    def compute_moments(x):
        deviations = x - (mean := x.sum(1) / length)[:, None]
        return [mean, jnp.abs(x).sum(1), *((deviations**k).sum(1) for k in (2, 3, 4))]

    x = rng.normal(size=(3, length))
    assert_rewrite_preserves_values(compute_moments, x, rtol=1e-12)
    names = list_primitives(jax.make_jaxpr(rewrite_function(compute_moments))(x))
    assert names.count("reduce_sum") == 1  # The other four wait for this one.
    assert names.count("reduce") == (1 if length <= 64 else 2)


def test_batched_loop_keeps_each_finished_state_and_hoists_the_logarithm(rng):
    def run_loop(x, limit):
        def take_step(state):
            return state[0] + jnp.sum(jnp.log(x) * jnp.cos(state[1])) ** 2 + 0.1, state[1] + 1

        return lax.while_loop(lambda state: state[0] < limit, take_step, (x[0], x * 0))

    args = rng.uniform(0.5, 2, (7, 4)), np.linspace(0, 9, 7)
    assert_rewrite_preserves_values(jax.vmap(run_loop), *args)
    jaxpr = jax.make_jaxpr(rewrite_function(jax.vmap(run_loop)))(*args)
    (loop,) = (equation for equation in jaxpr.eqns if equation.primitive is lax.while_p)
    assert "log" not in list_primitives(loop.params["body_jaxpr"])


def test_effects_keep_their_order():
    seen = []

    def report_twice(x):
        jax.debug.callback(seen.append, jnp.exp(x) / 2, ordered=True)
        jax.debug.callback(seen.append, x, ordered=True)
        return [x]

    jax.jit(rewrite_function(report_twice))(0.0)
    jax.effects_barrier()
    assert seen == [0.5, 0.0]


def test_differentiable_variant_is_traced_only_for_a_derivative():
    traces = []

    def compute_cube(x, factor=1.0):
        def compute_smooth(x):
            traces.append(None)
            return factor * x**3

        return call_unless_differentiated(
            lambda x: factor * lax.stop_gradient(x) ** 3, compute_smooth, x
        )

    assert jax.jit(jax.vmap(compute_cube))(jnp.array([2.0])) == 8
    assert not traces
    assert jax.grad(jax.grad(jax.jit(compute_cube)))(2.0) == 12
    assert jax.grad(compute_cube, (0, 1))(2.0, 1.0) == (12, 8)
