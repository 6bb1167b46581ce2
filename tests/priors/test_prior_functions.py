"""Priors that close over arrays, and priors with one meaning in `fit` and `posterior`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.priors.prior import read_prior

UNIT_NORMAL = ef.Normal.given(scale=1.0)


def make_plain_prior(centers):
    return lambda params: -0.5 * jnp.sum((params["loc"] - centers) ** 2)


def make_jitted_prior(centers):
    return jax.jit(make_plain_prior(centers))


def make_looping_prior(centers):
    def compute_log_density(params):
        def subtract_square(total, _):
            return total - 0.5 * jnp.sum((params["loc"] - centers) ** 2), None

        return jax.lax.scan(subtract_square, 0 * params["loc"], length=1)[0]

    return jax.jit(compute_log_density)


def make_custom_derivative_prior(centers):
    compute_log_density = jax.custom_jvp(lambda loc: -0.5 * jnp.sum((loc - centers) ** 2))
    compute_log_density.defjvps(lambda tangent, _, loc: -tangent * jnp.sum(loc - centers))
    return lambda params: compute_log_density(params["loc"])


@pytest.mark.parametrize(
    ("make_prior", "shares_program"),
    [(make_plain_prior, True), (make_jitted_prior, False), (make_custom_derivative_prior, False)],
)
def test_cache_key_covers_constants_that_are_not_arguments(make_prior, shares_program):
    first, same, other = (
        jax.tree.structure(read_prior(UNIT_NORMAL._bound, make_prior(np.full(300, center))))
        for center in (1.0, 1.0, 50.0)
    )
    assert first == same
    assert (first == other) == shares_program


@pytest.mark.slow
def test_jitted_priors_use_their_own_constants_beside_the_callers_float32_jit():
    def compute_total(centers):
        return jax.jit(lambda x: jnp.sum(x * centers))

    with jax.enable_x64(False):
        for center, make_prior, is_used_first in [
            (1.0, make_jitted_prior, False),
            (50.0, make_jitted_prior, True),
            (7.0, make_looping_prior, True),
        ]:
            centers = np.linspace(center - 1, center + 1, 198)
            prior, earlier = make_prior(centers), compute_total(centers)
            if is_used_first:
                earlier(1.0)
            fit = ef.fit(UNIT_NORMAL, [0.0, 0.0], prior=prior)
            assert_allclose(fit.params["loc"], 0.99 * center, 1e-6)
            assert_allclose(compute_total(centers)(1.0), 198 * center, 1e-5)


def test_inverse_gamma_prior_is_over_the_variance_unless_a_dict_names_the_scale():
    family, prior = ef.Normal.given(loc=0.0), ef.InverseGamma(3.0, 40.0)
    x = np.array([1.2, -3.1, 2.2, 4.5, -0.3])
    assert_allclose(ef.fit(family, x, prior=prior).params["scale"], np.sqrt((80 + x @ x) / 12))
    expected = np.roots([9, -40, -x @ x]).max()
    assert_allclose(ef.fit(family, x, prior={"scale": prior}).params["scale"], expected)


def test_conjugate_prior_aligns_nu_with_chi_by_label():
    chi, nu = pd.Series({"a": 2.0, "b": 6.0}), pd.Series({"b": 3.0, "a": 1.0})
    assert ef.conjugate_prior(ef.Poisson, chi, nu).nu.tolist() == [1, 3]


def test_conjugate_prior_accepts_concrete_fixed_parameters_under_jit():
    family = ef.Normal.given(scale=jnp.array(2.0))

    def update_chi(chi):
        return ef.posterior(family, [1.0, 3.0], prior=ef.conjugate_prior(family, chi, 1.0)).dist.chi

    assert_allclose(jax.jit(update_chi)(0.5), 4.5)
