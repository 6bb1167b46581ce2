"""Family × modifiers × method or model: each combination works, or is refused with a reason.

`COMBINATION_SEED=n` draws other samples. `COMBINATION_SEED=all` runs every case, which takes hours.
"""

import itertools
import os
import random
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import expfam_jax as ef
from tests.combinations import (
    CASES,
    MODIFIER_SEQUENCES,
    ZERO_PROBS,
    Combination,
    select_covering_sample,
)

pytestmark = pytest.mark.slow

SEED = os.environ.get("COMBINATION_SEED", "0")
KEY, ROW_COUNT = jax.random.key(0), 12
PACKAGE_DIRECTORY = Path(ef.__file__).parent


def build_points(dist, *shape):
    """Only the shape matters to a trace."""
    return jnp.ones((*shape, *dist.event_shape))


def compute_gradient(dist):
    return jax.grad(lambda d: d.log_prob(build_points(d)), allow_int=True)(dist)


def compute_posterior(model, x):
    return ef.posterior(model.family, x, prior=lambda _: 0.0, method="laplace").dist


# A method of None is called with no arguments.
METHODS = {
    "log_prob": lambda d: d.log_prob(build_points(d, 3)),
    "gradient": compute_gradient,
    "sample": lambda d: d.sample(KEY, 3),
    "cdf": lambda d: d.cdf(0.5),
    "icdf": lambda d: d.icdf(0.5),
    "kl_divergence": lambda d: ef.kl_divergence(d, d),
    "fisher_information": lambda d: d.fisher_information("params"),
    "multiply": lambda d: d * d,
    **dict.fromkeys(["mean", "variance", "covariance", "entropy", "natural", "expectation"]),
}
MODELS = {
    "fit": lambda model, x: ef.fit(model.family, x).stderr,
    "summarize": lambda model, x: ef.summarize(model.family, x),
    "posterior": compute_posterior,
    "glm": lambda model, x: ef.glm(model.family, jnp.ones((ROW_COUNT, 1)), x).coef,
    "fit_mixture": lambda model, x: ef.fit_mixture(KEY, model.family, x, 2, restarts=1).params,
    "fit_classifier": lambda model, x: ef.fit_classifier(
        model.family, x, np.arange(ROW_COUNT) % 2
    ).predict_proba(x),
}
# What a product or a mixture does not have at all.
MISSING_OPERATIONS = {
    "product": {"cdf", "icdf", "multiply"},
    "mixture": {"entropy", "natural", "expectation", "fisher_information", "multiply", *MODELS},
}
# These may be refused only if the family itself is, or if x has several dimensions.
SCALAR_METHODS = {"log_prob", "gradient", "sample", "cdf", "mean", "variance", "entropy"}


def list_combinations(family_names, sequences, operations):
    return [
        Combination(name, modifiers, operation)
        for name, modifiers, operation in itertools.product(family_names, sequences, operations)
        if not any(operation in MISSING_OPERATIONS.get(each, ()) for each in modifiers)
    ]


def is_scalar(family_name):
    return not CASES[family_name].family.spec.static_support.ndim


def select_traced_combinations():
    combinations = list_combinations(CASES, MODIFIER_SEQUENCES, METHODS | MODELS)
    if SEED == "all":
        return combinations
    # A refusal ends a case early, so families that would be refused must not cover an operation.
    groups = (
        [each for each in combinations if is_scalar(each.family_name) == flag]
        for flag in (True, False)
    )
    return [each for group in groups for each in select_covering_sample(group, SEED)]


def is_library_refusal(error):
    """Whether a `raise` statement in the package, and not JAX or Python, produced the error."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        type(error) in (ValueError, TypeError, NotImplementedError)
        and Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY)
        and frame.line.startswith("raise ")
    )


@pytest.mark.parametrize("combination", select_traced_combinations(), ids=str)
def test_combination_traces_or_is_refused(combination, record_property):
    operation, built = combination.operation, []

    def run_operation():
        model = combination.build_model()
        built.append(dist := model.build_distribution())
        if operation in MODELS:
            MODELS[operation](model, build_points(dist, ROW_COUNT))
        elif (method := METHODS[operation]) is None:
            getattr(dist, operation)()
        else:
            method(dist)

    try:
        jax.eval_shape(run_operation)
    except Exception as error:
        if not is_library_refusal(error):
            raise
        record_property("refusal", str(error))
        assert not (built and is_scalar(combination.family_name) and operation in SCALAR_METHODS)


class Oracle:
    """The modified distribution as a weighted set of points, from SciPy's unmodified one."""

    def __init__(self, model, base):
        self.is_discrete = hasattr(base, "pmf")
        if self.is_discrete:
            low, high = np.minimum(base.ppf(model.levels), base.isf(1e-15) + 20)
            y = np.arange(max(low, base.support()[0]), min(high, base.support()[1]) + 1)
            self.weights = base.pmf(y) / base.pmf(y).sum()
            self.log_prob = np.log(self.weights)
        else:
            # The tanh-sinh rule in the probability, which absorbs singularities and heavy tails.
            # It is applied on each side of the median, where a Laplace has a kink.
            (first, last), t = model.levels, np.linspace(-3.2, 3.2, 401)
            start, end = (1 / (1 + np.exp(sign * np.pi * np.sinh(t))) for sign in (-1, 1))
            mass, weights = last - first, start * end * np.cosh(t)
            lower, upper = (0.5 - first) / mass, (last - 0.5) / mass
            self.weights = np.append(lower * weights, upper * weights) / weights.sum()
            below = np.append(lower * start, lower + upper * start)
            above = np.append(upper + lower * end, upper * end)
            y = np.where(
                below < above, base.ppf(first + mass * below), base.isf(1 - last + mass * above)
            )
            self.log_prob, self.below = base.logpdf(y) - np.log(mass), below
        for bijector in model.bijectors:
            self.log_prob -= 0 if self.is_discrete else np.log(np.abs(bijector.slope(np, y)))
            y = bijector.forward(np, y)
        self.x, is_increasing = y, y[0] < y[-1]
        if self.is_discrete:
            self.below = np.array([self.weights[y <= value].sum() for value in y])
        elif not is_increasing:
            self.below = above
        if model.zero_modifier:
            self.add_zeros(model.zero_modifier == "hurdle")
        self.mean = self.weights @ self.x
        self.is_central = (self.weights > 1e-4) & (np.abs(self.below - 0.5) < 0.499)

    def add_zeros(self, is_hurdle):
        is_kept = self.x != 0
        mass = self.weights[~is_kept].sum() if self.is_discrete else 0.0
        weight = (1 - ZERO_PROBS) / (1 - mass * is_hurdle)
        zero_mass = 1 - weight * (1 - mass)
        below = weight * self.below + (self.x >= 0) * (1 - weight)
        # Only a count's cdf at 0 is known, so a continuous family skips that point's checks.
        below_zero = zero_mass + weight * self.weights[self.x < 0].sum() if self.is_discrete else 1
        self.below = np.append(below[is_kept], below_zero)
        self.log_prob = np.append(self.log_prob[is_kept] + np.log(weight), np.log(zero_mass))
        self.weights = np.append(weight * self.weights[is_kept], zero_mass)
        self.x = np.append(self.x[is_kept], 0.0)


def check_density(dist, oracle):
    x, expected = oracle.x[oracle.is_central], oracle.log_prob[oracle.is_central]
    assert_allclose(dist.log_prob(x), expected, 1e-8, 1e-8)
    keep = oracle.weights > 1e-11
    ratios = np.exp(dist.log_prob(oracle.x[keep]) - oracle.log_prob[keep])
    assert_allclose(oracle.weights[keep] @ ratios, 1, 1e-7)


def check_moments(dist, oracle):
    variance = oracle.weights @ (oracle.x - oracle.mean) ** 2
    assert oracle.x.min() <= dist.mean() <= oracle.x.max()
    assert_allclose(dist.mean(), oracle.mean, 1e-8, 1e-8 * np.sqrt(variance))
    assert_allclose(dist.variance(), variance, 1e-7)


def check_entropy(dist, oracle):
    keep = np.isfinite(oracle.log_prob)
    assert_allclose(dist.entropy(), -oracle.weights[keep] @ oracle.log_prob[keep], 1e-8, 1e-8)


def check_quantiles(dist, oracle):
    x, below = oracle.x[oracle.is_central], oracle.below[oracle.is_central]
    assert_allclose(dist.cdf(x), below, 1e-8)
    assert_allclose(dist.icdf(below - 1e-7 * oracle.is_discrete), x, 1e-7, 1e-9)


def check_draws(dist, oracle):
    draws, margin = np.asarray(dist.sample(KEY, 4000)), 1e-12 * (1 + np.abs(oracle.x).max())
    assert np.all((oracle.x.min() - margin <= draws) & (draws <= oracle.x.max() + margin))
    x, below = oracle.x[oracle.is_central], oracle.below[oracle.is_central]
    assert_allclose((draws[:, None] <= x + 1e-12 * np.abs(x)).mean(0), below, 0, 0.035)


CHECKS = {
    "density": check_density,
    "moments": check_moments,
    "entropy": check_entropy,
    "quantiles": check_quantiles,
    "draws": check_draws,
}


def select_checked_combinations():
    """One for each check, among the scalar families whose oracle is SciPy's own."""
    frozen = stats.distributions.rv_frozen
    names = [name for name, case in CASES.items() if isinstance(case.oracle, frozen)]
    # A circle's cdf starts at an arbitrary angle, a StudentT is refused by some modifiers, and
    # SciPy's extreme quantiles of the other two are wrong.
    excluded = ("VonMises", "StudentT", "InverseGaussian", "BetaPrime")
    names = [name for name in names if name not in excluded]
    sequences = [each for each in MODIFIER_SEQUENCES if len(each) == 2 and "product" not in each]
    sequences.remove(("zeros", "transformed"))  # The oracle adds the zeros last.
    combinations = [
        each
        for each in list_combinations(names, sequences, CHECKS)
        if "given" not in each.modifiers or len(CASES[each.family_name].params) > 1
    ]
    random.Random(SEED).shuffle(combinations)
    # An untruncated Levy has no moments to compare.
    combinations = [each for each in combinations if each[::2] != ("Levy", "moments")]
    if SEED == "all":
        return combinations
    return [next(each for each in combinations if each.operation == check) for check in CHECKS]


@pytest.mark.parametrize("combination", select_checked_combinations(), ids=str)
def test_combination_agrees_with_quadrature(combination):
    model = combination.build_model()
    oracle = Oracle(model, CASES[combination.family_name].oracle)
    CHECKS[combination.operation](model.build_distribution(), oracle)
