"""Likelihood intervals by nested searches in SciPy."""

import numpy as np
from scipy import optimize, stats
from scipy.special import polygamma

Z = stats.norm.isf(0.025)


def compute_deviance(compute_loss, start, minimum):
    """Twice the excess over `minimum` of the least `compute_loss(nuisance)`."""
    options = {"xatol": 1e-9, "fatol": 1e-13, "maxiter": 5000}
    result = optimize.minimize(compute_loss, start, method="Nelder-Mead", options=options)
    return 2 * (result.fun - minimum)


def find_ends(compute_root, low, center, high, critical=Z):
    """Solve |r| = `critical` on each side of `center`, which is not itself evaluated."""
    brackets = (low, center - 1e-3 * (center - low)), (center + 1e-3 * (high - center), high)
    return [
        optimize.brentq(lambda v: abs(compute_root(v)) - critical, *bracket, xtol=1e-13)
        for bracket in brackets
    ]


def compute_gamma_shape_root(x, shape, is_adjusted):
    """r or r* for a Gamma's shape, which is a linear function of η."""
    estimate, count = stats.gamma.fit(x, floc=0)[0], len(x)

    def compute_profile(a):
        return stats.gamma.logpdf(x, a, scale=x.mean() / a).sum()

    root = np.sign(estimate - shape) * np.sqrt(
        2 * (compute_profile(estimate) - compute_profile(shape))
    )
    information = count * (polygamma(1, estimate) - 1 / estimate)
    statistic = (estimate - shape) * np.sqrt(information * shape / estimate)
    return root + is_adjusted * np.log(statistic / root) / root
