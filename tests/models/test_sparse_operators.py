"""Sparse storage and its products, against NumPy on the same entries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from expfam_jax.backend.platforms import Cpu, use_platform
from expfam_jax.backend.tuning import CPU_TUNING
from expfam_jax.models.regression.data import Layout
from expfam_jax.models.regression.matrices import as_matrix
from expfam_jax.models.regression.sparse.packing import pack_matrix
from expfam_jax.numerics.block_elimination import invert_definite, solve_definite

ROW_COUNT = 400
LAYOUT = Layout(True, 0, 1, False, 1, False)
# Small matrices then stay sparse, and have several blocks of several chunks.
SMALL_TUNING = dataclasses.replace(
    CPU_TUNING, densified_entries=0, min_block_terms=8, scatter_entries=1000, scatter_cost=4
)


def simulate_uneven_matrix(seed, column_count):
    """One dense column, rows with from 0 to 2 other entries, and some far longer rows."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 2, 7, column_count], ROW_COUNT, p=[0.2, 0.4, 0.33, 0.05, 0.02])
    ranks = rng.random((ROW_COUNT, column_count)).argsort(1)
    x = rng.normal(size=ranks.shape) * (ranks < lengths[:, None])
    x[:, 3] = rng.normal(5, 1, ROW_COUNT)
    return x


def compute_products(z, u, weights, matrix, codes, indices):
    """Every method of the operator `z`, some of them with a second operator `u`."""
    square = matrix[..., : z.shape[1]]
    return {
        "product": z @ matrix[0],
        "row sums": weights.T @ z,
        "squares": z.sum_squares(weights[:, 0]),
        "gram": z.sum_gram(weights[:, 0], LAYOUT),
        "class gram": z.sum_gram(weights[:, None] * weights[..., None], LAYOUT),
        "cross": z.sum_cross(weights.T, u),
        "groups": z.sum_groups(weights, codes, 5),
        "forms": z.compute_quadratic_forms(square),
        "cross forms": z.compute_quadratic_forms(matrix, u),
        "subset": z.select_columns(indices).divide_rows(weights[:, 1]).to_dense(),
        "rows": z.take_rows(indices),
    }


@pytest.mark.slow
@pytest.mark.parametrize("is_other_sparse", [True, False])
def test_products_of_a_centered_sparse_matrix_match_numpy(is_other_sparse, rng):
    x, other = simulate_uneven_matrix(0, 30), simulate_uneven_matrix(1, 40)
    center, weights = rng.normal(size=30), rng.uniform(1, 2, (ROW_COUNT, 2))
    matrix, codes = rng.normal(size=(2, 31, 40)), rng.integers(-1, 6, ROW_COUNT)
    indices = np.array([4, 0, 17, 9])

    def evaluate(x, other, *arrays):
        z = as_matrix(x).center_columns(jnp.asarray(center), True)
        return compute_products(z, as_matrix(other).center_columns(jnp.zeros(40), False), *arrays)

    with use_platform(Cpu(SMALL_TUNING)):
        packed = [pack_matrix(sparse.csr_array(array)) for array in (x, other)]
        inputs = (packed[0], packed[1] if is_other_sparse else other)
        actual = jax.jit(evaluate)(*inputs, weights, matrix, codes, indices)
    assert packed[0].dense_indices == (3,)
    assert len(packed[0].blocks) > 2

    z = np.c_[np.ones(ROW_COUNT), x - center]
    expected = {
        "product": z @ matrix[0],
        "row sums": weights.T @ z,
        "squares": weights[:, 0] @ z**2,
        "gram": (z.T * weights[:, 0]) @ z,
        "class gram": np.einsum("na,np,nb,nq->apbq", weights, z, weights, z).reshape(62, 62),
        "cross": np.einsum("na,np,nq->apq", weights, z, other),
        "groups": np.einsum("ng,na,np->gap", codes[:, None] == np.arange(5), weights, z),
        "forms": np.einsum("np,apq,nq->na", z, matrix[..., :31], z),
        "cross forms": np.einsum("np,apq,nq->na", z, matrix, other),
        "subset": z[:, indices] / weights[:, 1:],
        "rows": z[indices],
    }
    for name, value in expected.items():
        assert_allclose(actual[name], value, 1e-11, 1e-10, err_msg=name)


def test_long_rows_do_not_widen_the_others(rng):
    lengths = np.minimum(rng.zipf(2.0, 50_000), 2000)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    x = sparse.coo_array((np.ones(len(rows)), (rows, rng.integers(0, 2000, len(rows)))))
    packed = pack_matrix(x)
    assert sum(block.values.size for block in packed.blocks) < 12 * x.nnz
    assert sum(block.values.sum() for block in packed.blocks) == len(rows)


def test_packing_finds_the_largest_factor(rng):
    codes = [rng.integers(0, count, 20_000) for count in (7, 60, 9)]
    x = np.hstack([column[:, None] == np.unique(column) for column in codes])
    assert pack_matrix(sparse.csc_array(x)).disjoint_columns == (7, 67)


def test_packing_sums_duplicates_and_leaves_its_input_unchanged():
    indices, data = np.tile([99, 5, 5, 7], 2000), np.tile([1.0, 2.0, 3.0, 0.0], 2000)
    x = sparse.csr_array((data.copy(), indices.copy(), 4 * np.arange(2001)))
    actual = as_matrix(pack_matrix(x)).center_columns(jnp.zeros(100), False).to_dense()
    assert_array_equal(x.indices, indices)
    assert_array_equal(x.data, data)
    assert_array_equal(actual, x.toarray())


def create_arrowhead_matrix(rng, is_diagonal):
    """A definite 40 × 40 matrix, which `is_diagonal` from 5 to 35."""
    x = np.c_[rng.normal(size=(300, 5)), np.tile(np.eye(30), (10, 1)), rng.normal(size=(300, 5))]
    x[:, 9] += 0.0 if is_diagonal else x[:, 8]
    return x.T @ x


@pytest.mark.parametrize("is_diagonal", [True, False])
def test_block_elimination_matches_numpy_whether_or_not_its_hint_holds(is_diagonal, rng):
    matrix, target = create_arrowhead_matrix(rng, is_diagonal), rng.normal(size=40)
    free, expected = np.arange(40) % 7 != 3, np.zeros((40, 40))
    expected[np.ix_(free, free)] = np.linalg.inv(matrix[np.ix_(free, free)])
    solution, bound = jax.jit(solve_definite, static_argnums=3)(matrix, free, target, (5, 35))
    assert_allclose(jax.jit(invert_definite, static_argnums=2)(matrix, free, (5, 35)), expected)
    assert_allclose(solution, expected @ target)
    assert np.all(bound <= np.diag(expected) * (1 + 1e-12))


def test_solve_by_cholesky_detects_a_nearly_singular_matrix(rng):
    x = rng.normal(size=(900, 300))
    x[:, -1] = 30 * x[:, 0] + 0.01 * rng.normal(size=900)
    _, bound = solve_definite(jnp.asarray(x.T @ x), jnp.ones(300, bool), jnp.ones(300), None)
    assert_allclose(bound.max(), np.linalg.inv(x.T @ x).diagonal().max(), 0.05)
