"""Time each built-in family's sampler and fit against its peers, and check that they agree."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import expfam_jax as ef
from benchmarks.peers import EFAX_ESTIMATORS, check_efax_estimator
from benchmarks.timing import (
    format_duration,
    format_ratio,
    print_header,
    print_row,
    time_once,
    time_warm,
)

rng, KEY, MILLION = np.random.default_rng(0), jax.random.key(0), 10**6


def select_cases(cases, family_names):
    """Return the items of `cases` whose label starts with one of `family_names`, or all of them."""
    return [
        (label, case)
        for label, case in cases.items()
        if not family_names or label.split(",")[0] in family_names
    ]


def draw_uniform(low, high, shape=MILLION):
    return rng.uniform(low, high, shape)


def sample_dirichlet_with_numpy(alpha):
    parts = rng.standard_gamma(alpha)  # `rng.dirichlet` takes one α for all draws.
    return parts / parts.sum(-1, keepdims=True)


def time_draws(*family_names):
    print_header(
        "A million draws, each with its own parameters",
        "Time",
        "Time with `vmap` over keys",
        "Speedup over `jax.random`",
        "Speedup over NumPy",
    )
    poisson = ef.Poisson, jax.random.poisson, rng.poisson
    binomial = ef.Binomial, jax.random.binomial, rng.binomial
    cases = {
        "Gamma, shape 0.1 to 10": (
            lambda a: ef.Gamma(a, 1.0),
            jax.random.gamma,
            rng.standard_gamma,
            draw_uniform(0.1, 10),
        ),
        "Beta, shapes 0.1 to 10": (
            ef.Beta,
            jax.random.beta,
            rng.beta,
            draw_uniform(0.1, 10),
            draw_uniform(0.1, 10),
        ),
        "Dirichlet, 3 parts": (
            ef.Dirichlet,
            jax.random.dirichlet,
            sample_dirichlet_with_numpy,
            draw_uniform(0.1, 10, (MILLION, 3)),
        ),
        "Poisson, rate 0 to 10": (*poisson, draw_uniform(0, 10)),
        "Poisson, rate 0 to 30": (*poisson, draw_uniform(0, 30)),
        "Poisson, rate 10 to 1,000": (*poisson, draw_uniform(10, 1000)),
        "Binomial, 1 to 20 trials": (*binomial, rng.integers(1, 21, MILLION), draw_uniform(0, 1)),
        "Binomial, 1 to 100 trials": (*binomial, rng.integers(1, 101, MILLION), draw_uniform(0, 1)),
        "Binomial, 1 to 1,000 trials": (
            *binomial,
            rng.integers(1, 1001, MILLION),
            draw_uniform(0, 1),
        ),
    }
    keys = jax.random.split(KEY, MILLION)
    for label, case in select_cases(cases, family_names):
        family, jax_sampler, numpy_sampler, *host_params = case
        params = list(map(jnp.asarray, host_params))
        distribution, compiled_sampler = family(*params), jax.jit(jax_sampler)
        mapped, broadcast = jax.jit(jax.vmap(lambda d, key: d.sample(key))), distribution[...]
        for draws in (distribution.sample(KEY), mapped(broadcast, keys)):
            assert_allclose(draws.mean(0), numpy_sampler(*host_params).mean(0), 1e-2)
        seconds = time_warm(lambda: distribution.sample(KEY), 0.3)
        print_row(
            label,
            format_duration(seconds),
            format_duration(time_warm(lambda: mapped(broadcast, keys), 0.3)),
            format_ratio(time_warm(lambda: compiled_sampler(KEY, *params), 0.3) / seconds),
            format_ratio(time_warm(lambda: numpy_sampler(*host_params), 0.3) / seconds),
        )


def build_scipy_fit(scipy_family, **fixed):
    """Return a function from one data set to the log-likelihood of SciPy's estimate."""
    return lambda x: scipy_family.logpdf(x, *scipy_family.fit(x, **fixed)).sum()


def fit_conway_with_scipy(x):
    """Return the maximum log-likelihood, with A as a sum over the counts below 128."""
    table = np.stack([np.arange(128), -special.gammaln(np.arange(1, 129))], 1)
    mean = table[x.astype(int)].mean(0)

    def compute_loss(eta):
        logs = table @ eta
        return special.logsumexp(logs) - eta @ mean, special.softmax(logs) @ table - mean

    bounds = [(None, None), (0, None)]
    return -len(x) * optimize.minimize(compute_loss, [0.0, 1.0], jac=True, bounds=bounds).fun


UNIT, POSITIVE = (0.1, 0.9), (1, 5)
# For each family: the range of each parameter, and SciPy's fit if that is iterative.
FIT_CASES = {
    "Bernoulli": ([UNIT], None),
    "Beta": ([POSITIVE] * 2, build_scipy_fit(stats.beta, floc=0, fscale=1)),
    "BetaPrime": ([POSITIVE] * 2, build_scipy_fit(stats.betaprime, floc=0, fscale=1)),
    "Chi": ([POSITIVE], build_scipy_fit(stats.chi, floc=0, fscale=1)),
    "ChiSquared": ([POSITIVE], build_scipy_fit(stats.chi2, floc=0, fscale=1)),
    "ContinuousBernoulli": ([UNIT], None),
    "ConwayMaxwellPoisson": ([POSITIVE] * 2, fit_conway_with_scipy),
    "Exponential": ([POSITIVE], None),
    "Gamma": ([POSITIVE] * 2, build_scipy_fit(stats.gamma, floc=0)),
    "GeneralizedInverseGaussian": (
        [UNIT, POSITIVE, POSITIVE],
        build_scipy_fit(stats.geninvgauss, floc=0),
    ),
    "Geometric": ([UNIT], None),
    "HalfNormal": ([POSITIVE], None),
    "InverseGamma": ([POSITIVE] * 2, build_scipy_fit(stats.invgamma, floc=0)),
    "InverseGaussian": ([POSITIVE] * 2, None),
    "Laplace": ([POSITIVE] * 2, None),
    "Levy": ([POSITIVE] * 2, build_scipy_fit(stats.levy, floc=0)),
    "Logarithmic": ([UNIT], lambda x: -stats.fit(stats.logser, x, [(0, 1)]).nllf()),
    "LogitNormal": ([POSITIVE] * 2, None),
    "LogNormal": ([POSITIVE] * 2, None),
    "Maxwell": ([POSITIVE], build_scipy_fit(stats.maxwell, floc=0)),
    "Nakagami": ([POSITIVE] * 2, build_scipy_fit(stats.nakagami, floc=0)),
    "NegativeBinomial": ([POSITIVE] * 2, None),
    "Normal": ([POSITIVE] * 2, None),
    "Pareto": ([POSITIVE] * 2, None),
    "Poisson": ([POSITIVE], None),
    "Rayleigh": ([POSITIVE], None),
    "SoftplusNormal": ([POSITIVE] * 2, None),
    "VonMises": ([POSITIVE] * 2, build_scipy_fit(stats.vonmises, fscale=1)),
    "LogLogistic": ([POSITIVE] * 2, build_scipy_fit(stats.fisk, floc=0)),
    "Gumbel": ([POSITIVE] * 2, build_scipy_fit(stats.gumbel_r)),
    "Weibull": ([POSITIVE] * 2, build_scipy_fit(stats.weibull_min, floc=0)),
}
# The `fits` benchmark reports the time of these families, and compares them with EFAX.
REPORTED_IN_FITS = ("Beta", "Gamma")


@jax.jit
def estimate_without_checks(family, x):
    """Return a closed-form estimate, with no validation, verification or standard errors."""
    bound = family._bound
    statistics = jax.vmap(lambda x: bound.compute_statistic(bound.transform_inverse(x)[0]))
    mean = jax.tree.map(lambda t: t.reshape(x.shape).mean(0), statistics(x.astype(float).ravel()))
    return jax.vmap(family.spec.start)(mean)


def time_scipy_loop(scipy_fit, x, log_likelihood, loop_count=40):
    """Return the time to fit every column of `x`, scaled from that of the first `loop_count`."""
    columns, expected = np.asarray(x[:, :loop_count]).T, []
    seconds = time_once(lambda: expected.extend(map(scipy_fit, columns)))
    assert np.all(log_likelihood[:loop_count] >= np.array(expected) - 1e-7)
    return seconds * x.shape[1] / loop_count


def compare_with_efax(estimator, family, x, seconds):
    """Return the speedup and, if EFAX is faster, the time in checks and the speedup without."""
    efax_seconds = time_warm(lambda: estimator.estimate(x), 0.5)
    speedup = format_ratio(efax_seconds / seconds)
    if efax_seconds < seconds:
        unchecked_seconds = time_warm(lambda: estimate_without_checks(family, x), 0.5)
        if unchecked_seconds < seconds:
            check_time = format_duration(seconds - unchecked_seconds)
            return speedup, check_time, format_ratio(efax_seconds / unchecked_seconds)
    return speedup, "", ""


def time_fits(*family_names):
    print_header(
        "100,000 fits, n = 50",
        "Time",
        "Speedup over a SciPy loop",
        "Speedup over EFAX",
        "Time in checks",
        "Speedup over EFAX without checks",
    )
    for name, (ranges, scipy_fit) in select_cases(FIT_CASES, family_names):
        family, params = getattr(ef, name), [draw_uniform(*bounds, 100_000) for bounds in ranges]
        x = (family(0.0, params[1]) if name == "Levy" else family(*params)).sample(KEY, 50)
        fit = ef.fit(family, x)
        assert np.all(fit.status <= ef.Status.NO_MLE) and np.mean(fit.converged) > 0.5, name
        seconds = time_warm(lambda: ef.fit(family, x).stderr, 0.5)
        time_cell, scipy_cell, efax_cells = format_duration(seconds), "", ("", "", "")
        if scipy_fit:
            scipy_cell = format_ratio(time_scipy_loop(scipy_fit, x, fit.log_likelihood) / seconds)
        if name in REPORTED_IN_FITS:
            time_cell = "See `fits`"
        elif estimator := EFAX_ESTIMATORS.get(name):
            check_efax_estimator(estimator, x, fit.log_likelihood)
            efax_cells = compare_with_efax(estimator, family, x, seconds)
        print_row(name, time_cell, scipy_cell, *efax_cells)
