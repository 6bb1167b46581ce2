"""Reference distributions that SciPy lacks, built from its parts. They have its method names."""

from types import SimpleNamespace

import numpy as np
from scipy import integrate, special, stats


def build_transformed_gaussian(loc, scale, forward, inverse, slope):
    """The distribution of forward(y) for a Gaussian y. `slope` is the derivative of `inverse`."""
    base, (z, w) = stats.norm(loc, scale), np.polynomial.hermite_e.hermegauss(150)
    x, w = forward(loc + scale * z), w / w.sum()
    return SimpleNamespace(
        logpdf=lambda x: base.logpdf(inverse(x)) + np.log(slope(x)),
        cdf=lambda x: base.cdf(inverse(x)),
        mean=lambda: w @ x,
        var=lambda: w @ (x - w @ x) ** 2,
        entropy=lambda: base.entropy() - w @ np.log(slope(x)),
    )


def build_conway(rate, decay, count=400):
    k = np.arange(count)
    masses = special.softmax(k * np.log(rate) - decay * special.gammaln(k + 1))
    return stats.rv_discrete(values=(k[masses > 0], masses[masses > 0]))


def build_zipf(exponent):
    base, counts = stats.zipf(exponent), np.arange(1, 10**6)
    return SimpleNamespace(
        logpmf=base.logpmf,
        cdf=base.cdf,
        mean=base.mean,
        var=base.var,
        entropy=lambda: special.entr(base.pmf(counts)).sum(),
    )


def build_lkj(concentration):
    """The LKJ of size 3, in which two correlations and a partial one are independent Betas."""
    outer, inner = (stats.beta(a, a, -1, 2) for a in (concentration + 0.5, concentration))
    # The third correlation is the partial one times √((1 − a²)(1 − b²)), plus ab.
    mean_log_jacobian = np.log(4) + 2 * (
        special.digamma(concentration + 0.5) - special.digamma(2 * concentration + 1)
    )

    def compute_logpdf(x):
        a, b = x[:, 1, 0], x[:, 2, 0]
        jacobian = np.sqrt((1 - a**2) * (1 - b**2))
        partial = (x[:, 2, 1] - a * b) / jacobian
        return outer.logpdf(a) + outer.logpdf(b) + inner.logpdf(partial) - np.log(jacobian)

    # Each entry off the diagonal is correlated only with its transpose.
    pairs = np.einsum("ik,jl->ijkl", np.eye(3), np.eye(3)) * (1 - np.eye(3))
    return SimpleNamespace(
        logpdf=compute_logpdf,
        mean=lambda: np.eye(3),
        var=lambda: outer.var() * (1 - np.eye(3)),
        cov=lambda: outer.var() * (pairs + pairs.mT),
        entropy=lambda: 2 * outer.entropy() + inner.entropy() + mean_log_jacobian,
    )


def build_matrix_normal(loc, rows, columns):
    base, covariance = stats.matrix_normal(loc, rows, columns), np.kron(rows, columns)
    return SimpleNamespace(
        logpdf=base.logpdf,
        entropy=base.entropy,
        mean=lambda: loc,
        var=lambda: np.diag(covariance).reshape(loc.shape),
        cov=lambda: covariance.reshape(loc.shape * 2),
    )


def build_tweedie(loc, dispersion, power, count=200):
    """A mixture over the Poisson count of Gamma distributions, and an atom at 0."""
    rate, shape = loc ** (2 - power) / ((2 - power) * dispersion), (2 - power) / (power - 1)
    counts = np.arange(1, count).reshape(-1, 1)
    log_weights = stats.poisson.logpmf(counts, rate)
    parts = stats.gamma(counts * shape, scale=loc / (rate * shape))

    def compute_logpdf(x):
        positive = special.logsumexp(log_weights + parts.logpdf(np.where(x > 0, x, 1)), 0)
        return np.where(x > 0, positive, -rate)

    def compute_entropy():
        def compute_term(log_x):
            log_p = compute_logpdf(np.exp(log_x)).item()
            return -np.exp(log_p + log_x) * log_p

        return rate * np.exp(-rate) + integrate.quad(compute_term, -60, 6, epsabs=1e-13)[0]

    return SimpleNamespace(
        logpdf=compute_logpdf,
        cdf=lambda x: np.exp(-rate) + (np.exp(log_weights) * parts.cdf(x)).sum(0),
        mean=lambda: loc,
        var=lambda: dispersion * loc**power,
        entropy=compute_entropy,
    )


def draw_tweedie(rng, loc, dispersion, power, size=None):
    rate, shape = loc ** (2 - power) / ((2 - power) * dispersion), (2 - power) / (power - 1)
    return rng.gamma(rng.poisson(rate, size) * shape, loc / (rate * shape))


def build_stick_breaking(a, b):
    sticks = stats.beta(a, b)

    def compute_logpdf(x):
        rest = np.cumsum(x[:, ::-1], 1)[:, :0:-1]
        return (sticks.logpdf(x[:, :-1] / rest) - np.log(rest)).sum(1)

    def compute_moment(powers):
        later = np.cumsum(powers[::-1])[-2::-1]
        return np.exp((special.betaln(a + powers[:-1], b + later) - special.betaln(a, b)).sum())

    units = np.eye(len(a) + 1)
    mean = np.array([compute_moment(unit) for unit in units])
    log_rests = np.cumsum(special.digamma(b) - special.digamma(np.add(a, b)))[:-1]
    return SimpleNamespace(
        logpdf=compute_logpdf,
        mean=mean,
        cov=np.array([[compute_moment(i + j) for i in units] for j in units])
        - np.outer(mean, mean),
        entropy=lambda: sticks.entropy().sum() + log_rests.sum(),
    )


def build_von_mises_fisher(direction, kappa):
    base, size = stats.vonmises_fisher(direction, kappa), len(direction)
    length = special.ive(size / 2, kappa) / special.ive(size / 2 - 1, kappa)
    axial_variance = 1 - size * length / kappa - length**2
    return SimpleNamespace(
        logpdf=lambda x: base.logpdf(x / np.linalg.norm(x, axis=1, keepdims=True)),
        entropy=base.entropy,
        mean=length * base.mu,
        cov=length / kappa * np.eye(size) + axial_variance * np.outer(base.mu, base.mu),
    )


def build_complex_gaussian(loc, covariance, pseudo):
    total, difference = np.atleast_2d(covariance + pseudo, covariance - pseudo)
    parts = np.block([[total.real, -difference.imag], [total.imag, difference.real]]) / 2
    base = stats.multivariate_normal(np.r_[np.real(loc), np.imag(loc)], parts)
    return SimpleNamespace(
        logpdf=lambda x: base.logpdf(np.c_[x.real, x.imag]),
        entropy=base.entropy,
        mean=loc,
        cov=covariance,
        var=lambda: np.diag(np.atleast_2d(covariance)).real.reshape(np.shape(loc)),
    )


def compute_inverse_wishart_entropy(df, scale):
    """From the Wishart's, through the Jacobian of the inverse."""
    size, inverse = len(scale), np.linalg.inv(scale)
    shapes = (df - np.arange(size)) / 2
    log_det = special.digamma(shapes).sum() + np.linalg.slogdet(2 * inverse)[1]
    return stats.wishart(df, inverse).entropy() - (size + 1) * log_det, -log_det


def build_matrix_distribution(base, entropy):
    return SimpleNamespace(
        logpdf=lambda x: base.logpdf(np.moveaxis(x, 0, -1)),
        entropy=lambda: entropy,
        mean=base.mean,
        var=base.var,
    )


def build_normal_inverse_wishart(loc, kappa, df, scale):
    base, (entropy, log_det) = (
        stats.invwishart(df, scale),
        compute_inverse_wishart_entropy(df, scale),
    )

    def compute_logpdf(x):
        means = [stats.multivariate_normal(loc, row[1:] / kappa).logpdf(row[0]) for row in x]
        return base.logpdf(np.moveaxis(x[:, 1:], 0, -1)) + means

    return SimpleNamespace(
        logpdf=compute_logpdf,
        entropy=lambda: entropy + (len(loc) * np.log(2 * np.pi * np.e / kappa) + log_det) / 2,
        mean=np.vstack([loc, base.mean()]),
        var=lambda: np.vstack([np.diag(base.mean()) / kappa, base.var()]),
    )


def build_normal_wishart(loc, kappa, df, scale):
    base, size, inverse = stats.wishart(df, scale), len(loc), np.linalg.inv(scale)
    log_det = compute_inverse_wishart_entropy(df, inverse)[1]

    def compute_logpdf(x):
        gaussians = [stats.multivariate_normal(loc, np.linalg.inv(kappa * row[1:])) for row in x]
        means = [gaussian.logpdf(row[0]) for gaussian, row in zip(gaussians, x, strict=True)]
        return base.logpdf(np.moveaxis(x[:, 1:], 0, -1)) + means

    return SimpleNamespace(
        logpdf=compute_logpdf,
        entropy=lambda: base.entropy() + (size * np.log(2 * np.pi * np.e / kappa) + log_det) / 2,
        mean=np.vstack([loc, base.mean()]),
        var=lambda: np.vstack([np.diag(inverse) / (kappa * (df - size - 1)), base.var()]),
    )


def build_normal_gamma(loc, kappa, shape, rate):
    base, log_variance = stats.gamma(shape, scale=1 / rate), np.log(rate) - special.digamma(shape)
    return SimpleNamespace(
        logpdf=lambda x: (
            base.logpdf(x[:, 1]) + stats.norm(loc, (kappa * x[:, 1]) ** -0.5).logpdf(x[:, 0])
        ),
        entropy=lambda: base.entropy() + (np.log(2 * np.pi * np.e / kappa) + log_variance) / 2,
        mean=np.array([loc, base.mean()]),
        cov=np.diag([rate / (kappa * (shape - 1)), base.var()]),
    )


def build_normal_inverse_gamma(loc, kappa, shape, rate):
    base = stats.normal_inverse_gamma(loc, kappa, shape, rate)
    log_variance = np.log(rate) - special.digamma(shape)
    gaussian = (np.log(2 * np.pi * np.e / kappa) + log_variance) / 2
    return SimpleNamespace(
        logpdf=lambda x: base.logpdf(*x.T),
        entropy=lambda: stats.invgamma(shape, scale=rate).entropy() + gaussian,
        mean=np.array(base.mean()),
        cov=np.diag(base.var()),
    )
