"""Exponential families from A, T and h alone: batched, differentiable estimation on JAX."""

from . import optim, plot, support, symmetry, testing
from .backend.compilation_cache import enable_compilation_cache
from .bayes.posterior import Posterior, posterior
from .distributions.base import Independent
from .distributions.censored import Censored
from .distributions.distribution import Distribution
from .distributions.divergences import cross_entropy, kl_divergence
from .distributions.family import Family
from .distributions.product import product
from .distributions.sites import Site
from .estimation.fitting import fit
from .estimation.quantities import Quantity
from .estimation.results import Fit
from .estimation.significance import Test
from .estimation.summaries import Summary
from .estimation.summarizing import summarize
from .families.categorical import Bernoulli, Binomial, Categorical, Multinomial
from .families.chi import Chi, ChiSquared, HalfNormal, Levy, Maxwell, Nakagami, Rayleigh
from .families.counts import ConwayMaxwellPoisson, Geometric, Logarithmic, NegativeBinomial, Poisson
from .families.dirichlet import (
    Beta,
    BetaPrime,
    BetaProportion,
    ContinuousBernoulli,
    Dirichlet,
    GeneralizedDirichlet,
)
from .families.gamma import Exponential, Gamma, InverseGamma, Pareto, Weibull
from .families.gumbel import Gumbel
from .families.inverse_gaussian import GeneralizedInverseGaussian, InverseGaussian
from .families.laplace import Laplace
from .families.lkj import LKJ
from .families.log_logistic import LogLogistic
from .families.matrix_normal import MatrixNormal
from .families.multivariate_normal import (
    ComplexMultivariateNormal,
    ComplexNormal,
    MultivariateNormal,
)
from .families.normal import (
    DiagonalNormal,
    IsotropicNormal,
    LogitNormal,
    LogNormal,
    Normal,
    SoftplusNormal,
)
from .families.normal_wishart import (
    NormalGamma,
    NormalInverseGamma,
    NormalInverseWishart,
    NormalWishart,
)
from .families.student import MultivariateStudentT, StudentT
from .families.tweedie import Tweedie
from .families.von_mises import VonMises, VonMisesFisher
from .families.wishart import InverseWishart, Wishart
from .families.zipf import Zipf
from .models.latent.classifier import Classifier, fit_classifier
from .models.latent.distribution import Mixture
from .models.latent.fitting import em_step, fit_mixture
from .models.latent.result import MixtureFit
from .models.markov.distribution import HiddenMarkovModel
from .models.markov.fitting import fit_hmm
from .models.markov.result import HiddenMarkovFit
from .models.regression.conjugate.fitting import fit_linear_posterior
from .models.regression.conjugate.result import LinearPosterior
from .models.regression.distributional.fitting import fit_regression
from .models.regression.distributional.result import DistributionalRegression
from .models.regression.fitting import glm
from .models.regression.links import Link
from .models.regression.multiple_testing import adjust_pvalues
from .models.regression.path import fit_lasso_path
from .models.regression.path_result import LassoPath
from .models.regression.result import Regression
from .models.regression.shrinkage import ShrunkRegression, shrink_dispersion
from .models.state_space.mle.fitting import fit_state_space
from .models.state_space.mle.result import StateSpaceFit
from .models.state_space.model import LinearGaussianModel
from .numerics import special
from .priors.conjugate import ConjugatePrior, conjugate_prior
from .priors.prior import jeffreys_prior
from .solver.status import FitWarning, Status
from .storage.files import load, save
from .studies.bootstrap import bootstrap
from .studies.bootstrap_results import Bootstrap
from .studies.comparison import Comparison
from .studies.goodness import goodness_of_fit
from .studies.hypotheses import likelihood_ratio_test
from .studies.interval import Interval
from .studies.monte_carlo import monte_carlo
from .studies.ranking import Ranking, rank
from .studies.study import Study

__all__ = [
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaPrime",
    "BetaProportion",
    "Binomial",
    "Bootstrap",
    "Categorical",
    "Censored",
    "Chi",
    "ChiSquared",
    "Classifier",
    "Comparison",
    "ComplexMultivariateNormal",
    "ComplexNormal",
    "ConjugatePrior",
    "ContinuousBernoulli",
    "ConwayMaxwellPoisson",
    "DiagonalNormal",
    "Dirichlet",
    "Distribution",
    "DistributionalRegression",
    "Exponential",
    "Family",
    "Fit",
    "FitWarning",
    "Gamma",
    "GeneralizedDirichlet",
    "GeneralizedInverseGaussian",
    "Geometric",
    "Gumbel",
    "HalfNormal",
    "HiddenMarkovFit",
    "HiddenMarkovModel",
    "Independent",
    "Interval",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "IsotropicNormal",
    "Laplace",
    "LassoPath",
    "Levy",
    "LinearGaussianModel",
    "LinearPosterior",
    "Link",
    "LogLogistic",
    "LogNormal",
    "Logarithmic",
    "LogitNormal",
    "MatrixNormal",
    "Maxwell",
    "Mixture",
    "MixtureFit",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "Nakagami",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "NormalWishart",
    "Pareto",
    "Poisson",
    "Posterior",
    "Quantity",
    "Ranking",
    "Rayleigh",
    "Regression",
    "ShrunkRegression",
    "Site",
    "SoftplusNormal",
    "StateSpaceFit",
    "Status",
    "StudentT",
    "Study",
    "Summary",
    "Test",
    "Tweedie",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "Wishart",
    "Zipf",
    "adjust_pvalues",
    "bootstrap",
    "conjugate_prior",
    "cross_entropy",
    "em_step",
    "enable_compilation_cache",
    "fit",
    "fit_classifier",
    "fit_hmm",
    "fit_lasso_path",
    "fit_linear_posterior",
    "fit_mixture",
    "fit_regression",
    "fit_state_space",
    "glm",
    "goodness_of_fit",
    "jeffreys_prior",
    "kl_divergence",
    "likelihood_ratio_test",
    "load",
    "monte_carlo",
    "optim",
    "plot",
    "posterior",
    "product",
    "rank",
    "save",
    "shrink_dispersion",
    "special",
    "summarize",
    "support",
    "symmetry",
    "testing",
]
