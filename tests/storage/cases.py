"""The results in `fixtures/`, which every release must load, and the values that they must give.

`python -m tests.storage.cases [NAME...]` writes each fixture that does not exist yet. Its expected
values come from the original result, before it is saved. Never rewrite a released fixture.
"""

import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import expfam_jax as ef
from expfam_jax.storage.archive import VERSION

FIXTURES = Path(__file__).with_name("fixtures")

Trials = ef.Geometric.transformed(lambda y: y + 1, lambda x: x - 1, name="Trials")
Gaussian = ef.Family(
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) + jnp.log(-jnp.pi / eta[1]) / 2,
    lambda x: (x, x**2),
    name="Gaussian",
)
GAMMA = ef.Gamma(2.0, 1.0)
SOFTPLUS = ef.Link(inverse=jax.nn.softplus, name="softplus")


def soften(x):
    return np.sqrt(1 + x**2)


USER_CODE = {"families": [Trials, Gaussian], "links": [SOFTPLUS], "functions": {"soften": soften}}


def create_frame(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    a, trials = rng.uniform(1, 3, row_count), rng.integers(3, 9, row_count)
    columns = {
        "a": a,
        "b": rng.normal(size=row_count),
        "site": np.resize(["x", "y", "z", "x"], row_count),
        "trials": trials,
        "visits": rng.poisson(np.exp(a / 2)),
        "time": rng.gamma(2, a),
        "successes": rng.binomial(trials, a / 4),
    }
    return pd.DataFrame(columns, 1000 + np.arange(row_count))


FRAME = create_frame()
NEW_ROWS = pd.DataFrame(
    {"a": [1.5, 2.0, 2.5], "b": [0.5, -1.0, 0.0], "site": ["z", "x", "y"], "trials": [4, 1, 10]}
)
COUNTS = np.stack([FRAME["visits"] * FRAME["trials"], FRAME["visits"] * FRAME["successes"]], 1)


class Case(NamedTuple):
    create: Callable
    read_values: Callable


def fit_time_varying_regression():
    model = ef.LinearGaussianModel(
        ef.Normal(0.0, 10.0),
        *[1.0, 1.0, FRAME["a"].to_numpy(), 1.0],
        observation_offset=0.0,
        time_varying="observation_matrix",
    )
    free = ["transition_covariance", "observation_covariance", "observation_offset"]
    return ef.fit_state_space(model, FRAME[["time"]], free)


def read_fit(fit):
    return fit.params, fit.stderr, fit.confint(), fit.status, fit.aic, fit.bic


def read_regression(model, rows=NEW_ROWS, **arguments):
    predictions = model.predict(rows, **arguments), model.predict_interval(rows, **arguments)
    return model.coef, model.pvalues, model.covariance, model.aic, model.status, predictions


def fit_glm(family, formula, **options):
    return ef.glm(family, formula, FRAME, **options)


def create_censored_fit():
    x = ef.Censored.from_events(np.minimum(FRAME["time"], 6).to_numpy(), FRAME["time"].values < 6)
    return ef.fit(ef.Weibull, x).with_interval_method("profile")


CASES = {
    "distributions": Case(
        lambda: {
            "logits": ef.Bernoulli(logits=[0.3, -40.0]),
            "modified": ef.Poisson.truncated(0, 9).zero_inflated()(2.0, 0.3),
            "user": Trials.hurdle()(0.3, 0.2),
            "natural": Gaussian.from_natural((1.0, -0.5)),
            "family": ef.Binomial.given(total_count=5),
            "families": ef.product(ef.Normal, Trials),
            "product": ef.product(a=ef.Normal(0.0, 2.0), b=ef.Poisson(2.0)),
            "independent": ef.Poisson([1.0, 5.0]).to_independent(1),
            "site": ef.Site.from_natural(ef.Normal, (0.5, 2.0)),
            "mixture": ef.Mixture(logits=[0.0, 1.0], components=ef.Poisson([1.0, 5.0])),
        },
        lambda d: [
            [d[key].params for key in ("modified", "user", "natural", "product", "mixture")],
            (d["logits"].log_prob(1), d["independent"].event_shape),
            (d["user"].log_prob([0, 2]), d["site"].natural()),
            d["family"](0.5).mean(),
        ],
    ),
    "summaries": Case(
        lambda: [
            ef.summarize(ef.Normal, 1e6 + FRAME["a"], groups=FRAME["site"]),
            ef.summarize(ef.product(a=ef.Normal, visits=ef.Poisson), FRAME),
        ],
        lambda s: (s[0].groups, s[0].count, s[0].mean_statistic, s[1].mean_statistic),
    ),
    "fit_with_prior": Case(
        lambda: ef.fit(ef.Poisson, FRAME["visits"], groups=FRAME["site"], prior=GAMMA),
        lambda fit: (read_fit(fit), fit["y"].covariance),
    ),
    "censored_fit": Case(
        create_censored_fit,
        lambda fit: (read_fit(fit), fit.covariance, fit.confint(0.8, "wald")),
    ),
    "boundary_fit": Case(
        lambda: ef.fit(ef.NegativeBinomial, np.stack([COUNTS[:, 0], FRAME["trials"]], 1)),
        lambda fit: (read_fit(fit), fit.confint(0.8), fit[0].covariance),
    ),
    "product_fit": Case(
        lambda: ef.fit(ef.product(time=ef.Weibull, visits=ef.Poisson), FRAME),
        lambda fit: (read_fit(fit), fit.estimate_quantity(lambda dist: dist.mean()).stderr),
    ),
    "posteriors": Case(
        lambda: [
            ef.posterior(ef.Poisson, FRAME["visits"], groups=FRAME["site"], prior=GAMMA),
            ef.posterior(ef.Poisson, FRAME["visits"], prior=ef.conjugate_prior(ef.Poisson, 2, 1)),
            ef.posterior(ef.DiagonalNormal, FRAME[["a", "b"]], prior=ef.NormalGamma(0, 1, 2, 1)),
            ef.posterior(
                ef.product(visits=ef.Poisson, time=ef.Exponential),
                FRAME,
                prior={"time_rate": GAMMA, "visits": GAMMA},
            ),
        ],
        lambda posts: (
            # The evidence under a prior over η would compile two integrals.
            [(post.dist, None if i == 1 else post.log_evidence) for i, post in enumerate(posts)],
            posts[0]["y"].predictive().mean(),
            posts[2].predictive().log_prob(NEW_ROWS),
        ),
    ),
    "laplace_posterior": Case(
        lambda: ef.posterior(
            ef.Poisson,
            COUNTS[:3],
            prior=lambda params: jnp.where(params["rate"] < 30, 0.0, -jnp.inf),
            method="laplace",
        ),
        lambda post: (
            (post.dist, post.log_evidence, post.fit.stderr),
            (post[0].predictive().log_prob(25), post.predictive().variance()),
        ),
    ),
    "linear_posterior": Case(
        lambda: ef.fit_linear_posterior(
            "time ~ center(a) + site", FRAME, ef.NormalInverseGamma(0.0, 0.1, 2.0, 1.0)
        ),
        lambda post: (post.dist, post.log_evidence, post.predictive(NEW_ROWS)),
    ),
    "formula": Case(
        lambda: fit_glm(
            ef.Poisson,
            "visits ~ bs(a, df=4) + center(b) * C(site, contr.sum) + soften(b)",
            offset="b",
            clusters="trials",
        ),
        lambda model: (read_regression(model), model.deviance, model.test_terms().pvalue),
    ),
    "trials": Case(
        lambda: fit_glm(ef.Binomial.given(total_count=FRAME["trials"]), "successes ~ a"),
        lambda model: (
            read_regression(model),
            model.distribution(NEW_ROWS, total_count="trials").params,
        ),
    ),
    "classes": Case(
        lambda: fit_glm(ef.Categorical, "site ~ a + b", prior=ef.Normal(0.0, 2.0)),
        lambda model: (read_regression(model), model.classes),
    ),
    "user_link": Case(
        lambda: ef.glm(ef.Gamma, FRAME[["a", "b"]], FRAME[["time", "trials"]], link=SOFTPLUS),
        lambda model: (read_regression(model[1]), model.params, model.null_deviance),
    ),
    "shrunk_glm": Case(
        lambda: ef.shrink_dispersion(ef.glm(ef.NegativeBinomial, FRAME[["a"]], COUNTS)),
        lambda model: (read_regression(model), model.unshrunk_concentration, model.prior_scale),
    ),
    "distributional": Case(
        lambda: ef.fit_regression(ef.Normal, "time", {"loc": "a + site", "scale": "b"}, data=FRAME),
        lambda model: read_regression(model),
    ),
    "mixture_fit": Case(
        lambda: ef.fit_mixture(jax.random.key(0), ef.Poisson, COUNTS, 2, max_steps=50),
        lambda fit: (read_fit(fit), fit[1].dist.params, fit.steps),
    ),
    "classifier": Case(
        lambda: ef.fit_classifier(
            ef.product(a=ef.Normal, trials=ef.Poisson),
            FRAME,
            FRAME["site"],
            class_prior=[0.2] * 2 + [0.6],
        ),
        lambda model: (model.predict(NEW_ROWS), model.predict_proba(NEW_ROWS), model.aic),
    ),
    "hidden_markov_fit": Case(
        lambda: ef.fit_hmm(jax.random.key(0), ef.Poisson, COUNTS, 2, max_steps=50),
        lambda fit: (read_fit(fit), fit[1].dist.params, fit.steps),
    ),
    "state_space_fit": Case(
        lambda: fit_time_varying_regression().with_interval_method("profile"),
        lambda fit: (read_fit(fit), fit.covariance, fit.dist.params, fit.dist.column_names),
    ),
}


def get_fixture_path(name, version=VERSION):
    return FIXTURES / f"{name}-{version}.zip"


def list_values(name, result):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(CASES[name].read_values(result))]


def write_fixture(name):
    result, path = CASES[name].create(), get_fixture_path(name)
    path.with_suffix(".json").write_text(json.dumps(list_values(name, result)) + "\n")
    ef.save(path, result)
    assert repr(ef.load(path, **USER_CODE)) == repr(result)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ef.FitWarning)
    for case_name in sys.argv[1:] or CASES:
        if not get_fixture_path(case_name).exists():
            write_fixture(case_name)
