"""How many programs a fit compiles, and how large they are."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.backend.jaxprs import remove_dead_code, walk_equations
from tests.compilations import record_compilations

RNG = np.random.default_rng(3)
X = RNG.gamma(3.0, size=230) + 1
VECTORS = RNG.dirichlet(np.arange(1.0, 7.0), 230)
pytestmark = pytest.mark.skipif("config.getoption('--platform') not in (None, 'cpu')")


@pytest.mark.parametrize(
    ("family", "x", "limit"),
    [
        (ef.Gamma, X, 1000),
        (ef.Normal, X, 1000),
        (ef.Weibull, X, 1600),
        (ef.Dirichlet, VECTORS, 1400),
        (ef.MultivariateNormal, VECTORS[:, :3], 3500),
    ],
    ids=lambda value: repr(value) if isinstance(value, ef.Family) else "",
)
def test_program_stays_small(family, x, limit):
    jaxpr = remove_dead_code(jax.make_jaxpr(lambda x: ef.fit(family, x)._output)(x))
    assert sum(1 for _ in walk_equations(jaxpr)) <= limit


@pytest.mark.parametrize(
    ("family", "x"),
    [
        (ef.Gamma, X),
        (ef.Poisson, X.round().reshape(-1, 2)),
        (ef.product(a=ef.Gamma, b=ef.Poisson), {"a": X, "b": X.round()}),
    ],
    ids=["one fit", "batch", "product"],
)
def test_printing_and_accessors_compile_nothing(family, x, dtype):
    fit = ef.fit(family, x)
    with record_compilations() as names:
        assert "CONVERGED" in str(fit)
        assert np.asarray(fit.converged).all()
        frame, intervals, aic, bic = fit.to_frame(), fit.confint(0.9), fit.aic, fit.bic
    assert names == []
    assert np.all(frame["low"] < frame["estimate"])
    expected = jax.jit(lambda fit: (fit.confint(0.9), fit.aic, fit.bic))(fit)
    for actual, leaf in zip(*map(jax.tree.leaves, ((intervals, aic, bic), expected)), strict=True):
        assert actual.dtype == dtype
        assert_allclose(actual, leaf, 8 * np.finfo(dtype).eps)


def test_integer_and_boolean_data_share_the_program_of_floats():
    counts = X.round()
    expected = ef.fit(ef.Poisson, counts, weights=np.ones(len(X))).params["rate"]
    with record_compilations() as names:
        for x in (counts.astype(np.int16), pd.Series(counts, dtype="Int64"), [*map(int, counts)]):
            assert float(ef.fit(ef.Poisson, x, weights=X > 0).params["rate"]) == float(expected)
    assert names == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x"),
    [
        (ef.Gamma, X),
        (ef.Beta, VECTORS[:, :2]),
        (ef.Weibull, X),
        (ef.Dirichlet, VECTORS),
        (ef.DiagonalNormal, VECTORS),
    ],
    ids=lambda value: repr(value) if isinstance(value, ef.Family) else "",
)
def test_errors_from_the_search_equal_those_of_a_differentiated_fit(family, x):
    def compute_results(x):
        fit = ef.fit(family, x)
        return fit.params, fit.stderr, fit.log_likelihood

    expected, _ = jax.jvp(compute_results, (x,), (0 * x,))
    for actual, leaf in zip(*map(jax.tree.leaves, (compute_results(x), expected)), strict=True):
        assert_allclose(actual, leaf, 1e-12)
