"""Loaded fits and regressions: what they keep, what they omit, and how they transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from tests.storage.cases import (
    FRAME,
    NEW_ROWS,
    SOFTPLUS,
    USER_CODE,
    create_frame,
    get_fixture_path,
)
from tests.storage.roundtrip import assert_same, load_bytes, save_and_load, save_bytes


def load_fixture(name):
    return ef.load(get_fixture_path(name), **USER_CODE)


def fit_trials(frame):
    family = ef.Binomial.given(total_count=frame["trials"])
    return ef.glm(family, "successes ~ center(a) + site", frame, offset="b")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [
        fit_trials,
        lambda frame: ef.fit(ef.Laplace, frame["time"]),
        lambda frame: ef.fit_classifier(ef.Poisson, frame["visits"], frame["site"]),
    ],
    ids=["glm", "fit", "classifier"],
)
def test_file_size_does_not_depend_on_the_row_count(fit):
    # These are padded to one length, and so share their programs.
    results = [fit(create_frame(row_count)) for row_count in (132, 252)]
    small, large = (save_bytes(result, precompute=False) for result in results)
    assert len(small) == len(large)
    assert repr(load_bytes(large)) == repr(results[1])
    assert_same(lambda result: (result.status, result.aic), results[1], load_bytes(large))


@pytest.mark.slow
def test_a_float32_regression_keeps_the_digits_of_its_predictions():
    with jax.enable_x64(False):
        x = 1e6 + FRAME["a"].to_numpy()
        loaded = save_and_load(original := ef.glm(ef.Normal, x, FRAME["time"].to_numpy()))
        assert_same(lambda g: (g.predict_interval(x), g.distribution(x).params), original, loaded)
        pd.testing.assert_frame_equal(loaded.to_frame(), original.to_frame())


def test_a_loaded_summary_pools_with_new_data(dtype):
    x, days = 1e6 + FRAME["a"].to_numpy(), (np.arange(60) % 3).astype("M8[D]")
    loaded = save_and_load(original := ef.summarize(ef.Normal, x, groups=days))
    assert_same(lambda summary: (summary + original, summary.groups), original, loaded)


def test_a_fit_with_a_summary_keeps_its_likelihood():
    fit = load_fixture("fit_with_prior")["y"]
    expected = stats.poisson(2.0).logpmf(FRAME["visits"][FRAME["site"] == "y"]).sum()
    assert_allclose(fit.log_likelihood_at(ef.Poisson(2.0)), expected, 1e-12)


def test_a_function_prior_is_omitted():
    fit = load_fixture("laplace_posterior").fit
    assert fit.has_prior
    with pytest.raises(ValueError, match="needs the prior's function"):
        fit.confint(method="profile")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("censored_fit", lambda fit: fit.confint(0.9)),
        ("censored_fit", lambda fit: fit.log_likelihood_at(fit.dist)),
        ("product_fit", lambda fit: fit.confint(method="adjusted")),
        ("trials", lambda model: model.predict()),
        ("trials", lambda model: model.residuals()),
        ("trials", lambda model: model.leverage()),
        ("trials", lambda model: model.confint(method="profile")),
        ("distributional", lambda model: model.distribution()),
        ("distributional", lambda model: model.residuals()),
    ],
)
def test_a_method_that_needs_the_rows_says_so(name, call):
    with pytest.raises(ValueError, match="needs the training rows"):
        call(load_fixture(name))


def test_new_rows_need_their_own_fixed_parameters():
    with pytest.raises(ValueError, match="total_count differed by row"):
        load_fixture("trials").distribution(NEW_ROWS)


def test_a_loaded_regression_works_under_jit_and_grad():
    model, x = load_fixture("trials"), jnp.array([[1.5]])
    gradient = jax.jit(jax.grad(lambda x, model: model.predict(x).sum()))(x, model)
    mean = 1 / (1 + np.exp(-np.asarray(model.coef) @ [1, 1.5]))
    assert isinstance(model, ef.Regression)
    assert_allclose(gradient, [[model.coef[1] * mean * (1 - mean)]], 1e-12)


def test_a_missing_or_wrong_link_is_reported():
    path = get_fixture_path("user_link")
    with pytest.raises(ValueError, match=r"link 'softplus', which is not built in"):
        ef.load(path)
    with pytest.raises(ValueError, match="no entry of links= gives its saved values"):
        ef.load(path, links=ef.Link(inverse=jnp.exp, name="softplus"))
    assert ef.load(path, links=lambda mean: jnp.log(jnp.expm1(mean))).link == SOFTPLUS.name
