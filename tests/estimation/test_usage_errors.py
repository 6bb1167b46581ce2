"""Common mistakes get a message that names the cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import expfam_jax as ef

COUNTS = [3, 1, 4]


@pytest.mark.parametrize(
    "functions",
    [
        {"log_partition": lambda eta: -np.log(-eta)},
        {"log_base_measure": math.log},
        {"sufficient_statistic": lambda x: x if x > 0 else 0.0},
    ],
)
def test_family_that_cannot_be_traced_is_explained(functions):
    valid = {"log_partition": lambda eta: -jnp.log(-eta), "sufficient_statistic": lambda x: x}
    with pytest.raises(TypeError, match=r"functions of Waiting .* jax\.numpy"):
        ef.fit(ef.Family(name="Waiting", support=ef.support.positive, **valid | functions), COUNTS)


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [((2, -1), ValueError, "negative length"), (1e3, TypeError, "shape must be an integer")],
)
def test_invalid_shape_of_draws_is_named(shape, error, message):
    with pytest.raises(error, match=message):
        ef.Normal(0.0, 1.0).sample(jax.random.key(0), shape)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": COUNTS}, r"with pandas\.DataFrame"),
        ([{"a": 1}], r"with pandas\.DataFrame"),
        (pd.DataFrame({"a": [1], "b": ["x"]}), "^Column 'b' of the data must"),
    ],
)
def test_data_that_are_not_numbers_get_a_remedy(x, message):
    with pytest.raises(ValueError, match=message):
        ef.fit(ef.Poisson, x)


def test_result_in_place_of_a_distribution_points_to_its_dist():
    posterior = ef.posterior(ef.Poisson, COUNTS, prior=ef.Gamma(1.0, 1.0))
    with pytest.raises(TypeError, match="its `dist`"):
        ef.posterior(ef.Poisson, COUNTS, prior=posterior)
    with pytest.raises(TypeError, match=r"of type Fit\. For a fit, pass its `dist`"):
        ef.monte_carlo(jax.random.key(0), ef.fit(ef.Poisson, COUNTS), 3, 10)


def test_swapped_arguments_do_not_print_the_data():
    with pytest.raises(TypeError, match=r"not an object of type Series\.$"):
        ef.fit(pd.Series(COUNTS), ef.Poisson)


def test_glm_of_a_free_shape_points_to_fit_regression():
    with pytest.raises(ValueError, match=r"use ef\.fit_regression"):
        ef.glm(ef.Weibull, COUNTS, COUNTS)
