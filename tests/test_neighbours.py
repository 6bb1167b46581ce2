"""Interoperability with optax, NumPyro, pandas and polars, and behaviour without the extras."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from scipy import optimize, special, stats

import expfam_jax as ef

KEY = jax.random.key(0)


def test_output_layer_training_matches_jax_scipy(rng):
    x = rng.uniform(-1, 1, (400, 1))
    truth = stats.gamma(4.0, scale=np.exp(x[:, 0] ** 2) / 4.0)
    y = truth.rvs(random_state=rng)
    initial_weights = {
        "in": rng.normal(size=(1, 6)),
        "bias": rng.normal(size=6),
        "out": np.zeros((6, 2)),
    }
    optimizer = optax.sgd(0.05, momentum=0.9)

    def compute_gamma_params(w):
        mean, shape = jax.nn.softplus(jnp.tanh(x @ w["in"] + w["bias"]) @ w["out"]).T
        return shape, shape / mean

    def run_training(log_prob):
        def update_weights(carry, _):
            w, state = carry
            loss, gradient = jax.value_and_grad(
                lambda w: -log_prob(*compute_gamma_params(w)).mean()
            )(w)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(w, updates), state), loss

        return jax.lax.scan(
            update_weights, (initial_weights, optimizer.init(initial_weights)), length=500
        )[1]

    losses = run_training(lambda shape, rate: ef.Gamma(shape, rate).log_prob(y))
    expected = run_training(
        lambda shape, rate: jax.scipy.stats.gamma.logpdf(y, shape, scale=1 / rate)
    )
    assert_allclose(losses, expected, 1e-8)
    assert abs(losses[-1] + truth.logpdf(y).mean()) < 0.02


@pytest.mark.slow
def test_nuts_samples_the_exact_posterior():
    counts = np.array([3, 1, 4, 1, 5])

    def run_model():
        rate = numpyro.sample("rate", ef.Gamma(2.0, 1.0).to_numpyro())
        with numpyro.plate("rows", len(counts) - 1):
            numpyro.sample("counts", ef.Poisson(rate).to_numpyro(), obs=counts[1:])
        numpyro.factor("first", ef.Poisson(rate).log_prob(counts[0]))

    mcmc = MCMC(NUTS(run_model), num_warmup=200, num_samples=10_000, thinning=5, progress_bar=False)
    mcmc.run(KEY)
    exact = stats.gamma(2 + counts.sum(), scale=1 / (1 + len(counts)))
    assert stats.kstest(np.asarray(mcmc.get_samples()["rate"]), exact.cdf).statistic < 0.05
    assert not np.any(mcmc.get_extra_fields()["diverging"])


def test_numpyro_prior_on_a_named_parameter_gives_the_posterior_mode(rng):
    x = rng.normal(1.0, 3.0, 8)
    fit = ef.fit(ef.Normal, x, prior={"scale": numpyro.distributions.HalfCauchy(0.5)})

    def compute_score(s):
        return len(x) * (x.var() / s**3 - 1 / s) - 2 * s / (0.25 + s**2)

    assert_allclose(fit.params["loc"], x.mean(), 1e-9)
    assert_allclose(fit.params["scale"], optimize.brentq(compute_score, 0.1, 10), 1e-9)


def test_numpyro_prior_on_slopes_gives_the_posterior_mode(rng):
    x = rng.normal(size=(30, 2))
    y = rng.poisson(np.exp(0.5 + x @ [0.6, -0.3]))
    fit = ef.glm(ef.Poisson, x, y, prior=numpyro.distributions.StudentT(3.0, 0.0, 0.2))

    def compute_loss(b):
        likelihood = stats.poisson.logpmf(y, np.exp(b[0] + x @ b[1:])).sum()
        return -likelihood - stats.t.logpdf(b[1:], 3, scale=0.2).sum()

    expected = optimize.minimize(compute_loss, np.zeros(3), jac="3-point").x
    assert_allclose(fit.coef, expected, atol=1e-5)


RNG = np.random.default_rng(0)
GROUP = RNG.permutation(np.arange(60) < 24)
VISITS = RNG.poisson(np.where(GROUP, 40, 4))
SMOKES = RNG.random(60) < np.where(GROUP, 0.7, 0.3)
WARD = np.where(GROUP, "acute", "routine")
Patients = ef.product(visits=ef.Poisson, smokes=ef.Bernoulli)
COLUMNS = {"ward": WARD.tolist(), "smokes": SMOKES, "visits": VISITS}
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS, index=np.arange(60)[::-1]),
    "nullable": pd.DataFrame(COLUMNS).convert_dtypes(),
    "categorical": pd.DataFrame(COLUMNS).astype("category"),
    "polars": pl.DataFrame(COLUMNS).cast({"ward": pl.Categorical}),
    "enum": pl.DataFrame(COLUMNS).cast({"ward": pl.Enum(["acute", "routine"])}),
}
frames = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)


@frames
def test_product_selects_frame_columns_by_name(frame):
    fit = ef.fit(Patients, frame, groups=frame["ward"])
    assert list(fit.groups) == ["acute", "routine"]
    assert_allclose(fit.params["visits_rate"], [VISITS[GROUP].mean(), VISITS[~GROUP].mean()])
    assert_allclose(fit.params["smokes_probs"], [SMOKES[GROUP].mean(), SMOKES[~GROUP].mean()])


@frames
def test_formula_matches_statsmodels_for_each_column_type(frame):
    expected = sm.GLM(VISITS, np.c_[np.ones(60), ~GROUP, SMOKES], sm.families.Poisson()).fit()
    fit = ef.glm(ef.Poisson, "visits ~ ward + smokes", frame)
    assert_allclose(fit.coef, expected.params, 1e-7)
    assert_allclose(fit.predict(frame[:3]), expected.predict()[:3], 1e-7)


@pytest.mark.slow
@frames
def test_mixture_of_a_frame_recovers_the_groups(frame):
    """The groups are so well separated that each component equals the fit to one group."""
    fit = ef.fit_mixture(KEY, Patients, frame, 2, restarts=2)
    assert_allclose(fit.params["weights"], [0.6, 0.4], 1e-4)
    assert_allclose(fit.params["visits_rate"], [VISITS[~GROUP].mean(), VISITS[GROUP].mean()], 1e-4)
    assert_allclose(fit.params["smokes_probs"], [SMOKES[~GROUP].mean(), SMOKES[GROUP].mean()], 1e-4)
    assert_allclose(fit.dist.responsibilities(frame)[:, 1], GROUP, atol=1e-3)


@pytest.mark.slow
@frames
def test_classifier_of_a_frame_follows_bayes_rule(frame):
    classifier = ef.fit_classifier(Patients, frame, frame["ward"])
    joint = [
        np.log(rows.mean())
        + stats.poisson.logpmf(VISITS, VISITS[rows].mean())
        + stats.bernoulli.logpmf(SMOKES, SMOKES[rows].mean())
        for rows in (GROUP, ~GROUP)
    ]
    assert list(classifier.classes) == ["acute", "routine"]
    assert_allclose(classifier.predict_proba(frame), special.softmax(joint, 0).T, 1e-8)
    assert list(classifier.predict(frame)) == list(WARD)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(pd.Categorical(WARD, ["routine", "acute"]), FRAMES["pandas"].index),
        pl.Series(WARD, dtype=pl.Enum(["routine", "acute"])),
    ],
    ids=["pandas", "polars"],
)
def test_classes_keep_a_categorical_columns_order(labels):
    classifier = ef.fit_classifier(Patients, FRAMES["pandas"], labels)
    assert list(classifier.classes) == ["routine", "acute"]
    assert_allclose(
        classifier.fit.params["visits_rate"], [VISITS[~GROUP].mean(), VISITS[GROUP].mean()]
    )


MODELS = {
    "glm": lambda x, **kw: ef.glm(ef.Poisson, x, SMOKES, **kw),
    "fit_mixture": lambda x, **kw: ef.fit_mixture(KEY, ef.Poisson, x, 2, restarts=2, **kw),
    "fit_classifier": lambda x, **kw: ef.fit_classifier(ef.Poisson, x, WARD, **kw),
}
models = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
INCOMPLETE = [None if i == 7 else int(count) for i, count in enumerate(VISITS)]
incomplete_columns = pytest.mark.parametrize(
    "x", [pd.Series(INCOMPLETE, dtype="Int64"), pl.Series(INCOMPLETE)], ids=["pd", "pl"]
)


@pytest.mark.slow
@models
@incomplete_columns
def test_missing_value_error_gives_the_index_and_suggests_where(model, x):
    with pytest.raises(ValueError, match=r"index \(?7\b.*where="):
        model(x)


@incomplete_columns
def test_where_excludes_a_missing_value(x):
    row_mask = np.arange(60) != 7
    classifier = ef.fit_classifier(ef.Poisson, x, WARD, where=type(x)(row_mask))
    expected = [VISITS[row_mask & GROUP].mean(), VISITS[row_mask & ~GROUP].mean()]
    assert_allclose(classifier.fit.params["rate"], expected)


@models
def test_text_column_error_names_the_column(model):
    with pytest.raises(ValueError, match="Column 'ward'"):
        model(FRAMES["nullable"][["visits", "ward"]])


@pytest.mark.parametrize("name", ["fit_mixture", "fit_classifier"])
@pytest.mark.parametrize("kind", ["categorical", "polars"])
def test_categorical_text_observations_error_names_the_column(name, kind):
    with pytest.raises(ValueError, match="Column 'ward'"):
        MODELS[name](FRAMES[kind][["visits", "ward"]])


@pytest.mark.parametrize("kind", ["categorical", "polars", "enum"])
def test_categorical_text_predictor_is_a_factor(kind):
    fit = ef.glm(ef.Poisson, FRAMES[kind][["ward"]], VISITS)
    acute, routine = np.log([VISITS[GROUP].mean(), VISITS[~GROUP].mean()])
    assert_allclose(fit.coef, [acute, routine - acute])


@pytest.mark.parametrize(
    ("package", "extra", "call"),
    [
        ("pandas", "frames", lambda: ef.glm(ef.Poisson, np.c_[GROUP, SMOKES], VISITS).to_frame()),
        ("pandas", "formulas", lambda: ef.glm(ef.Poisson, "visits ~ ward", FRAMES["polars"])),
        ("formulaic", "formulas", lambda: ef.glm(ef.Poisson, "visits ~ ward", FRAMES["pandas"])),
        ("matplotlib", "plots", lambda: ef.plot.qq(ef.Normal(0.0, 1.0), [0.1, 0.5, 2.0])),
    ],
)
def test_missing_package_error_names_the_extra(package, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*expfam_jax\[{extra}\]"):
        call()
