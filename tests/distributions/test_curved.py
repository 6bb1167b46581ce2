"""A curved family never projects an η or an expectation onto its curve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.core.curved import is_curved
from tests.catalogue import CASES


def create_curved_normal(**hints):
    return ef.Family(
        name="CurvedNormal",
        log_partition=lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-eta[1] / jnp.pi),
        sufficient_statistic=lambda x: (x, x**2),
        parameters={"theta": ef.support.positive},
        to_natural=lambda theta: (1 / theta, -0.5 / theta**2),
        to_parameters=lambda eta: jnp.sqrt(-0.5 / eta[1]),
        **hints,
    )


CurvedNormal = create_curved_normal()


def test_standardized_summaries_merge_to_the_pooled_moments(rng):
    family = create_curved_normal(symmetry=ef.symmetry.Scale("theta"))
    x = rng.normal(1.0, size=20) * np.repeat([1.0, 50.0], 10)
    merged = ef.summarize(family, x[:10]) + ef.summarize(family, x[10:])
    assert_allclose(merged.mean_statistic, [x.mean(), np.mean(x**2)], 1e-12)


def test_natural_parameters_off_the_curve_are_rejected(dtype):
    assert_allclose(CurvedNormal.from_natural((1 / 3, -0.5 / 9)).theta, 3.0, 1e-6)
    with pytest.raises(ValueError, match="not on its curve"):
        CurvedNormal.from_natural((1.0, -0.5 / 9))
    theta = jax.jit(lambda first: CurvedNormal.from_natural((first, -0.125)).theta)
    assert_allclose(theta(np.array([0.5, 0.6])), [2.0, np.nan], 1e-6)


def test_product_off_the_curve_is_rejected():
    p, q = CurvedNormal(1.0), CurvedNormal(2.0)
    assert_allclose((q**1.0).theta, 2.0)
    with pytest.raises(ValueError, match="not on the family's curve"):
        p * q


@pytest.mark.slow
def test_expectation_off_the_curve_has_no_distribution():
    with pytest.warns(ef.FitWarning, match="1 of 2"):
        actual = CurvedNormal.from_expectation((2.0, np.array([8.0, 5.0])))
    assert_allclose(actual.theta, [2.0, np.nan])


def test_features_that_vary_all_of_eta_refuse_a_curved_family():
    with pytest.raises(TypeError, match="curved family"):
        ef.conjugate_prior(CurvedNormal, (1.0, 3.0), 1.0)
    optimizer, eta = ef.optim.natural_gradient(CurvedNormal), CurvedNormal(1.0).natural()
    with pytest.raises(TypeError, match="curved family"):
        optimizer.update(eta, optimizer.init(eta), eta)


def test_redundant_statistics_do_not_make_a_family_curved():
    family = ef.Family(
        log_partition=lambda eta: jnp.logaddexp(*eta),
        sufficient_statistic=lambda x: (x, 1 - x),
        support=ef.support.integers(0, 1),
        parameters={"logit": ef.support.real},
        to_natural=lambda logit: (logit, 0 * logit),
        to_parameters=lambda eta: eta[0] - eta[1],
    )
    assert family.from_natural((3.0, 1.0)).logit == 2.0
    families = [case.create_distribution().family for case in CASES.values()]
    # The LogLogistic's parameters are all constants, so its η is a single point.
    curved_names = {family.spec.name for family in families if is_curved(family._bound)}
    assert curved_names == {"LogLogistic", "MatrixNormal"}
