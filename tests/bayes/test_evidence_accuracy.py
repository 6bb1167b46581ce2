"""Log evidences and predictive densities at huge counts, against mpmath."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef


@mpmath.workdps(60)
def compute_poisson_evidence(concentration, rate, x):
    a, b, x = map(mpmath.mpf, (concentration, rate, x))
    log_coefficient = mpmath.loggamma(a + x) - mpmath.loggamma(a) - mpmath.loggamma(x + 1)
    return float(log_coefficient + a * mpmath.log(b) - (a + x) * mpmath.log(b + 1))


@pytest.mark.slow
def test_predictive_density_matches_mpmath_at_huge_counts():
    concentration, rate, x = np.array([[3e12, 3, 1e12 + 1e6], [3e14, 1e14, 2], [3, 2, 1]]).T
    prior = ef.Gamma(concentration, rate)
    actual = ef.posterior(ef.Poisson, [], prior=prior).predictive().log_prob(x)
    assert_allclose(
        actual, [*map(compute_poisson_evidence, concentration, rate, x, strict=True)], 1e-9
    )


def test_evidence_is_nan_where_the_summary_has_rounded_it_away():
    x = np.array([1e5, 1e12])
    actual = ef.posterior(ef.Poisson, x[None], prior=ef.Gamma(x, 1.0)).log_evidence
    assert_allclose(actual, [compute_poisson_evidence(1e5, 1, 1e5), np.nan], 1e-9)
