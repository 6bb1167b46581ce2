"""A likelihood that is defined outside the package gets the solver, its statuses and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import Exponential, Gamma, Normal, Status
from expfam_jax.backend.trees import pytree
from expfam_jax.data.statistics import summarize_rows
from expfam_jax.derived.cumulative import compute_log_survival
from expfam_jax.derived.density import compute_log_prob
from expfam_jax.solver.likelihood import RowLikelihood, Rows
from expfam_jax.solver.search import SolverOptions
from expfam_jax.solver.solve import solve_likelihood


@pytree
class RightCensoredLikelihood(RowLikelihood):
    """Each row is a time, and a 1 if the time is censored."""

    def compute_row_term(self, distribution, row):
        time, is_censored = row
        log_survival = compute_log_survival(distribution, time)
        return jnp.where(is_censored, log_survival, compute_log_prob(distribution, time))


def fit_rows(likelihood_class, family, times, rows):
    family, weights = family._bound, jnp.ones(len(times))
    likelihood = likelihood_class(
        summarize_rows(family, Rows(times, weights)), Rows(rows, weights), {}
    )
    result = solve_likelihood(family, likelihood, None, options=SolverOptions())
    log_likelihood = result.problem.compute_log_likelihood(result.values)
    return result.compute_params(), log_likelihood, result.status


def fit_censored(family, times, is_censored):
    return fit_rows(RightCensoredLikelihood, family, times, jnp.stack([times, is_censored], 1))


def test_row_likelihood_matches_scipy(rng):
    x = rng.gamma(3.0, 50.0, 40)
    params, log_likelihood, status = jax.jit(lambda x: fit_rows(RowLikelihood, Gamma, x, x))(x)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert status == Status.CONVERGED
    assert_allclose([params["concentration"], params["rate"]], [shape, 1 / scale], 1e-9)
    assert_allclose(log_likelihood, stats.gamma(shape, scale=scale).logpdf(x).sum(), 1e-12)


def test_row_of_weight_zero_may_be_invalid_and_a_valid_one_has_its_derivative():
    x = jnp.array([1.0, 3.0, 6.0, np.nan])

    def estimate_rate(weights):
        summary = summarize_rows(Exponential._bound, Rows(jnp.nan_to_num(x), weights))
        likelihood = RowLikelihood(summary, Rows(x, weights), {})
        result = solve_likelihood(Exponential._bound, likelihood, None, options=SolverOptions())
        return result.compute_params()["rate"]

    rate, gradient = jax.jit(jax.value_and_grad(estimate_rate))(jnp.array([1.0, 1.0, 0.0, 0.0]))
    assert_allclose(rate, 0.5, 1e-12)
    assert_allclose(gradient[:3], (4 - 2 * x[:3]) / 16, 1e-10)


def test_censored_exponential_has_the_closed_form_estimate_and_gradient(rng):
    times, is_censored = rng.exponential(size=30), rng.uniform(size=30) < 0.3
    rate, gradient = jax.jit(
        jax.value_and_grad(lambda times: fit_censored(Exponential, times, is_censored)[0]["rate"])
    )(times)
    expected = np.sum(~is_censored) / times.sum()
    assert_allclose(rate, expected, 1e-12)
    assert_allclose(gradient, -expected / times.sum(), 1e-10)


@pytest.mark.slow
def test_censored_normal_matches_scipy_and_an_invalid_element_gets_a_status(rng):
    latent = rng.normal(100.0, 7.0, 50)
    times, is_censored = np.minimum(latent, 104.0), latent > 104.0
    batch = np.stack([times, np.where(np.arange(50) == 3, np.nan, times)])
    params, log_likelihood, status = jax.jit(
        jax.vmap(lambda times: fit_censored(Normal, times, is_censored))
    )(batch)
    expected = stats.norm.fit(stats.CensoredData.right_censored(times, is_censored))
    assert status.tolist() == [Status.CONVERGED, Status.INVALID_DATA]
    assert_allclose([params["loc"][0], params["scale"][0]], expected, 1e-4)
    fitted = stats.norm(params["loc"][0], params["scale"][0])
    terms = np.where(is_censored, fitted.logsf(times), fitted.logpdf(times))
    assert_allclose(log_likelihood[0], terms.sum(), 1e-12)
