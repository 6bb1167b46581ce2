"""Textbook formulas in mpmath, with the ranges over which each family is tested."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from mpmath import exp, log, loggamma, pi, sqrt

mp.mp.dps = 50
CASE_COUNT = 24


class Reference(NamedTuple):
    """Each function takes the parameters, preceded by x if it needs one."""

    ranges: tuple  # Of log₁₀ of each parameter; or a function that draws it.
    log_prob: Callable
    tails: Callable  # P(X ≤ x) and P(X > x).
    mean: Callable | None = None
    variance: Callable | None = None
    entropy: Callable | None = None

    def draw_parameters(self, rng):
        """Parameters that float32 holds exactly."""
        values = [r(rng) if callable(r) else 10 ** rng.uniform(*r, CASE_COUNT) for r in self.ranges]
        return [np.float32(value).astype(float) for value in values]


def evaluate_exactly(function, *columns):
    rows = zip(*columns, strict=True)
    return np.array([function(*map(mp.mpf, map(float, row))) for row in rows], float)


def compute_log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def sum_series(ratio):
    """1 + r(0) + r(0)·r(1) + …, for terms that eventually decrease."""
    total, term, k = mp.mpf(1), mp.mpf(1), 0
    while term > total * 1e-40:
        term *= ratio(k)
        total, k = total + term, k + 1
    return total


def to_tails(lower=None, upper=None):
    return (lower, 1 - lower) if upper is None else (1 - upper, upper)


def compute_gamma_tails(a, x):
    if x > a + 1:
        return to_tails(
            upper=mp.gammainc(a, x, regularized=True) if a < 1e3 else _compute_upper_gamma(a, x)
        )
    return to_tails(exp(a * log(x) - x - loggamma(a + 1)) * sum_series(lambda k: x / (a + k + 1)))


def _compute_upper_gamma(a, x):
    """Integration by parts, until the remainder is negligible or has a small shape."""
    total, term = 0, exp((a - 1) * log(x) - x - loggamma(a))
    while a > 2 and term > total * 1e-40:
        total, term, a = total + term, term * (a - 1) / x, a - 1
    return total


def compute_beta_tails(a, b, x, y):
    """By the continued fraction of DLMF 8.17.22."""
    if x * (b + 1) > y * (a + 1):
        return compute_beta_tails(b, a, y, x)[::-1]
    fraction = mp.mpf(1)
    for m in range(600, -1, -1):
        fraction = 1 + (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)) / fraction
        fraction = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / fraction
    return to_tails(exp(a * log(x) + b * log(y) - compute_log_beta(a, b)) / (a * fraction))


def compute_normal_tails(z):
    return mp.ncdf(z), mp.ncdf(-z)


def compute_normal_logpdf(y, m, s):
    return -(((y - m) / s) ** 2) / 2 - log(s * sqrt(2 * pi))


def compute_gamma_logpdf(x, a, b):
    return a * log(b * x) - log(x) - b * x - loggamma(a)


def compute_gamma_entropy(a):
    return a + loggamma(a) + (1 - a) * mp.digamma(a)


def convert_hazard(h):
    return -mp.expm1(-h), exp(-h)


def integrate_tail(log_density, t, end):
    """∫ exp(log_density) from t towards `end`, over pieces that double in length."""
    with mp.workdps(22):
        height, side = log_density(t), mp.sign(end - t)
        slope, curvature = (abs(mp.diff(log_density, t, n)) for n in (1, 2))
        points, step = [t], 1 / (1 + slope + sqrt(curvature))
        while log_density(points[-1]) > height - 45 and points[-1] != end:
            points.append(t + side * min(step, abs(end - t)) if step < abs(end - t) else end)
            step = min(2 * step, step + 2)
        area = mp.quad(
            lambda u: exp(log_density(u) - height), points, method="gauss-legendre", maxdegree=3
        )
    return abs(area) * exp(height)


def build_sqrt_gamma(ranges, shapes):
    """The square root of a Gamma, whose shape and rate `shapes` gives."""

    def apply_to_shapes(function):
        return lambda *p: function(*shapes(*p))

    mean = apply_to_shapes(lambda a, b: exp(loggamma(a + 0.5) - loggamma(a)) / sqrt(b))
    return Reference(
        ranges,
        lambda x, *p: compute_gamma_logpdf(x * x, *shapes(*p)) + log(2 * x),
        lambda x, *p: compute_gamma_tails(shapes(*p)[0], shapes(*p)[1] * x * x),
        mean,
        lambda *p: apply_to_shapes(mp.fdiv)(*p) - mean(*p) ** 2,
        apply_to_shapes(
            lambda a, b: compute_gamma_entropy(a) - log(2) - (mp.digamma(a) + log(b)) / 2
        ),
    )


@functools.cache
def compute_bessel_k(p, z):
    peak = mp.asinh(p / z)
    return (
        sum(
            integrate_tail(lambda t: p * t - z * mp.cosh(t), peak, end) for end in (-mp.inf, mp.inf)
        )
        / 2
    )


def compute_gig_logpdf(x, p, a, b):
    return (
        (p - 1) * log(x)
        - a * x
        - b / x
        - p / 2 * log(b / a)
        - log(2 * compute_bessel_k(p, 2 * sqrt(a * b)))
    )


def compute_gig_tails(x, p, a, b):
    def compute_log_density(t):
        return p * t - a * exp(t) - b * exp(-t)

    upper = p - a * x + b / x < 0
    scale = exp(compute_gig_logpdf(x, p, a, b) + log(x) - compute_log_density(log(x)))
    tail = scale * integrate_tail(compute_log_density, log(x), mp.inf if upper else -mp.inf)
    return to_tails(upper=tail) if upper else to_tails(tail)


def compute_inverse_gaussian_tails(x, m, c):
    first, second = sqrt(c / x) * (x / m - 1), exp(2 * c / m) * mp.ncdf(-sqrt(c / x) * (x / m + 1))
    return mp.ncdf(first) + second, mp.ncdf(-first) - second


def compute_von_mises_tails(x, m, k):
    tail = integrate_tail(lambda t: k * mp.cos(t), min(abs(x - m), pi), pi) / (
        2 * pi * mp.besseli(0, k)
    )
    return to_tails(upper=tail) if x > m else to_tails(tail)


@functools.cache
def sum_conway_tail(k, rate, decay):
    return exp(k * log(rate) - decay * loggamma(k + 1)) * sum_series(
        lambda j: rate / (k + j + 1) ** decay
    )


def compute_conway_tails(x, rate, decay):
    lower = mp.fsum(exp(k * log(rate) - decay * loggamma(k + 1)) for k in range(int(x) + 1))
    upper = sum_conway_tail(x + 1, rate, decay)
    return lower / (lower + upper), upper / (lower + upper)


def create_uniform_sampler(low, high):
    return lambda rng: rng.uniform(low, high, CASE_COUNT)


def draw_probability(rng):
    return 1 / (1 + 10 ** rng.uniform(-6, 9, CASE_COUNT))


SHAPE, SCALE, LOCATION = (-3, 5), (-9, 9), create_uniform_sampler(-5, 5)
REFERENCES = {
    "Beta": Reference(
        (SHAPE, SHAPE),
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * mp.log1p(-x) - compute_log_beta(a, b),
        lambda x, a, b: compute_beta_tails(a, b, x, 1 - x),
    ),
    "BetaPrime": Reference(
        (SHAPE, SHAPE),
        lambda x, a, b: (a - 1) * log(x) - (a + b) * mp.log1p(x) - compute_log_beta(a, b),
        lambda x, a, b: compute_beta_tails(a, b, x / (1 + x), 1 / (1 + x)),
        lambda a, b: a / (b - 1) if b > 1 else mp.inf,
        lambda a, b: a * (a + b - 1) / ((b - 2) * (b - 1) ** 2) if b > 2 else mp.inf,
    ),
    "Binomial": Reference(
        (lambda rng: np.ceil(10 ** rng.uniform(0, 5, CASE_COUNT)), draw_probability),
        lambda x, n, p: log(mp.binomial(n, x)) + x * log(p) + (n - x) * mp.log1p(-p),
        lambda x, n, p: compute_beta_tails(n - x, x + 1, 1 - p, p) if x < n else (1, 0),
    ),
    "Chi": build_sqrt_gamma((SHAPE,), lambda df: (df / 2, mp.mpf(0.5))),
    "ChiSquared": Reference(
        (SHAPE,),
        lambda x, df: compute_gamma_logpdf(x, df / 2, mp.mpf(0.5)),
        lambda x, df: compute_gamma_tails(df / 2, x / 2),
        entropy=lambda df: compute_gamma_entropy(df / 2) + log(2),
    ),
    "ContinuousBernoulli": Reference(
        (
            lambda rng: (
                1 / (1 + 10 ** rng.uniform(-6, 30, CASE_COUNT) ** rng.integers(0, 2, CASE_COUNT))
            ),
        ),
        lambda x, p: x * log(p / (1 - p)) + log(log(p / (1 - p)) * (1 - p) / (2 * p - 1)),
        lambda x, p: (
            mp.expm1(x * log(p / (1 - p))) * (1 - p) / (2 * p - 1),
            mp.expm1((1 - x) * log((1 - p) / p)) * p / (1 - 2 * p),
        ),
        lambda p: p / (2 * p - 1) - 1 / log(p / (1 - p)),
        lambda p: 1 / log(p / (1 - p)) ** 2 - p * (1 - p) / (2 * p - 1) ** 2,
    ),
    "ConwayMaxwellPoisson": Reference(
        ((-3, 0.7), (-0.4, 1)),
        lambda x, r, v: x * log(r) - v * loggamma(x + 1) - log(sum_conway_tail(0, r, v)),
        compute_conway_tails,
    ),
    "Exponential": Reference(
        (SCALE,), lambda x, r: log(r) - r * x, lambda x, r: convert_hazard(r * x)
    ),
    "Gamma": Reference(
        (SHAPE, SCALE), compute_gamma_logpdf, lambda x, a, b: compute_gamma_tails(a, b * x)
    ),
    "GeneralizedInverseGaussian": Reference(
        (
            lambda rng: rng.choice([-1, 1], CASE_COUNT) * 10 ** rng.uniform(-3, 2, CASE_COUNT),
            (-6, 4),
            (-6, 4),
        ),
        compute_gig_logpdf,
        compute_gig_tails,
        lambda p, a, b: (
            sqrt(b / a)
            * compute_bessel_k(p + 1, 2 * sqrt(a * b))
            / compute_bessel_k(p, 2 * sqrt(a * b))
        ),
    ),
    "Geometric": Reference(
        (draw_probability,),
        lambda x, p: x * mp.log1p(-p) + log(p),
        lambda x, p: convert_hazard(-(x + 1) * mp.log1p(-p)),
        lambda p: (1 - p) / p,
        lambda p: (1 - p) / p**2,
        lambda p: -(1 - p) * mp.log1p(-p) / p - log(p),
    ),
    "HalfNormal": build_sqrt_gamma((SCALE,), lambda s: (mp.mpf(0.5), 0.5 / s**2)),
    "InverseGamma": Reference(
        (SHAPE, SCALE),
        lambda x, a, b: compute_gamma_logpdf(1 / x, a, b) - 2 * log(x),
        lambda x, a, b: compute_gamma_tails(a, b / x)[::-1],
        lambda a, b: b / (a - 1) if a > 1 else mp.inf,
        lambda a, b: b**2 / ((a - 1) ** 2 * (a - 2)) if a > 2 else mp.inf,
        lambda a, b: compute_gamma_entropy(a) + log(b) - 2 * mp.digamma(a),
    ),
    "InverseGaussian": Reference(
        ((-3, 3), (-2, 2)),
        lambda x, m, c: log(c / (2 * pi * x**3)) / 2 - c * (x - m) ** 2 / (2 * m**2 * x),
        compute_inverse_gaussian_tails,
        variance=lambda m, c: m**3 / c,
        entropy=lambda m, c: (
            (log(2 * pi * m**3 / c) + 1 - 3 * exp(2 * c / m) * mp.e1(2 * c / m)) / 2
        ),
    ),
    "Laplace": Reference(
        (LOCATION, (-5, 9)),
        lambda x, m, s: -abs(x - m) / s - log(2 * s),
        lambda x, m, s: (
            to_tails(exp((x - m) / s) / 2) if x < m else to_tails(upper=exp((m - x) / s) / 2)
        ),
        lambda m, s: m,
        lambda m, s: 2 * s * s,
    ),
    "Levy": Reference(
        (LOCATION, (-2, 9)),
        lambda x, m, c: log(c / (2 * pi * (x - m) ** 3)) / 2 - c / (2 * (x - m)),
        lambda x, m, c: (mp.erfc(sqrt(c / (2 * (x - m)))), mp.erf(sqrt(c / (2 * (x - m))))),
        lambda m, c: mp.inf,
        entropy=lambda m, c: (1 + 3 * mp.euler + log(16 * pi * c * c)) / 2,
    ),
    "Logarithmic": Reference(
        (lambda rng: 1 / (1 + 10 ** rng.uniform(-1.5, 9, CASE_COUNT)),),
        lambda x, p: x * log(p) - log(x) - log(-mp.log1p(-p)),
        lambda x, p: to_tails(
            upper=p ** (x + 1)
            / (x + 1)
            * sum_series(lambda k: p * (x + k + 1) / (x + k + 2))
            / -mp.log1p(-p)
        ),
        variance=lambda p: -p * (p + mp.log1p(-p)) / ((1 - p) * mp.log1p(-p)) ** 2,
    ),
    "LogitNormal": Reference(
        (LOCATION, (-5, 1)),
        lambda x, m, s: compute_normal_logpdf(log(x / (1 - x)), m, s) - log(x * (1 - x)),
        lambda x, m, s: compute_normal_tails((log(x / (1 - x)) - m) / s),
        lambda m, s: mp.quad(
            lambda z: mp.npdf(z) / (1 + exp(-m - s * z)), [-12, -4, -1, 0, 1, 4, 12]
        ),
    ),
    "LogNormal": Reference(
        (create_uniform_sampler(-20, 20), (-4, 0.5)),
        lambda x, m, s: compute_normal_logpdf(log(x), m, s) - log(x),
        lambda x, m, s: compute_normal_tails((log(x) - m) / s),
        lambda m, s: exp(m + s * s / 2),
        lambda m, s: exp(2 * m + s * s) * mp.expm1(s * s),
    ),
    "Nakagami": build_sqrt_gamma((SHAPE, SCALE), lambda m, spread: (m, m / spread)),
    "NegativeBinomial": Reference(
        (SHAPE, SHAPE),
        lambda x, m, r: (
            x * log(m / (m + r)) + r * log(r / (m + r)) - compute_log_beta(r, x + 1) - log(r + x)
        ),
        lambda x, m, r: compute_beta_tails(r, x + 1, r / (m + r), m / (m + r)),
        variance=lambda m, r: m + m * m / r,
    ),
    "Normal": Reference(
        (LOCATION, (-5, 9)),
        compute_normal_logpdf,
        lambda x, m, s: compute_normal_tails((x - m) / s),
    ),
    "Pareto": Reference(
        (SCALE, SHAPE),
        lambda x, s, a: log(a / x) - a * log(x / s),
        lambda x, s, a: convert_hazard(a * log(x / s)),
        lambda s, a: s * a / (a - 1) if a > 1 else mp.inf,
        lambda s, a: s * s * a / ((a - 1) ** 2 * (a - 2)) if a > 2 else mp.inf,
        lambda s, a: log(s / a) + 1 + 1 / a,
    ),
    "Poisson": Reference(
        (SHAPE,),
        lambda x, r: x * log(r) - r - loggamma(x + 1),
        lambda x, r: compute_gamma_tails(x + 1, r)[::-1],
    ),
    "SoftplusNormal": Reference(
        (LOCATION, (-5, 1)),
        lambda x, m, s: compute_normal_logpdf(log(mp.expm1(x)), m, s) - log(-mp.expm1(-x)),
        lambda x, m, s: compute_normal_tails((log(mp.expm1(x)) - m) / s),
    ),
    "VonMises": Reference(
        (LOCATION, SHAPE),
        lambda x, m, k: k * mp.cos(x - m) - log(2 * pi * mp.besseli(0, k)),
        compute_von_mises_tails,
        entropy=lambda m, k: (
            log(2 * pi * mp.besseli(0, k)) - k * mp.besseli(1, k) / mp.besseli(0, k)
        ),
    ),
    "Weibull": Reference(
        (SCALE, (-1, 4)),
        lambda x, s, k: log(k / x) + k * log(x / s) - (x / s) ** k,
        lambda x, s, k: convert_hazard((x / s) ** k),
        lambda s, k: s * mp.gamma(1 + 1 / k),
        lambda s, k: s * s * (mp.gamma(1 + 2 / k) - mp.gamma(1 + 1 / k) ** 2),
        lambda s, k: mp.euler * (1 - 1 / k) + log(s / k) + 1,
    ),
}
