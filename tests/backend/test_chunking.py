"""The chunked map and the chunked sum, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.backend import accumulators
from expfam_jax.backend.chunking import (
    AUTO_CHUNK_SIZE,
    choose_chunk_size,
    map_in_chunks,
    stack_chunks,
)
from expfam_jax.backend.summation import SlicedChunks, StackedChunks, sum_in_chunks


@pytest.mark.parametrize(
    ("size", "limit"), [(20_011, None), (20_011, 3000), (20_011, 100), (70_001, AUTO_CHUNK_SIZE)]
)
def test_chunks_cover_each_element_once(size, limit, rng):
    x, shared = rng.normal(size=(size, 5)), np.arange(5.0)
    function = jax.jit(lambda x, shared: jnp.exp(x) @ shared)

    def sum_values(*args):
        chunk_size = choose_chunk_size(function, args, [1, 1], limit)
        values = map_in_chunks(function, args, [1, 1], chunk_size)
        return values.sum(), values

    gradients, values = jax.jit(jax.grad(sum_values, (0, 1), has_aux=True))(x, shared)
    assert_allclose(values, np.exp(x) @ shared, 1e-14)
    assert_allclose(gradients[0], np.exp(x) * shared, 1e-14)
    assert_allclose(gradients[1], np.exp(x).sum(0), 1e-12)


@pytest.mark.parametrize("chunk_size", [0, 1, 4, 15, 100])
def test_chunked_map_broadcasts_its_arguments(chunk_size, rng):
    a, b, c = rng.normal(size=(1, 7, 1, 3)), rng.normal(size=(5, 3)), rng.normal(size=(7, 5))
    function = jax.jit(
        lambda *args: map_in_chunks(lambda a, b, c: a * b + c, args, [1, 1, 0], chunk_size)
    )
    assert_allclose(function(a, b, c), a * b + c[..., None], 0, 1e-14)


@pytest.mark.parametrize("chunk_size", [10, 100])
def test_gradient_keeps_no_intermediate_arrays_of_chunks(chunk_size):
    x, powers = np.linspace(0.1, 0.9, 1000), np.arange(200.0)

    def sum_series(x):
        return map_in_chunks(lambda x: jnp.exp(-x * powers).sum(), (x,), [0], chunk_size)

    values, pull_back = jax.vjp(sum_series, x)
    assert sum(np.size(residual) for residual in jax.tree.leaves(pull_back)) < 3 * x.size
    assert_allclose(pull_back(jnp.ones_like(values))[0], -np.exp(-np.outer(x, powers)) @ powers)


@pytest.mark.parametrize(("row_count", "unroll"), [(1, 5), (7, 4), (100, 1)])
@pytest.mark.parametrize(
    "accumulator_class", [accumulators.RowAccumulator, accumulators.FusedAccumulator]
)
def test_sum_counts_each_row_once(row_count, unroll, accumulator_class, rng):
    @jax.jit
    def sum_rows(x, length):
        chunks = SlicedChunks(x, 1, length, row_count, unroll)
        return sum_in_chunks(
            lambda rows, row_mask: rows * row_mask[:, None], chunks, accumulator_class()
        )

    x = rng.normal(size=(3, 53))
    for length in (0, 1, 29, 53):
        assert_allclose(sum_rows(x, length), x[:, :length].sum(1), atol=1e-13)


@pytest.mark.parametrize("row_count", [7, 100])
@pytest.mark.parametrize(
    "accumulator",
    [
        accumulators.ScatterAccumulator(3, 1),
        accumulators.ScatterAccumulator(3, 4),
        accumulators.MaskAccumulator(3),
    ],
)
def test_grouped_sum_drops_labels_out_of_range(accumulator, row_count, rng):
    labels, x = rng.integers(-2, 5, 53), rng.normal(size=(53, 2))

    def compute_terms(rows, row_mask):
        return rows[0], rows[1] * row_mask[:, None]

    def sum_groups(*arrays):
        return sum_in_chunks(compute_terms, SlicedChunks(arrays, 0, 53, row_count), accumulator)

    expected = [x[labels == i].sum(0) for i in range(3)]
    assert_allclose(jax.jit(sum_groups)(labels, x), expected, 1e-13)


@pytest.mark.parametrize("row_count", [7, 53])
def test_stacked_sum_keeps_each_chunks_outputs(row_count, rng):
    x = rng.normal(size=53)
    chunks = StackedChunks(stack_chunks(jnp.asarray(x), row_count, 0.0))
    total, outputs = sum_in_chunks(lambda rows: (rows.sum(), 2 * rows), chunks)
    assert_allclose(total, x.sum(), 1e-13)
    assert_allclose(outputs.ravel()[:53], 2 * x)
