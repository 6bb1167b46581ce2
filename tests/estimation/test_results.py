"""The result base class, and results for a new type of data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.backend.event_ndims import Scalars
from expfam_jax.domains.symmetries import Standardization
from expfam_jax.estimation.fitting import fit_data
from expfam_jax.estimation.likelihoods import solve_data
from expfam_jax.solver.likelihood import MeanStatistics
from expfam_jax.solver.search import SolverOptions

X = np.array([[1.0, 5.0], [2.0, 6.0], [6.0, 4.0]])


class Totals(NamedTuple):
    row_count: Scalars
    total: Scalars


@solve_data.register(Totals)
def solve_totals(data, family, prior, *, options):
    mean = data.total / data.row_count
    summary = MeanStatistics(data.row_count, mean, jnp.zeros(()), Standardization())
    return solve_data(summary, family, prior, options=options)


def test_registered_data_type_gives_a_complete_fit():
    actual = fit_data(ef.Exponential, Totals(np.array(3.0), X.sum(0)), None, SolverOptions())
    expected = ef.fit(ef.Exponential, X)
    assert_allclose(actual.confint()["rate"], expected.confint()["rate"])
    assert repr(actual[1]) == repr(expected[1])
    with pytest.raises(TypeError, match="not defined for Totals"):
        actual.log_likelihood_at(expected.dist)
    with pytest.raises(ValueError, match="The Totals"):
        fit_data(ef.Exponential, Totals(np.array(3.0), np.full(2, np.nan)), None, SolverOptions())


def test_product_fit_combines_its_factors():
    fit = ef.fit(ef.product(ef.Exponential, ef.Exponential), X)
    assert (fit.count, fit.degrees_of_freedom, fit.status) == (3, 2, ef.Status.CONVERGED)
    assert_allclose(fit.bic, ef.fit(ef.Exponential, X).bic.sum())
    assert_allclose(fit.to_frame()["estimate"], 1 / X.mean(0))
    assert "fit by maximum likelihood to 3 observations: CONVERGED" in repr(fit)


@pytest.mark.parametrize("family", [ef.Exponential, ef.product(ef.Exponential, ef.Exponential)])
@pytest.mark.parametrize("leaf", [0, None])
def test_result_without_arrays_prints_only_its_family(family, leaf):
    assert repr(jax.tree.map(lambda _: leaf, ef.fit(family, X))) == f"Fit({family!r})"
