"""The objective and the solver with responses that `glm` does not have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import expfam_jax as ef
from expfam_jax.backend.trees import pytree
from expfam_jax.models.regression.data import Layout, PredictorData, RegressionData
from expfam_jax.models.regression.design import build_design, uncenter_coef
from expfam_jax.models.regression.objective import (
    ColumnPredictor,
    InterceptPredictor,
    Objective,
    Response,
    Row,
    make_semidefinite,
)
from expfam_jax.models.regression.solver import solve_objective

RNG = np.random.default_rng(4)
ROW_COUNT = 300
X = RNG.normal(size=(ROW_COUNT, 4)) * [1, 10, 1, 0.1] + [0, 50, 2, 0]
Y = RNG.normal(1 + X[:, :3] @ [0.5, -0.1, 1.0], np.exp(X[:, 2:] @ [-0.4, 3.0]))
WEIGHTS = 1.0 * RNG.integers(0, 3, ROW_COUNT)
LOC_COLUMNS, SCALE_COLUMNS = (0, 1, 2), (2, 3)
ONE_CHUNK, FIVE_CHUNKS = Layout(True, 0, 1, False, 1, False), Layout(True, 64, 1, True, 1, False)


@pytree
class NormalResponse(Response):
    """The predictors are the mean and the log of the scale."""

    def compute_loss(self, row):
        loc, log_scale = row.predictors
        square = ((row.y - loc) * jnp.exp(-log_scale)) ** 2 / 2
        return square + log_scale, square + jnp.abs(log_scale)


@pytree
class CoupledResponse(Response):
    """A loss in which a scalar, a vector and an intercept-only predictor all interact."""

    def compute_loss(self, row):
        scalar, shared, vector = row.predictors
        value = jnp.sin(row.y * scalar + shared * vector[0]) + jnp.cos(scalar * shared + vector[1])
        return value * (2 + jnp.sin(vector.prod())), jnp.ones(())


def create_predictor(column_indices, weights, layout, shape=(), scale=1.0):
    x = jnp.asarray(X[:, column_indices])
    design = build_design(x, weights, layout=layout, rounding=1e-16, penalty=None)
    return ColumnPredictor(design, jnp.zeros(shape), jnp.asarray(scale))


def create_objective(response, predictors, y, layout, safe_predictors):
    later = (PredictorData(jnp.asarray(X[:, SCALE_COLUMNS]), None),) * (len(predictors) - 1)
    data = RegressionData(jnp.asarray(X[:, LOC_COLUMNS]), y, jnp.asarray(WEIGHTS), None, {}, later)
    weight, safe_row = data.weights.sum(), Row({}, 0.0, safe_predictors)
    return Objective(data, response, predictors, safe_row, weight, weight, layout).cache_columns()


@functools.partial(jax.jit, static_argnums=1)
def fit_normal(y, layout):
    predictors = tuple(create_predictor(c, WEIGHTS, layout) for c in (LOC_COLUMNS, SCALE_COLUMNS))
    objective = create_objective(NormalResponse(), predictors, y, layout, (0.0, 0.0))
    solution = solve_objective(objective, jnp.zeros(7), 100, jnp.array(True), jnp.array(True))
    coef = [
        uncenter_coef(predictor.to_coef(coordinates), predictor.design.center, True)
        for predictor, coordinates in zip(
            predictors, objective.split_point(solution.point), strict=True
        )
    ]
    return jnp.concatenate(coef), solution.status


@pytest.mark.parametrize("layout", [ONE_CHUNK, FIVE_CHUNKS], ids=["one chunk", "five chunks"])
def test_normal_with_mean_and_log_scale_on_different_designs_matches_scipy(layout):
    def compute_loss(coef):
        loc = coef[0] + X[:, LOC_COLUMNS] @ coef[1:4]
        scale = np.exp(coef[4] + X[:, SCALE_COLUMNS] @ coef[5:])
        return -WEIGHTS @ stats.norm.logpdf(Y, loc, scale)

    expected = optimize.minimize(compute_loss, np.zeros(7), jac="3-point", tol=1e-9)
    actual, status = fit_normal(Y, layout)
    assert status == ef.Status.CONVERGED
    assert_allclose(actual, expected.x, 0, 1e-6)
    assert compute_loss(np.asarray(actual)) <= expected.fun + 1e-10


@pytest.mark.slow
def test_minimum_of_a_new_response_is_differentiable():
    direction = np.sin(np.arange(ROW_COUNT))
    actual = jax.jvp(lambda y: fit_normal(y, ONE_CHUNK)[0], (Y,), (direction,))[1]
    high, low = (fit_normal(Y + step * direction, ONE_CHUNK)[0] for step in (1e-5, -1e-5))
    assert_allclose(actual, (high - low) / 2e-5, 0, 1e-7)


@pytest.mark.slow
def test_blocks_of_every_kind_of_predictor_match_autodiff():
    @jax.jit
    def differentiate_both_ways(point):
        predictors = (
            create_predictor(LOC_COLUMNS, WEIGHTS, ONE_CHUNK, scale=0.5),
            InterceptPredictor(),
            create_predictor(SCALE_COLUMNS, WEIGHTS, ONE_CHUNK, (2,), 2.0),
        )
        safe_predictors = (0.0, 0.0, jnp.zeros(2))
        objective = create_objective(CoupledResponse(), predictors, Y, ONE_CHUNK, safe_predictors)

        def compute_value(point):
            return objective.sum_likelihood(point, with_hessians=False).value

        sums = objective.sum_likelihood(point)
        return sums, jax.grad(compute_value)(point), jax.hessian(compute_value)(point)

    sums, gradient, hessian = differentiate_both_ways(np.cos(np.arange(11.0)) / 3)
    assert_allclose(sums.gradient, gradient, 0, 1e-12)
    assert_allclose(sums.observed, hessian, 0, 1e-12)
    assert (
        np.linalg.eigvalsh(hessian).min() < 0 < np.linalg.eigvalsh(make_semidefinite(hessian)).min()
    )
