"""One distribution from each family with its SciPy reference, and families without hints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import special, stats

import expfam_jax as ef
from tests import oracles


class Case(NamedTuple):
    family: ef.Family
    params: dict
    oracle: object

    def create_distribution(self, dtype=np.float64):
        def cast_value(value):
            return np.asarray(value, np.result_type(dtype, 1j) if np.iscomplexobj(value) else dtype)

        return self.family(**{name: cast_value(value) for name, value in self.params.items()})


PROBS = [0.1, 0.25, 0.05, 0.32, 0.2, 0.08]
LOC, COVARIANCE = [1.0, -2.0], [[2.0, 0.6], [0.6, 0.5]]
SCALE = np.array([[2.0, 0.6, 0.1], [0.6, 0.5, -0.2], [0.1, -0.2, 1.5]])
HERMITIAN, DIRECTION = np.array([[2, 0.5 - 0.7j], [0.5 + 0.7j, 1]]), [0.1, -0.7, 0.5, 0.4, 0.3]
MATRIX_LOC = np.array([[1.0, -2.0, 0.5], [3.0, 0.25, -1.0]])
STICKS = np.array([2.0, 1.5, 6.0]), np.array([7.0, 4.0, 2.5])


def create_case(name, oracle, **params):
    return {name: Case(getattr(ef, name), params, oracle)}


CASES = {
    "Bernoulli": Case(ef.Bernoulli, {"probs": 0.7}, stats.bernoulli(0.7)),
    "Binomial": Case(ef.Binomial.given(total_count=12), {"probs": 0.8}, stats.binom(12, 0.8)),
    "Categorical": Case(
        ef.Categorical, {"probs": PROBS}, stats.rv_discrete(values=(range(6), PROBS))
    ),
    "Poisson": Case(ef.Poisson, {"rate": 13.5}, stats.poisson(13.5)),
    "Exponential": Case(ef.Exponential, {"rate": 0.4}, stats.expon(scale=2.5)),
    "Normal": Case(ef.Normal, {"loc": -3.0, "scale": 1.5}, stats.norm(-3, 1.5)),
    "Gamma": Case(ef.Gamma, {"concentration": 2.5, "rate": 4.0}, stats.gamma(2.5, scale=0.25)),
    "Beta": Case(ef.Beta, {"concentration1": 1.5, "concentration0": 14.0}, stats.beta(1.5, 14)),
    "Dirichlet": Case(
        ef.Dirichlet, {"concentration": [2, 1.5, 30, 1, 3]}, stats.dirichlet([2, 1.5, 30, 1, 3])
    ),
    "MultivariateNormal": Case(
        ef.MultivariateNormal,
        {"loc": LOC, "covariance_matrix": COVARIANCE},
        stats.multivariate_normal(LOC, COVARIANCE),
    ),
    "Multinomial": Case(
        ef.Multinomial.given(total_count=9), {"probs": PROBS}, stats.multinomial(9, PROBS)
    ),
    "Levy": Case(ef.Levy.given(loc=-1.0), {"scale": 0.7}, stats.levy(-1, 0.7)),
    **create_case("Geometric", stats.geom(0.2, loc=-1), probs=0.2),
    **create_case("NegativeBinomial", stats.nbinom(2.5, 2.5 / 8.5), loc=6.0, concentration=2.5),
    **create_case("Logarithmic", stats.logser(0.8), probs=0.8),
    **create_case("Zipf", oracles.build_zipf(4.5), exponent=4.5),
    "LKJ": Case(ef.LKJ.given(dimension=3), {"concentration": 2.5}, oracles.build_lkj(2.5)),
    **create_case(
        "MatrixNormal",
        oracles.build_matrix_normal(MATRIX_LOC, COVARIANCE, SCALE / 2),
        loc=MATRIX_LOC,
        row_covariance=COVARIANCE,
        column_covariance=SCALE / 2,
    ),
    **create_case("ConwayMaxwellPoisson", oracles.build_conway(3.0, 0.7), rate=3.0, decay=0.7),
    **create_case("InverseGamma", stats.invgamma(6.5, scale=3), concentration=6.5, rate=3.0),
    **create_case("ChiSquared", stats.chi2(3.5), df=3.5),
    **create_case("Chi", stats.chi(2.5), df=2.5),
    **create_case("Rayleigh", stats.rayleigh(scale=1.5), scale=1.5),
    **create_case("Maxwell", stats.maxwell(scale=0.5), scale=0.5),
    **create_case("HalfNormal", stats.halfnorm(scale=3), scale=3.0),
    **create_case("Nakagami", stats.nakagami(1.5, scale=2), concentration=1.5, spread=4.0),
    **create_case("Weibull", stats.weibull_min(1.75, scale=3), scale=3.0, concentration=1.75),
    **create_case("Gumbel", stats.gumbel_r(1.5, 0.75), loc=1.5, scale=0.75),
    **create_case("LogLogistic", stats.fisk(5.5, scale=2), scale=2.0, concentration=5.5),
    **create_case(
        "Tweedie", oracles.build_tweedie(2.0, 1.25, 1.375), loc=2.0, dispersion=1.25, power=1.375
    ),
    **create_case("Pareto", stats.pareto(5.5, scale=2), scale=2.0, alpha=5.5),
    **create_case("LogNormal", stats.lognorm(0.5, scale=np.e), loc=1.0, scale=0.5),
    **create_case(
        "SoftplusNormal",
        oracles.build_transformed_gaussian(
            0.5,
            1.25,
            lambda y: np.logaddexp(0, y),
            lambda x: np.log(np.expm1(x)),
            lambda x: -1 / np.expm1(-x),
        ),
        loc=0.5,
        scale=1.25,
    ),
    **create_case(
        "LogitNormal",
        oracles.build_transformed_gaussian(
            -0.5, 0.75, special.expit, special.logit, lambda x: 1 / (x - x * x)
        ),
        loc=-0.5,
        scale=0.75,
    ),
    **create_case("InverseGaussian", stats.invgauss(2 / 5, scale=5), loc=2.0, concentration=5.0),
    **create_case(
        "GeneralizedInverseGaussian",
        stats.geninvgauss(0.75, 2, scale=2),
        order=0.75,
        rate=0.5,
        inverse_rate=2.0,
    ),
    **create_case("BetaPrime", stats.betaprime(2.5, 7), concentration1=2.5, concentration0=7.0),
    **create_case("BetaProportion", stats.beta(1.5, 4.5), loc=0.25, concentration=6.0),
    **create_case("Laplace", stats.laplace(-2, 0.5), loc=-2.0, scale=0.5),
    **create_case("ContinuousBernoulli", stats.truncexpon(2.5, scale=0.4), logits=-2.5),
    **create_case(
        "GeneralizedDirichlet",
        oracles.build_stick_breaking(*STICKS),
        concentration1=STICKS[0],
        concentration0=STICKS[1],
    ),
    **create_case("VonMises", stats.vonmises(2.5, 2.0), loc=2.0, concentration=2.5),
    **create_case(
        "VonMisesFisher",
        oracles.build_von_mises_fisher(DIRECTION, 4.0),
        mean_direction=DIRECTION,
        concentration=4.0,
    ),
    **create_case(
        "DiagonalNormal",
        stats.multivariate_normal([1, -2, 3], [4, 0.25, 1]),
        loc=[1, -2, 3],
        scale=[2, 0.5, 1],
    ),
    **create_case(
        "IsotropicNormal",
        stats.multivariate_normal([1, -2, 3, 0.5], 2.25),
        loc=[1, -2, 3, 0.5],
        scale=1.5,
    ),
    **create_case(
        "ComplexNormal",
        oracles.build_complex_gaussian(1 - 2j, 2.25, 2.25 * (0.25 + 0.5j)),
        loc=1 - 2j,
        scale=1.5,
        noncircularity=0.25 + 0.5j,
    ),
    **create_case(
        "ComplexMultivariateNormal",
        oracles.build_complex_gaussian([1j, 2 - 1j], HERMITIAN, 0),
        loc=[1j, 2 - 1j],
        covariance_matrix=HERMITIAN,
    ),
    **create_case(
        "Wishart",
        oracles.build_matrix_distribution(
            stats.wishart(7.5, SCALE), stats.wishart(7.5, SCALE).entropy()
        ),
        concentration=7.5,
        scale_matrix=SCALE,
    ),
    **create_case(
        "InverseWishart",
        oracles.build_matrix_distribution(
            stats.invwishart(12.5, COVARIANCE),
            oracles.compute_inverse_wishart_entropy(12.5, COVARIANCE)[0],
        ),
        concentration=12.5,
        scale_matrix=COVARIANCE,
    ),
    **create_case(
        "NormalInverseGamma",
        oracles.build_normal_inverse_gamma(1.0, 2.0, 6.5, 3.0),
        loc=1.0,
        mean_concentration=2.0,
        concentration=6.5,
        rate=3.0,
    ),
    **create_case(
        "NormalGamma",
        oracles.build_normal_gamma(1.0, 2.0, 6.5, 3.0),
        loc=1.0,
        mean_concentration=2.0,
        concentration=6.5,
        rate=3.0,
    ),
    **create_case(
        "NormalWishart",
        oracles.build_normal_wishart(LOC, 2.0, 12.5, COVARIANCE),
        loc=LOC,
        mean_concentration=2.0,
        concentration=12.5,
        scale_matrix=COVARIANCE,
    ),
    **create_case(
        "NormalInverseWishart",
        oracles.build_normal_inverse_wishart(LOC, 2.0, 12.5, COVARIANCE),
        loc=LOC,
        mean_concentration=2.0,
        concentration=12.5,
        scale_matrix=COVARIANCE,
    ),
}

Rayleigh = ef.Family(lambda eta: -jnp.log(-2 * eta), lambda x: x**2, jnp.log, ef.support.positive)
PlainGamma = ef.Family(
    lambda eta: gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
    lambda x: (jnp.log(x), x),
    support=ef.support.positive,
)
PlainBeta = ef.Family(
    lambda eta: gammaln(eta).sum() - gammaln(eta.sum()),
    lambda x: jnp.stack([jnp.log(x), jnp.log1p(-x)]),
    lambda x: -jnp.log(x) - jnp.log1p(-x),
    ef.support.unit_interval,
)
PlainNormal = ef.Family(
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - 0.5 * jnp.log(-2 * eta[1]),
    lambda x: (x, x**2),
    lambda x: -0.5 * jnp.log(2 * jnp.pi),
)
PlainPoisson = ef.Family(jnp.exp, lambda x: x, lambda x: -gammaln(x + 1), ef.support.counts)
PlainDie = ef.Family(
    jax.nn.logsumexp, lambda x: jax.nn.one_hot(x, 6), support=ef.support.finite(np.arange(6))
)
PlainDirichlet = ef.Family(
    lambda eta: gammaln(eta + 1).sum() - gammaln((eta + 1).sum()),
    jnp.log,
    support=ef.support.simplex,
)
PlainGaussian = ef.Family(
    lambda eta: (
        -eta[0] @ jnp.linalg.solve(eta[1], eta[0]) / 4
        - jnp.log(jnp.linalg.det(-eta[1] / jnp.pi)) / 2
    ),
    lambda x: (x, jnp.outer(x, x)),
    support=ef.support.real_vector,
)
