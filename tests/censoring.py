"""A SciPy oracle for the likelihood of censored rows, and data for it."""

import numpy as np
from scipy import optimize

import expfam_jax as ef

INF = np.inf


def compute_row_terms(oracle, x):
    """Each row's log-likelihood under a frozen SciPy distribution."""
    is_discrete = hasattr(oracle, "pmf")
    window = x.truncation or (-INF, INF)

    def compute_log_mass(low, high):
        low = np.ceil(low) - 1 if is_discrete else low
        lower, upper = oracle.cdf(high) - oracle.cdf(low), oracle.sf(low) - oracle.sf(high)
        return np.log(np.where(oracle.cdf(low) < 0.5, lower, upper))

    with np.errstate(all="ignore"):
        density = (oracle.logpmf if is_discrete else oracle.logpdf)(x.low)
        mass = compute_log_mass(np.maximum(x.low, window[0]), np.minimum(x.high, window[1]))
        return np.where(x.low == x.high, density, mass) - compute_log_mass(*window)


def maximize_likelihood(create_oracle, x, start, weights=1.0, log_prior=lambda *_: 0.0):
    """The maximiser and the maximum, by Nelder and Mead's method."""

    def compute_loss(params):
        total = np.sum(weights * compute_row_terms(create_oracle(*params), x)) + log_prior(*params)
        return -np.nan_to_num(total, nan=-1e300)

    options = {"xatol": 1e-9, "fatol": 1e-12}
    result = optimize.minimize(compute_loss, start, method="Nelder-Mead", options=options)
    return result.x, -result.fun


def simulate_mixed_rows(oracle, rng, row_count=60):
    """Exact, right-censored, left-censored and bounded rows, half of which enter late."""
    entry = np.where(np.arange(row_count) % 2, oracle.ppf(rng.uniform(0, 0.3, row_count)), -INF)
    start = oracle.cdf(entry)
    levels = rng.uniform(start, 1)
    value, below, above = oracle.ppf([levels, rng.uniform(start, levels), rng.uniform(levels, 1)])
    kind = rng.integers(4, size=row_count)
    low = np.choose(kind, [value, below, -INF, below])
    high = np.choose(kind, [value, INF, above, above])
    return ef.Censored(low, high, truncation=(entry, INF))


def simulate_lifetimes(rng, shape=(60,)):
    """The times and events of right-censored Weibull data."""
    time, limit = 3 * rng.weibull(1.5, shape), rng.exponential(7, shape)
    return np.minimum(time, limit), time < limit
