"""Improper sites, and blends of natural parameters."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef


def test_improper_quotient_multiplies_back_into_a_distribution(dtype):
    wide, narrow = ef.Normal(1.0, 2.0), ef.Normal(0.0, 1.0)
    site = ef.Site(wide) / narrow
    assert_allclose(site.natural(), [0.25, 0.375])
    assert not site.is_normalizable()
    assert_allclose(jax.tree.leaves(narrow * site), [1, 2], rtol=1e-6)
    assert_allclose(jax.tree.leaves(wide / site), [0, 1], atol=1e-6)
    for normalize in (site.to_distribution, lambda: wide * site):
        with pytest.raises(ValueError, match="zero or infinite"):
            normalize()


def test_powers_count_the_base_measure_as_densities_do():
    site = ef.Site(ef.Gamma(0.5, 2.0)) ** np.array([4.0, 1.0, 0.0, -3.0])
    assert_allclose(site.natural(), [[-2, -0.5, 0, 1.5], [-8, -2, 0, 6]])
    assert site.is_normalizable().tolist() == [False, True, False, False]
    assert_allclose(jax.tree.leaves((site.prod() ** 0.25).to_distribution()), [0.75, 1])
    assert_allclose(jax.jit(ef.Site.to_distribution)(site).rate, [np.nan, 2, np.nan, np.nan])


def test_sites_are_a_scan_carry_and_have_gradients(dtype):
    def compute_rate(counts):
        def update_site(sites, index):
            new = ef.Site.from_natural(ef.Gamma, (counts[index] ** 2, -counts[index]))
            return sites.replace_at(index, new), None

        sites = ef.Site(prior := ef.Gamma(2.0, 1.0)) ** np.zeros(3)
        posterior = prior * jax.lax.scan(update_site, sites, np.arange(3))[0].prod()
        return posterior.concentration + posterior.rate

    counts = np.array([1, 2, -2], dtype)
    value, gradient = jax.jit(jax.value_and_grad(compute_rate))(counts)
    assert_allclose(value, 13, rtol=1e-6)
    assert_allclose(gradient, 2 * counts + 1, rtol=1e-6)


def test_excluded_outcome_stays_excluded():
    dist = ef.Categorical([0.0, 0.25, 0.75])
    site = ef.Site(ef.Categorical([0.0, 0.5, 0.5])) / dist
    assert_allclose((dist * site).probs, [0, 0.5, 0.5])
    assert_allclose((site**0).natural(), np.zeros(3))


def test_mismatched_factors_raise():
    site = ef.Site(ef.Binomial(3, 0.5))
    with pytest.raises(ValueError, match="one family"):
        ef.Poisson(1.0) * site
    with pytest.raises(ValueError, match="same total_count"):
        ef.Binomial(4, 0.5) * site
    with pytest.raises(TypeError, match="site or a distribution"):
        site * 2.0
    rates = pd.Series({"a": 1.0, "b": 2.0})
    with pytest.raises(ValueError, match="same labels"):
        ef.Poisson(rates[::-1]) * ef.Site(ef.Poisson(rates))


def test_blend_averages_natural_parameters_where_each_power_is_improper():
    old, new = ef.InverseGamma(0.5, 1.0), ef.InverseGamma(1.0, 5.0)
    blended = old.blend_with(new, np.array([0.0, 0.5, 1.0]))
    assert_allclose(jax.tree.leaves(blended), [[0.5, 0.75, 1], [1, 3, 5]])
