"""Priors from the catalogue that are conjugate to a family.

For such a pair, the log-likelihood of one observation is linear in the prior's own T. A pair
declares only the coefficients of that T, so the update is a sum of natural parameters.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.reductions import compute_absolute_dot, compute_dot
from ..backend.trees import Tree
from ..core.bound_distribution import BoundDistribution, compute_named_values
from ..core.bound_family import BoundFamily, as_floats
from ..core.spec import call_with_keywords
from ..derived.density import SumWithMagnitude
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..domains.symmetries import Standardization, Values
from ..families.categorical import Bernoulli, Binomial, Categorical, Multinomial
from ..families.counts import Geometric, Poisson
from ..families.dirichlet import Beta, Dirichlet
from ..families.gamma import Exponential, Gamma, InverseGamma, Pareto
from ..families.multivariate_normal import MultivariateNormal, to_gaussian_natural
from ..families.normal import DiagonalNormal, Normal
from ..families.normal_wishart import (
    NormalGamma,
    NormalInverseGamma,
    NormalInverseWishart,
    NormalWishart,
)
from ..families.wishart import InverseWishart, Wishart
from ..numerics import linalg
from ..numerics.extended import evaluate_unextended
from ..solver.likelihood import MeanStatistics
from .pair_variables import IDENTITY, PRECISION, PRECISION_MATRIX, VARIANCE, Variable


class Pair(NamedTuple):
    """A family with these free parameters, and its conjugate prior over a variable θ."""

    family: Family
    free_names: tuple[str, ...]
    prior_family: Family
    # What one observation adds to the prior's η, from the mean of T and the fixed parameters.
    increment: Callable[..., Tree]
    # E[x] is an affine function of θ raised to this power.
    power: int = 1
    # The solver's start, from the posterior's parameters, where a generic start would be slow.
    start: Callable[..., tuple[Array, ...]] | None = None
    # The function of the last free parameter that θ holds.
    variable: Variable = IDENTITY

    @property
    def is_gaussian(self) -> bool:
        return self.family in (Normal, MultivariateNormal)

    @property
    def is_reparameterized(self) -> bool:
        """Whether θ is something other than the one free parameter."""
        return len(self.free_names) > 1 or self.variable is not IDENTITY

    def to_parameters(self, theta: Array) -> Values:
        """The free parameters at θ."""
        location, last = [], theta
        if len(self.free_names) > 1:
            location, last = [theta[0]], theta[1:] if theta.ndim > 1 else theta[1]
        parts = *location, self.variable.to_parameter(last)
        return dict(zip(self.free_names, parts, strict=True))

    def from_parameters(self, values: Values) -> tuple[Array, Array | float]:
        """θ at these parameters, and the log of its Jacobian."""
        last, log_jacobian = self.variable.from_parameter(values[self.free_names[-1]])
        if len(self.free_names) == 1:
            return last, log_jacobian
        return (jnp.vstack if last.ndim else jnp.stack)([values["loc"], last]), log_jacobian


def _compute_location_increment(mean: Tree, covariance_matrix: Array) -> Tree:
    return to_gaussian_natural(mean[0], covariance_matrix)


def _get_joint_increment(mean: Tree) -> Tree:
    return mean[0], -0.5, -0.5, -mean[1] / 2


def _get_precision_increment(mean: Tree) -> Tree:
    return mean[0], -0.5, 0.5, -mean[1] / 2


def _get_dispersion_increment(mean: Tree) -> Tree:
    return 0.5, -mean[1] / 2


def _get_scale_mode(loc: Array, concentration: Array, rate: Array) -> tuple[Array, Array]:
    return loc, jnp.sqrt(rate / (concentration + 1))


def _get_matrix_mode(loc: Array, concentration: Array, scale_matrix: Array) -> Tree:
    return loc, scale_matrix / (concentration + len(loc) + 2)


def _compute_precision_mode(loc: Array, concentration: Array, scale_matrix: Array) -> Tree:
    return _get_matrix_mode(loc, concentration, linalg.invert_with_log_det(scale_matrix)[0])


_SCALE, _MATRIX = ("scale",), ("covariance_matrix",)
_LOC_SCALE, _LOC_MATRIX = ("loc", *_SCALE), ("loc", *_MATRIX)
_PAIRS = (
    Pair(Bernoulli, ("probs",), Beta, lambda m: (m, 1 - m)),
    Pair(Binomial, ("probs",), Beta, lambda m, total_count: (m, total_count - m)),
    Pair(Geometric, ("probs",), Beta, lambda m: (1.0, m), -1),
    Pair(Categorical, ("probs",), Dirichlet, lambda m: m),
    Pair(Multinomial, ("probs",), Dirichlet, lambda m: m),
    Pair(Poisson, ("rate",), Gamma, lambda m: (m, -1.0)),
    Pair(Exponential, ("rate",), Gamma, lambda m: (1.0, -m), -1),
    Pair(Pareto, ("alpha",), Gamma, lambda m: (1.0, -m)),
    Pair(Gamma, ("rate",), Gamma, lambda m, concentration: (concentration, -m[1]), -1),
    Pair(Normal, ("loc",), Normal, lambda m, scale: (m[0] / scale**2, -0.5 / scale**2)),
    Pair(Normal, _SCALE, InverseGamma, _get_dispersion_increment, variable=VARIANCE),
    Pair(Normal, _SCALE, Gamma, _get_dispersion_increment, variable=PRECISION),
    Pair(
        Normal,
        _LOC_SCALE,
        NormalInverseGamma,
        _get_joint_increment,
        start=_get_scale_mode,
        variable=VARIANCE,
    ),
    Pair(
        Normal,
        _LOC_SCALE,
        NormalGamma,
        _get_precision_increment,
        start=_get_scale_mode,
        variable=PRECISION,
    ),
    Pair(MultivariateNormal, ("loc",), MultivariateNormal, _compute_location_increment),
    Pair(MultivariateNormal, _MATRIX, InverseWishart, lambda m: (-0.5, -m[1] / 2)),
    Pair(
        MultivariateNormal, _MATRIX, Wishart, _get_dispersion_increment, variable=PRECISION_MATRIX
    ),
    Pair(
        MultivariateNormal,
        _LOC_MATRIX,
        NormalInverseWishart,
        _get_joint_increment,
        start=_get_matrix_mode,
    ),
    Pair(
        MultivariateNormal,
        _LOC_MATRIX,
        NormalWishart,
        _get_precision_increment,
        start=_compute_precision_mode,
        variable=PRECISION_MATRIX,
    ),
)


def list_pairs(family: BoundFamily) -> list[Pair]:
    """A bijector changes the likelihood by a constant, so a transformed family has its base's."""
    spec = family.spec.untransformed_spec
    pairs = (pair for pair in _PAIRS if pair.family.spec.untransformed_spec is spec)
    return [pair for pair in pairs if pair.free_names == family.free_names]


def find_pair(family: BoundFamily, prior: object) -> Pair | None:
    """The pair of `family` and the user's `prior`, if that is conjugate."""
    if not isinstance(prior, Distribution | BoundDistribution):
        return None
    return next((p for p in list_pairs(family) if prior.family.spec is p.prior_family.spec), None)


def get_pair(family: BoundFamily, prior: Distribution | BoundDistribution) -> Pair:
    pair = find_pair(family, prior)
    assert pair is not None
    return pair


def find_entry_family(family: BoundFamily) -> BoundFamily | None:
    """For a diagonal Gaussian, the Normal whose last batch axis runs along its entries."""
    if family.spec.untransformed_spec is not DiagonalNormal.spec or family.needs_rows:
        return None
    fixed_params = {n: v for n, v in family.fixed_params.items() if n in Normal.spec.parameters}
    return BoundFamily(Normal.spec, None, fixed_params)


def find_entry_pair(family: BoundFamily, prior: object) -> Pair | None:
    """The pair of each entry of a diagonal Gaussian, if `prior` is conjugate to one entry."""
    entry_family = find_entry_family(family)
    return None if entry_family is None else find_pair(entry_family, prior)


def split_entries(summary: MeanStatistics) -> MeanStatistics:
    """A diagonal Gaussian's statistics as those of a Normal, with a batch axis for the entries."""
    log_base = summary.log_base / summary.mean[0].shape[-1]
    return summary._replace(weight=summary.weight[..., None], log_base=log_base[..., None])


def shift_location(values: Values, shift: Array | float) -> Values:
    return values | {"loc": values["loc"] + shift} if "loc" in values else values


def _center_gaussian_mean(summary: MeanStatistics, origin: Array) -> Tree:
    """A Gaussian's mean of T, measured from `origin`, in the units of the data."""
    (first, second), standardization = summary.mean, summary.standardization
    offset = standardization.apply_scale(first)
    offset -= Standardization(standardization.shift).to_standard(origin)
    covariance = standardization.unstandardize_covariance(second - jnp.tensordot(first, first, 0))
    return offset, covariance + jnp.tensordot(offset, offset, 0)


def compute_update(
    family: BoundFamily, summary: MeanStatistics, prior: BoundDistribution, origin: Array
) -> tuple[Values, SumWithMagnitude]:
    """The posterior's parameters and the log evidence. A Gaussian is computed about `origin`."""
    pair = get_pair(family, prior)
    prior_family = BoundFamily(prior.family.spec, prior.family.event_size, {})
    fixed_params = {name: as_floats(value) for name, value in family.fixed_params.items()}
    prior_values = prior.family.fixed_params | compute_named_values(prior)
    if pair.is_gaussian:
        family = BoundFamily(pair.family.spec, family.event_size, {})
        prior_values, shifted = (shift_location(v, -origin) for v in (prior_values, fixed_params))
        fixed_params = {n: v for n, v in shifted.items() if n in family.spec.parameters}

    def compute_increment(mean: Tree) -> Tree:
        return as_floats(call_with_keywords(pair.increment, fixed_params, mean))

    def compute_remainder(mean: Tree) -> Array:
        """The part of the log-likelihood that is the same at every θ, and is affine in `mean`."""
        theta = prior_family.get_example()
        eta = family.to_natural(fixed_params | pair.to_parameters(theta))
        value = compute_dot(family.add_offset(eta), mean) - family.compute_log_partition(eta)
        statistic = prior_family.compute_statistic(prior_family.transform_inverse(theta)[0])
        return value - compute_dot(compute_increment(mean), statistic)

    def center_mean(summary: MeanStatistics) -> Tree:
        return _center_gaussian_mean(summary, origin) if pair.is_gaussian else summary.mean

    def compute_means(summary: MeanStatistics) -> tuple[Tree, Array]:
        mean = center_mean(summary)
        return compute_increment(mean), constant + compute_dot(slopes, mean) + summary.log_base

    mean = center_mean(summary)
    # The slopes are mostly exact zeros, whereas the remainder's terms at `mean` would cancel.
    zeros = jax.tree.map(jnp.zeros_like, mean)
    linearize = functools.partial(jax.value_and_grad(compute_remainder), zeros)
    # At the standard Gaussian, which is the example θ, float64 is exact.
    is_exact = pair.is_gaussian and not fixed_params
    constant, slopes = evaluate_unextended(linearize) if is_exact else linearize()
    increment, remainder = summary.compute_total(compute_means)
    prior_eta = prior_family.to_natural(prior_values)
    eta = jax.tree.map(jnp.add, prior_eta, increment)
    start, start_terms = prior_family.compute_log_partition_and_terms(prior_eta)
    end, end_terms = prior_family.compute_log_partition_and_terms(eta)
    magnitude = jnp.abs(constant) + compute_absolute_dot(slopes, mean) + jnp.abs(summary.log_base)
    magnitude = summary.weight * magnitude + (
        jnp.abs(start) + jnp.abs(end) + start_terms + end_terms
    )
    values = shift_location(prior_family.to_parameters(eta), origin)
    return values, SumWithMagnitude(end - start + remainder, magnitude)


def choose_origin(family: BoundFamily, summary: MeanStatistics, prior: BoundDistribution) -> Tree:
    """The location of a Gaussian posterior, about which no terms of the update cancel."""
    if not get_pair(family, prior).is_gaussian:
        return 0.0
    if "loc" not in family.free_names:
        return family.fixed_params["loc"]
    assert summary.standardization.shift is not None
    values, _ = compute_update(family, summary, prior, summary.standardization.shift)
    return lax.stop_gradient(values["loc"])
