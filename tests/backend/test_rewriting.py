"""A program that is rewritten for a GPU gives the original's values, in fewer passes."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import expfam_jax as ef
from expfam_jax.backend.jaxprs import remove_dead_code, walk_equations
from expfam_jax.backend.platforms import use_platform
from expfam_jax.backend.rewriting import fuse_reductions
from tests.platforms import PLATFORMS

TUNING = PLATFORMS["gpu"].tuning


def assert_rewrite_preserves_values(function, *args):
    rewritten = jax.jit(functools.partial(fuse_reductions, function, TUNING))
    chex.assert_trees_all_close(rewritten(*args), jax.jit(function)(*args), rtol=1e-11, atol=1e-12)


def count_passes(function, *args):
    jaxpr = remove_dead_code(
        jax.make_jaxpr(lambda *a: fuse_reductions(function, TUNING, *a))(*args)
    )
    return sum(e.primitive.name in ("reduce_window", "dot_general") for e in walk_equations(jaxpr))


def compute_softmax_statistics(x, eta):
    scores = eta[:, :, None] * x[:, None, :]
    probs = jnp.exp(scores - scores.max(1, keepdims=True))
    probs /= probs.sum(1, keepdims=True)
    return [probs.sum(-1), jnp.einsum("bkn,bn->bk", probs, x), jnp.log(probs[:, 0]).sum(-1)]


def compute_regression_sums(x, y, coef):
    mean = jnp.exp(coef @ x.T)
    return [(mean - y).sum(1), (mean - y) @ x, mean @ (x * x), jnp.all(mean > y, 1), y.max(1)]


def test_softmax_and_its_statistics_take_one_pass(rng):
    args = rng.normal(size=(20, 37)), rng.normal(size=(20, 3))
    assert_rewrite_preserves_values(compute_softmax_statistics, *args)
    assert count_passes(compute_softmax_statistics, *args) == 1


def test_sums_of_a_batch_of_regressions_take_one_pass(rng):
    args = rng.normal(size=(37, 3)), rng.normal(size=(20, 37)) - 2, rng.normal(size=(20, 3))
    assert_rewrite_preserves_values(compute_regression_sums, *args)
    assert count_passes(compute_regression_sums, *args) == 1


def test_dependent_sums_inside_control_flow_are_preserved(rng):
    def run_loop(x):
        def update_state(state):
            count, center, scale = state
            z = (x - center) / scale
            center = lax.cond(count > 0, lambda: center + z.mean(), lambda: x.min())
            return count + 1, center, jnp.sqrt(((x - center) ** 2).mean() + jnp.abs(z).max())

        return list(lax.while_loop(lambda state: state[0] < 3, update_state, (0, 0.0, 1.0)))

    assert_rewrite_preserves_values(run_loop, rng.normal(size=1001))
    assert_rewrite_preserves_values(jax.vmap(run_loop), rng.normal(size=(5, 1001)))


def test_nan_propagates_only_to_its_own_totals(rng):
    x = rng.normal(size=(301, 6))
    x[300, 1], x[0, 2] = np.nan, np.inf
    assert_rewrite_preserves_values(
        lambda x: [x.sum(0), (1 / x).sum(0), x.max(0), (x > 0).any(0)], x
    )


# Each takes and returns an array of shape (19, 3, 18).
OPERATIONS = [
    jnp.tanh,
    lambda a: a * a[:1],
    lambda a: a - a[:, 1:2],
    lambda a: a[:, ::-1] + a[:, ::2].sum(1, keepdims=True),
    lambda a: jnp.where(a > 0, a, 0.5),
    lambda a: a / (1 + jnp.abs(a).sum(1, keepdims=True)),
    lambda a: a - a.mean(0),
    lambda a: jnp.stack([a[:, 2], jnp.sin(a[:, 0]), a[:, 1]], 1),
    lambda a: jnp.concatenate([a[:, 1:], jnp.cos(a[:, :1])], 1),
    lambda a: jnp.sin(a.transpose(2, 0, 1)).transpose(1, 2, 0),
    lambda a: jnp.sin(a.reshape(57, 18)).reshape(a.shape),
    lambda a: jnp.sin(a[:, None, :, None]).squeeze(),
    lambda a: jnp.einsum("ikn,kj->ijn", a, np.tri(3)),
    lambda a: a + jnp.einsum("ikn,ijn->ikj", a, a).max(-1, keepdims=True) / 50,
    lambda a: a + jnp.einsum("ikn,ikm->m", a, a) / 500,
]


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(range(len(OPERATIONS))), min_size=2, max_size=5))
def test_random_programs_are_preserved(indices):
    def compute_outputs(a):
        results = []
        for index in indices:
            a = OPERATIONS[index](a)
            results += [a.sum(0), a.min(2)]
        return results

    assert_rewrite_preserves_values(
        compute_outputs, np.random.default_rng(0).normal(size=(19, 3, 18))
    )


@pytest.mark.parametrize("name", ["gpu", "gpu-in-chunks"])
def test_gpu_program_has_no_cpu_workarounds(name):
    def compute_outputs(x):
        # A Gamma's cdf has a real conditional, for shapes below 1e-3.
        return ef.Poisson(x).cdf(x), ef.Dirichlet(x.reshape(-1, 5)).log_partition()

    def list_workarounds(platform_name):
        with use_platform(PLATFORMS[platform_name]):
            program = jax.jit(compute_outputs).lower(jnp.ones(20_001 * 5)).as_text()
        return [word for word in ("optimization_barrier", "case", "bitcast") if word in program]

    assert len(list_workarounds("cpu")) == 3
    assert not list_workarounds(name)
