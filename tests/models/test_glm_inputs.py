"""Frames, formulas, printed results and invalid inputs."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import expfam_jax as ef

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "dose": RNG.normal(size=50),
        "site": RNG.choice(["north", "south", "west"], 50),
        "smokes": RNG.random(50) < 0.5,
        "visits": pd.array(RNG.poisson(3, 50), "Int64"),
        "cured": RNG.choice(["no", "yes"], 50),
    }
)


@pytest.mark.slow
def test_frames_give_names_and_are_read_by_them():
    x = FRAME[["dose", "smokes"]]
    fit = ef.glm(ef.Poisson, x, FRAME.visits)
    unlabelled = ef.glm(ef.Poisson, x.to_numpy(float).tolist(), FRAME.visits.to_numpy(float))
    other = ef.glm(ef.Poisson, pl.DataFrame(x.to_dict("list")), FRAME.visits)
    assert fit.names == other.names == ("intercept", "dose", "smokes")
    assert_allclose([fit.coef, other.coef], [unlabelled.coef] * 2, 1e-13)
    assert_allclose(fit.predict(FRAME[["site", "smokes", "dose"]]), unlabelled.predict(), 1e-13)
    assert [line.split()[0] for line in str(fit).splitlines()[2:5]] == list(fit.names)
    assert_allclose(fit.to_frame().set_index("term").pvalue["dose"], fit.pvalues[1])


def test_formula_matches_statsmodels():
    fit = ef.glm(ef.Bernoulli, "cured ~ site + center(dose)", FRAME)
    expected = smf.logit("I(1.0 * (cured == 'yes')) ~ site + center(dose)", FRAME).fit(disp=0)
    assert fit.names == ("intercept", "site[T.south]", "site[T.west]", "center(dose)")
    assert list(fit.classes) == ["no", "yes"]
    assert_allclose(fit.coef, expected.params, 1e-8)
    assert_allclose(fit.predict(FRAME[:2]), expected.predict()[:2], 1e-8)
    with pytest.raises(ValueError, match="east"):
        fit.predict(FRAME.assign(site="east"))
    incomplete = FRAME.assign(site=FRAME.site.where(FRAME.index != 4))
    with pytest.raises(ValueError, match=r"index 4.*where="):
        ef.glm(ef.Bernoulli, "cured ~ site + dose", incomplete)
    masked = ef.glm(ef.Bernoulli, "cured ~ site + dose", incomplete, where=incomplete.site.notna())
    assert_allclose(
        masked.coef, ef.glm(ef.Bernoulli, "cured ~ site + dose", incomplete.dropna()).coef
    )
    assert np.isnan(masked.predict(incomplete)).nonzero()[0].tolist() == [4]


@pytest.mark.slow
def test_formula_supports_dot_named_offset_and_local_functions():
    def multiply_by_two(x):
        return 2 * x

    fit = ef.glm(ef.Poisson, "visits ~ .", FRAME[["visits", "dose", "site"]], offset="dose")
    frame = pl.DataFrame({name: FRAME[name].tolist() for name in FRAME})
    other = ef.glm(ef.Poisson, "visits ~ multiply_by_two(dose) + site", frame, intercept=False)
    assert len(other.names) == 4
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(FRAME), other.predict(frame), 1e-12)


@pytest.mark.slow
def test_integer_labels_need_not_start_at_zero():
    y = np.array([1, 2, 5])[RNG.integers(0, 3, 50)]
    fit = ef.glm(ef.Categorical, FRAME.dose, y)
    assert list(fit.classes) == [1, 2, 5]
    assert_allclose(fit.predict().mean(0), np.bincount(y)[[1, 2, 5]] / 50)


def test_batch_prints_one_row_per_coefficient():
    text = str(ef.glm(ef.Poisson, FRAME[["dose"]], RNG.poisson(3, (50, 500))))
    assert "500 CONVERGED" in text and len(text.splitlines()) == 4


X, Y = FRAME[["dose", "smokes"]].to_numpy(float), FRAME.visits.to_numpy(float)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ef.glm(ef.Poisson, FRAME[["dose", "site"]], Y), "Column 'site'.*formula"),
        (lambda: ef.glm(ef.Poisson, X, Y[:-1]), r"shape \(50, 2\), and y \(49,\)"),
        (lambda: ef.glm(ef.Poisson, X, np.r_[Y[1:] + 0.5, -0.5]), "-0.5 at index 49 is outside"),
        (lambda: ef.glm(ef.Poisson, X, np.r_[Y[:-1], np.nan]), "index 49 is NaN.*where="),
        (lambda: ef.glm(ef.Poisson, X, Y, weights=-Y), "weights must be finite and not negative"),
        (lambda: ef.glm(ef.Poisson, X, Y, link="exp"), "link must be one of"),
        (lambda: ef.glm(ef.Binomial, X, Y), "total_count must be known"),
        (lambda: ef.glm(ef.Beta, X, Y), "Fix all but one"),
        (lambda: ef.glm(ef.Weibull, X, Y), r"given\(concentration="),
        (lambda: ef.glm(ef.Bernoulli, X, FRAME.site), "3 labels"),
        (lambda: ef.glm(ef.Poisson, X, Y, prior=ef.Normal(0.0, np.ones(3))), "shape"),
        (lambda: ef.glm(ef.Normal, np.ones((2, 9000)), [1, 2]), "8,192 coefficients"),
        (lambda: ef.glm(ef.Poisson, "visits ~ age", FRAME), "age"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_warning_points_at_the_caller():
    with pytest.warns(ef.FitWarning) as records:
        ef.glm(ef.Poisson, np.c_[[0.0, 1, 2, 3], [0.0, 2, 4, 6]], [1, 2, 4, 3])
    assert records[0].filename == __file__
