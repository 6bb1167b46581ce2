"""Each optimised routine against a direct computation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax.backend.precision import jit_in_float64
from expfam_jax.numerics import hessian_solvers, linalg, newton

SOLVERS = [
    hessian_solvers.UnrolledSolver,
    hessian_solvers.DenseSolver,
    hessian_solvers.DiagonalPlusRankOneSolver,
    hessian_solvers.ConjugateGradientSolver,
    hessian_solvers.JacobiConjugateGradientSolver,
]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("definite", [True, False])
def test_hessian_solver_solves_or_gives_a_descent_direction(solver, definite, rng):
    v, target, free = rng.uniform(0.2, 0.4, 5), rng.normal(size=5), np.arange(5) != 2
    matrix = np.diag(rng.uniform(1, 3, 5)) - np.outer(v, v) * (1 if definite else 30)

    @jax.jit
    def solve_system(target):
        pack = solver.pack_tree
        hessian = solver(
            lambda u: pack(matrix @ solver.unpack_vector(u, target)),
            pack(jnp.asarray(v)),
            pack(jnp.asarray(free)),
        )
        solution, is_definite = hessian.solve_linear(pack(target))
        return solver.unpack_vector(solution, target), is_definite

    solution, is_definite = solve_system(target)
    assert is_definite == definite
    assert solution[2] == 0
    assert solution @ target > 0
    if definite:
        assert_allclose(solution[free], np.linalg.solve(matrix[free][:, free], target[free]), 1e-11)


def test_newton_minimizes_a_nonconvex_function():
    def evaluate_rosenbrock(p):
        return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, 0.0 * p[0]

    def run_newton(start):
        return newton.minimize_objective(
            evaluate_rosenbrock,
            start,
            jnp.ones(2, bool),
            hessian_solvers.UnrolledSolver,
            max_steps=200,
            convex=False,
        )

    solution = jax.jit(jax.vmap(run_newton))(jnp.array([[-1.2, 1.0], [0.0, 5.0], [np.nan, 0.0]]))
    assert solution.outcome.tolist() == [newton.Outcome.MINIMUM] * 2 + [newton.Outcome.NO_START]
    assert_allclose(solution.point[:2], 1, 1e-12)


@pytest.mark.parametrize("size", [1, 4, 5])
def test_small_factorizations_match_numpy(size, rng):
    root = rng.normal(size=(size, size + 2))
    matrix = root @ root.T
    assert_allclose(
        jax.jit(linalg.compute_cholesky)(matrix), np.linalg.cholesky(matrix), atol=1e-13
    )
    inverse, log_det = jax.jit(linalg.invert_with_log_det)(matrix)
    assert_allclose(inverse, np.linalg.inv(matrix), 1e-11)
    assert_allclose(log_det, np.linalg.slogdet(matrix)[1])


def test_float64_call_is_accurate_in_float32_under_every_transformation():
    cancelling = jit_in_float64(
        lambda x: (x + 1e6) ** 3 - 1e18 - 3e12 * x - 3e6 * x**2 + 1e6 * jnp.sin(x)
    )
    with jax.enable_x64(False):
        x = jnp.array([0.5, 1.0])
        assert_allclose(jax.jit(jax.vmap(cancelling))(x), 1e6 * np.sin(x), 1e-3)
        assert_allclose(jax.vmap(jax.grad(cancelling))(x), 1e6 * np.cos(x) + 3 * x**2, 1e-6)
        second = jax.jacrev(jax.grad(lambda x: jax.vmap(cancelling)(x).sum()))(x)
        assert_allclose(second, np.diag(6 * x - 1e6 * np.sin(x)), 1e-6)
        assert second.dtype == np.float32
