"""How many programs a regression compiles, and how large they are."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import digamma

import expfam_jax as ef
from expfam_jax.backend.jaxprs import remove_dead_code, walk_equations
from expfam_jax.backend.platforms import get_platform, use_platform
from expfam_jax.models.regression import estimates, fitting, objective
from expfam_jax.models.regression.links import LOG, analyze_mean
from expfam_jax.numerics.linalg import compute_whitening
from tests.compilations import record_compilations

RNG = np.random.default_rng(7)
X = RNG.integers(-3, 4, (230, 3)) * 1.0
COUNTS = RNG.negative_binomial(3, 3 / (3 + np.exp(1 + 0.2 * X[:, 0]))) * 1.0
OFFSET = RNG.uniform(-0.2, 0.2, len(X))
ACCESSORS = [
    *("coef", "stderr", "statistic", "pvalues", "covariance", "dispersion", "params", "count"),
    *("deviance", "null_deviance", "log_likelihood", "degrees_of_freedom", "df_residual"),
]
# The CPU evaluates accessors with NumPy, and a GPU's tuning compiles them.
pytestmark = pytest.mark.skipif("config.getoption('--platform') not in (None, 'cpu')")


def use_empty_caches():
    """The platform is part of the key of every trace."""
    return use_platform(dataclasses.replace(get_platform()))


def read_accessors(fit):
    return {name: getattr(fit, name) for name in ACCESSORS} | {"confint": fit.confint(0.9)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "y", "options"),
    [
        (ef.Poisson, COUNTS, {}),
        (ef.NegativeBinomial, COUNTS, {}),
        (ef.Gamma, COUNTS + 1, {"link": "log", "offset": OFFSET}),
        (ef.Categorical, COUNTS % 3, {}),
    ],
    ids=["Poisson", "NegativeBinomial", "Gamma with an offset", "Categorical"],
)
def test_accessors_compile_nothing_and_match_their_compiled_forms(family, y, options):
    fit = ef.glm(family, X, y, **options)
    with record_compilations() as names:
        actual = read_accessors(fit)
        fit.to_frame(), str(fit), fit.aic, fit.bic, fit.converged
    assert names == []
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(actual))
    expected = jax.jit(read_accessors)(fit)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-11, 1e-16, strict=True), actual, expected)


def test_analysis_of_a_new_family_compiles_nothing():
    family = ef.Family(
        log_partition=lambda eta: jnp.exp(eta),
        sufficient_statistic=lambda x: x,
        support=ef.support.counts,
    )
    with record_compilations() as names:
        structure = analyze_mean(family.spec, None, frozenset())
    assert names == []
    assert structure.canonical_link is LOG


def test_inputs_of_every_dtype_share_one_program(dtype):
    y = np.minimum(COUNTS, 1)
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit()
    ef.glm(ef.Poisson, X, y)
    inputs = [(X.astype(a), y.astype(b)) for a, b in ["fd", "ff", "l?", "di", "bB"]]
    inputs.append(jax.device_put((X.astype(np.float32), y.astype(np.int32))))
    with record_compilations() as names:
        fits = [ef.glm(ef.Poisson, *arrays) for arrays in inputs]
    assert set(names) <= {"jit(_pad_on_device)"}
    for fit in fits:
        assert_allclose([fit.coef, fit.stderr], [expected.params, expected.bse], 1e-5)
    assert [fit.coef.dtype for fit in fits[:3]] == [dtype, np.float32, dtype]


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0.0, 0.5])
def test_negative_binomial_with_many_distinct_responses_maximizes_the_likelihood(fraction):
    """These responses fill several blocks of `ValueCounts`."""
    y = RNG.negative_binomial(4, 4 / (4 + np.exp(5 + 0.3 * X[:, 0]))) + fraction
    fit = ef.glm(ef.NegativeBinomial, X, y)
    size, mean = float(fit.params["concentration"]), np.exp(sm.add_constant(X) @ fit.coef)
    residual = (y - mean) / (size + mean)
    assert_allclose(residual @ sm.add_constant(X), 0, atol=1e-9)
    score = digamma(y + size) - digamma(size) - np.log1p(mean / size) - residual
    assert_allclose(score.sum(), 0, atol=1e-9)


class MainProgramTraced(Exception):
    pass


def trace_main_program(family, monkeypatch):
    """Return the jaxpr of the program that an eager `glm` compiles first."""

    def trace_batch(data, penalty, event_ndims, settings, precision):
        def fit_data(data, precision):
            return estimates.fit_batch(data, penalty, event_ndims, settings, precision)

        raise MainProgramTraced(jax.make_jaxpr(fit_data)(data, precision))

    monkeypatch.setattr(fitting, "fit_batch", trace_batch)
    with pytest.raises(MainProgramTraced) as caught:
        ef.glm(family, X, COUNTS)
    return caught.value.args[0]


@pytest.mark.parametrize(("family", "limit"), [(ef.Poisson, 1100), (ef.NegativeBinomial, 2300)])
def test_main_program_has_a_bounded_size(family, limit, monkeypatch):
    program = remove_dead_code(trace_main_program(family, monkeypatch))
    assert sum(1 for _ in walk_equations(program)) <= limit


def test_objective_is_traced_once(monkeypatch):
    calls, evaluate_chunk = [], objective.Objective.evaluate_chunk
    monkeypatch.setattr(
        objective.Objective,
        "evaluate_chunk",
        lambda *args: calls.append(1) or evaluate_chunk(*args),
    )
    with use_empty_caches():
        trace_main_program(ef.NegativeBinomial, monkeypatch)
    assert len(calls) == 1


@pytest.mark.parametrize("size", [1, 5, 17])
def test_whitening_is_the_inverse_cholesky_factor(size, rng):
    rows = rng.normal(size=(40, size))
    expected = np.linalg.inv(np.linalg.cholesky(rows.T @ rows)).T
    assert_allclose(jax.jit(compute_whitening)(rows.T @ rows), expected, 0, 1e-14)
