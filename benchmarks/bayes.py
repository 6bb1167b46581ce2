"""Time conjugate updates against fits, and families with a numerical A against `scipy.optimize`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import expfam_jax as ef
from benchmarks.timing import (
    COMPARISON_HEADER,
    format_duration,
    format_ratio,
    print_comparison,
    print_header,
    print_row,
    time_once,
    time_warm,
)

rng, KEY = np.random.default_rng(0), jax.random.key(0)

TRUNCATED_GAMMA = ef.Gamma.truncated(0.5, 6.0)
QUARTIC_ON_LINE = ef.Family(sufficient_statistic=lambda x: (x**2, x**4))
QUARTIC_ON_INTERVAL = ef.Family(
    sufficient_statistic=lambda x: (x**2, x**4), support=ef.support.interval(-3, 3)
)


def time_posteriors():
    print_header("100,000 updates with evidence, n = 50", "Time", "Time relative to a fit")
    count = 100_000
    p, a, eye = rng.uniform(0.2, 0.8, count), rng.uniform(1, 5, count), np.eye(3)
    cases = {
        "Bernoulli, Beta": (ef.Bernoulli(p), ef.Bernoulli, ef.Beta(2.0, 2.0)),
        "Poisson, Gamma": (ef.Poisson(a), ef.Poisson, ef.Gamma(2.0, 1.0)),
        "Exponential, Gamma": (ef.Exponential(a), ef.Exponential, ef.Gamma(2.0, 1.0)),
        "Categorical, Dirichlet": (
            ef.Categorical(rng.dirichlet(np.full(5, 9), count)),
            ef.Categorical.given(num_categories=5),
            ef.Dirichlet(np.ones(5)),
        ),
        "Normal mean, Normal": (ef.Normal(a, 1.0), ef.Normal.given(scale=1.0), ef.Normal(0.0, 3.0)),
        "Normal, NormalInverseGamma": (
            ef.Normal(a, p),
            ef.Normal,
            ef.NormalInverseGamma(0.0, 1.0, 2.0, 2.0),
        ),
        "MultivariateNormal (d = 3), NormalInverseWishart": (
            ef.MultivariateNormal(a[:, None] * np.ones(3), eye),
            ef.MultivariateNormal,
            ef.NormalInverseWishart(np.zeros(3), 1.0, 5.0, eye),
        ),
    }
    for name, (truth, family, prior) in cases.items():
        x = truth.sample(KEY, 50)
        update = functools.partial(ef.posterior, family, x, prior=prior)
        fit = functools.partial(ef.fit, family, x)
        assert np.all(update().log_evidence < fit().log_likelihood)
        seconds = time_warm(update)
        print_row(name, format_duration(seconds), f"{seconds / time_warm(fit):.2f}")


def fit_truncated_gamma_with_scipy(x, high=6.0):
    """Return the maximum log-likelihood, from precomputed statistics and the closed-form cdf."""
    mean, mean_log = x.mean(), np.log(x).mean()

    def compute_loss(logs):
        a, b = np.exp(logs)
        mass = special.gammainc(a, high * b) - special.gammainc(a, 0.5 * b)
        return special.gammaln(a) - a * logs[1] + np.log(mass) - (a - 1) * mean_log + b * mean

    return -len(x) * optimize.minimize(compute_loss, np.log([mean**2, mean] / x.var())).fun


def fit_quartic_with_scipy(x, bound=3.0):
    """Return the maximum log-likelihood, from precomputed statistics and quadrature."""
    second_moment, fourth_moment = np.mean(x**2), np.mean(x**4)

    def compute_loss(eta):
        normalizer = integrate.quad(
            lambda x: math.exp(min(eta[0] * x**2 + eta[1] * x**4, 700)), -bound, bound
        )[0]
        return math.log(normalizer) - eta[0] * second_moment - eta[1] * fourth_moment

    return -len(x) * optimize.minimize(compute_loss, [0.0, -0.1]).fun


def time_numerical_fits():
    print_header("10,000 fits, n = 200", "Time", "First call", "Speedup over a loop of `minimize`")
    count, loop_count = 10_000, 100
    a, b = rng.uniform(2, 6, count), rng.uniform(1, 2, count)
    cases = {
        "Gamma truncated to [0.5, 6]": (TRUNCATED_GAMMA(a, b), fit_truncated_gamma_with_scipy),
        "Gamma truncated to [0.5, ∞)": (
            ef.Gamma.truncated(0.5)(a, b),
            functools.partial(fit_truncated_gamma_with_scipy, high=np.inf),
        ),
        "T = (x², x⁴) on [−3, 3]": (
            QUARTIC_ON_INTERVAL.from_natural((a / 3, -b / 2)),
            fit_quartic_with_scipy,
        ),
        "T = (x², x⁴) on the line": (
            QUARTIC_ON_LINE.from_natural((a / 3, -b / 2)),
            functools.partial(fit_quartic_with_scipy, bound=np.inf),
        ),
    }
    for name, (truth, scipy_fit) in cases.items():
        x = truth.sample(KEY, 200).block_until_ready()
        first_seconds, fit = time_once(lambda: ef.fit(truth.family, x)), ef.fit(truth.family, x)
        columns, expected = np.asarray(x[:, :loop_count]).T, []
        loop_seconds = time_once(lambda: expected.extend(map(scipy_fit, columns)))
        assert fit.converged.mean() > 0.99
        errors = np.abs(fit.log_likelihood[:loop_count] - np.array(expected))
        assert_allclose(np.nanmedian(errors), 0, atol=1e-4)
        seconds = time_warm(lambda: ef.fit(truth.family, x))
        speedup = format_ratio(loop_seconds * count / loop_count / seconds)
        print_row(name, format_duration(seconds), format_duration(first_seconds), speedup)


def time_numerical_methods():
    print_header(
        "100,000 values of a truncated Gamma", "One distribution", "One distribution for each value"
    )
    count = 100_000
    x, q = jnp.asarray(rng.uniform(1, 5, count)), jnp.asarray(rng.uniform(size=count))
    distributions = TRUNCATED_GAMMA(3.0, 1.0), TRUNCATED_GAMMA(rng.uniform(2, 6, count), 1.0)
    for name, method in {
        "`log_prob`": lambda d: d.log_prob(x),
        "`sample`": lambda d: d.sample(KEY, () if d.batch_shape else count),
        "`cdf`": lambda d: d.cdf(x),
        "`icdf`": lambda d: d.icdf(q),
    }.items():
        times = [time_warm(functools.partial(method, d), 0) for d in distributions]
        print_row(name, *map(format_duration, times))
    time_zeta_draws()


def time_zeta_draws(power=1.8, count=1000):
    print_header(*COMPARISON_HEADER)
    family = ef.Family(sufficient_statistic=jnp.log, support=ef.support.integers(1, math.inf))
    distribution, peer = family.from_natural(-power), stats.zipf(power)
    draws, limits = np.asarray(distribution.sample(KEY, 100 * count)), 10 ** np.arange(5)
    tails = special.zeta(power, limits + 1) / special.zeta(power)
    errors = (draws[:, None] > limits).mean(0) - tails
    assert np.all(np.abs(errors) < 5 * np.sqrt(tails / len(draws)))
    print_comparison(
        f"{count:,} draws of a Zeta law defined from T alone, s = {power}",
        time_warm(lambda: distribution.sample(KEY, count), 0.3),
        {"`scipy.stats.zipf`": time_warm(lambda: peer.rvs(count, random_state=rng), 0.3)},
    )
