"""The Laplace approximation: a Gaussian at the posterior's mode, with its curvature."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.chunking import map_in_chunks
from ..backend.event_ndims import Matrices, get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.precision import FLOAT32, get_result_dtype, jit_in_float64
from ..backend.readback import has_nan, is_readable
from ..backend.trees import Tree, concatenate_leaves, fill_nan_unless, pytree, select_tree
from ..core.bound_distribution import (
    BoundDistribution,
    compute_full_natural,
    compute_standardized_natural,
    is_valid,
)
from ..core.bound_family import BoundFamily
from ..data.dataset import Dataset
from ..derived import cumulative
from ..derived.cancellation import discard_inaccurate
from ..derived.density import compute_log_prob
from ..derived.geometry import compute_natural_log_jacobian
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..domains.array_supports import Sphere
from ..domains.matrix_symmetries import FACTOR
from ..domains.symmetries import Standardization, Values
from ..estimation import estimates, uncertainty
from ..estimation.fitting import fit_family
from ..estimation.ragged import RaggedFit
from ..families.multivariate_normal import MultivariateNormal
from ..families.normal import Normal
from ..inputs.labels import AxisLabels
from ..inputs.messages import describe_given
from ..numerics import linalg, random
from ..numerics.elementary import LOG_ZERO
from ..numerics.special import logsumexp
from ..numerics.tail_probabilities import Tail
from ..priors.conjugate import NaturalPrior
from ..priors.prior import Prior
from ..solver.likelihood import SummaryLikelihood
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult, solve_likelihood
from ..solver.status import FitWarning, Status, read_failures, warn_about_failures
from .base import ROUNDING_ADVICE, Posterior, measure_summary_rounding
from .compound import Compound, Moment
from .expectations import Expectations, ExpectedTerms
from .predictive import Predictive

# The number of Gauss-Hermite nodes per axis in 1, 2 and 3 dimensions, and of draws in more.
_HERMITE_COUNTS, _DRAW_COUNT = (64, 32, 10), 1024


def compute_posterior(family: Family, data: Dataset, prior: object) -> Posterior:
    """Fit the mode under the user's `prior`, and approximate the posterior there."""
    _check_smooth(family._bound)
    fit = fit_family(family, data, prior, SolverOptions())
    dist, loadings, log_evidence, is_shifted = fit._compute_from_solution(_approximate_posterior)
    status = fit.status
    if loadings.dtype == FLOAT32:
        status = estimates.flag_rounding(status, is_shifted)
        if (failures := read_failures(status)) and is_readable(is_shifted) and is_shifted.any():
            warn_about_failures(failures, ROUNDING_ADVICE)
    if is_readable(loadings) and has_nan(loadings):
        has_failed = np.isnan(loadings).any((-2, -1))
        message = (
            f"{has_failed.sum()} of {has_failed.size} posteriors have no mode inside the "
            "parameters' range, or have one at a breakpoint of a Laplace prior, so their Laplace "
            "approximation is NaN. See `status`."
        )
        warnings.warn(message, FitWarning, stacklevel=3)
    labels = fit.dist._axis_labels
    dist = dist._with_labels(labels and AxisLabels(labels.batch).to_canonical())
    fields = fit.family, dist, status, fit, fit._group_labels, fit._axis_labels
    return LaplacePosterior(*fields, log_evidence, loadings)


def _check_smooth(family: BoundFamily) -> None:
    if name := family.nonsmooth_parameter:
        raise ValueError(f"The likelihood is not smooth in {name}. Fix it with given({name}=...).")
    for name, domain in family.free_domains.items():
        if isinstance(domain, Sphere):
            raise ValueError(
                f"A Gaussian cannot describe a direction. Fix it with given({name}=...)."
            )


def _list_values(family: BoundFamily, values: Values) -> list[Tree]:
    return [values[name] for name in family.free_names]


def _find_independent_indices(family: BoundFamily, values: Values) -> np.ndarray:
    """The indices, among the flattened parameters, of the entries that determine all the others."""
    if not family.spec.has_named_parameters:
        return np.arange(len(concatenate_leaves(values)))

    def get_mask(name: str) -> Array:
        increasing = jnp.arange(float(values[name].size)).reshape(values[name].shape)
        return family.get_domain(name).get_independent_mask(increasing)

    with jax.ensure_compile_time_eval():
        return np.flatnonzero(concatenate_leaves([get_mask(name) for name in family.free_names]))


def _compute_log_prior(prior: Prior, dist: BoundDistribution) -> Array:
    """The log-density of `prior` over the named parameters of `dist`."""
    log_jacobian = compute_natural_log_jacobian(dist) if prior.uses_natural else 0.0
    return prior.compute_log_density(dist.family, dist.values) + log_jacobian


class _Gaussian(NamedTuple):
    factor: Array  # The Cholesky factor of the covariance of the independent entries.
    loadings: Array  # The change in every entry, per standard normal coordinate.
    log_evidence: Array


def _fit_gaussian(result: SolverResult, prior: Prior) -> _Gaussian:
    family, values = result.problem.family, result.compute_params()
    covariance = uncertainty.compute_covariance(result)
    indices = _find_independent_indices(family, values)
    factor = linalg.compute_cholesky(covariance[np.ix_(indices, indices)])
    log_evidence = result.problem.compute_log_likelihood(result.values)
    log_evidence += _compute_log_prior(prior, BoundDistribution(family, values))
    log_evidence += linalg.compute_triangular_log_det(factor)
    log_evidence += len(indices) / 2 * math.log(2 * math.pi)
    gaussian = _Gaussian(factor, linalg.solve_lower(factor, covariance[indices]).T, log_evidence)
    return fill_nan_unless(result.status == Status.CONVERGED, gaussian)


def _approximate_posterior(result: SolverResult) -> tuple[Distribution, Array, Array, Array]:
    """The Gaussian, the loadings, the log evidence, and whether float32 would shift the mode."""
    problem, values = result.problem, result.compute_params()
    family, prior = problem.family, problem.prior
    assert isinstance(prior, Prior)
    factor, loadings, log_evidence = _fit_gaussian(result, prior)
    if isinstance(prior.joint, NaturalPrior):
        # That prior's own normalizer is approximated in the same way.
        empty = jax.lax.stop_gradient(problem.summary._replace(weight=jnp.zeros(())))
        mode = solve_likelihood(family, SummaryLikelihood(empty), prior, options=SolverOptions())
        log_evidence -= _fit_gaussian(mode, prior).log_evidence
    magnitude = problem.divisor * problem.evaluate_objective(result.point)[1]
    magnitude += measure_summary_rounding(family, problem.summary)
    magnitude += prior.measure_terms(family, values)
    loc = concatenate_leaves(_list_values(family, values))[
        _find_independent_indices(family, values)
    ]
    shift = linalg.solve_lower(factor, estimates.compute_float32_error(loc))
    if len(loc) == 1:
        dist = Distribution(Normal, {"loc": loc[0], "scale": factor[0, 0]})
    else:
        gaussian = MultivariateNormal._with_event_size(len(loc), "")
        dist = Distribution(gaussian, {"loc": loc, FACTOR: factor})
    is_shifted = shift @ shift > estimates.MAX_POSTERIOR_SHIFT**2
    return dist, loadings, discard_inaccurate(log_evidence, magnitude), is_shifted


@pytree
class LaplacePosterior(Posterior):
    _loadings: Matrices

    @override
    def _create_predictive(self, family: Family) -> Predictive:
        assert self.fit is not None and self.fit.prior is not None
        mode = BoundDistribution(family._bound, self.fit.dist._values)
        # Indexing gives the rows of every group one length.
        summary = (self.fit[...] if isinstance(self.fit, RaggedFit) else self.fit)._summary
        return LaplacePredictive(family, mode, self._loadings, self.fit.prior, summary)

    @override
    def _create_expectations(self) -> Expectations:
        return LaplaceExpectations(self.family, self.predictive()._prepare_log_prob())

    @override
    def compute_kl_divergence(self, prior: Tree) -> Array:
        raise ValueError(
            "The divergence from the prior needs an exact posterior. Under the Laplace "
            "approximation, log_evidence approximates the evidence lower bound."
        )


@functools.cache
def _create_gaussian_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log-weights for a standard Gaussian: Gauss-Hermite, or else antithetic draws."""
    if size > len(_HERMITE_COUNTS):
        half = np.random.default_rng(0).normal(size=(_DRAW_COUNT // 2, size))
        return np.vstack([half, -half]) / np.sqrt(np.mean(half**2, 0)), np.zeros(_DRAW_COUNT)
    roots, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_COUNTS[size - 1])
    index = np.indices([len(roots)] * size).reshape(size, -1).T
    return roots[index], np.log(weights[index]).sum(1)


@pytree
class LaplacePredictive(Predictive):
    """A mixture over the nodes of the Gaussian that are valid and that the prior allows."""

    mode: BoundDistribution
    loadings: Matrices
    prior: Prior
    # Only the moments read this, since the likelihood's tails decide whether they exist.
    summary: Tree

    @override
    def _get_chunk_size(self, is_integral: bool) -> int | None:
        return get_tuning().nested_integral_count if is_integral else get_tuning().integral_count

    @override
    def _get_result_dtype(self, *x: Array) -> np.dtype:
        return get_result_dtype(self.mode, *x)

    @override
    def _prepare_log_prob(self) -> Predictive:
        return dataclasses.replace(self, summary=None)

    @override
    def _draw_distributions(self, key: Array, shape: Shape) -> Distribution:
        values = _draw_nodes(self._prepare_log_prob(), key, shape=shape, dtype=self.loadings.dtype)
        return Distribution(self.family, values)

    def _compute_components(self) -> tuple[Values, Array]:
        """The parameters at each node, and the normalized log-weights."""
        family, mode = self.mode.family, self.mode.values
        nodes, log_weights = _create_gaussian_rule(self.loadings.shape[1])
        vector, unflatten = uncertainty.flatten_params(family, mode)

        def compute_component(z: Array) -> tuple[Values, Array]:
            dist = BoundDistribution(family, unflatten(vector + self.loadings @ z))
            safe_values = select_tree(valid := is_valid(dist), dist.values, mode)
            valid &= self.prior.compute_log_density(family, safe_values) > -jnp.inf
            return select_tree(valid, dist.values, mode), valid

        values, valid = jax.vmap(compute_component)(jnp.asarray(nodes))
        masked = jnp.where(valid, log_weights, -jnp.inf)
        return values, masked - logsumexp(masked)

    @override
    def _compute_element_log_prob(self, x: Array) -> Array:
        family, (values, log_weights) = self.mode.family, self._compute_components()
        log_probs = jax.vmap(lambda v: compute_log_prob(BoundDistribution(family, v), x))(values)
        return jax.nn.logsumexp(log_probs + log_weights)

    @override
    def _create_typical_distribution(self) -> BoundDistribution:
        values = fill_nan_unless(jnp.isfinite(self.loadings).all(), self.mode.values)
        return BoundDistribution(self.mode.family, values)

    @override
    def _compute_interior_tail(self, x: Array) -> Tail:
        family, (values, log_weights) = self.mode.family, self._compute_components()

        def compute_log_tails(values: Values) -> Array:
            return jnp.stack(cumulative.compute_tails(BoundDistribution(family, values), x).logs)

        logs = jax.vmap(compute_log_tails, out_axes=1)(values) + log_weights
        return cumulative.select_tail(*logsumexp(jnp.maximum(logs, LOG_ZERO)))

    @override
    def _compute_element_mean(self) -> Array:
        mean = self._create_compound().compute_mean()
        return fill_nan_unless(jnp.isfinite(self.loadings).all(), mean)

    @override
    def _compute_element_variance(self) -> Array:
        variance = self._create_compound().compute_variance()
        return fill_nan_unless(jnp.isfinite(self.loadings).all(), variance)

    def _create_compound(self) -> Compound:
        family, (values, log_weights) = self.mode.family, self._compute_components()

        def average_moment(moment: Moment) -> Array:
            moments = jax.vmap(lambda v: moment(BoundDistribution(family, v)))(values)
            return jnp.tensordot(jnp.exp(log_weights), moments, 1)

        def create_dist(listed: list[Tree]) -> BoundDistribution:
            return BoundDistribution(family, dict(zip(family.free_names, listed, strict=True)))

        def compute_log_density(listed: list[Tree]) -> Array:
            log_prior = _compute_log_prior(self.prior, dist := create_dist(listed))
            return estimates.evaluate_log_likelihood(family, self.summary, dist) + log_prior

        center = _list_values(family, self.mode.values)
        spread = jnp.linalg.norm(self.loadings, axis=1)
        return Compound(average_moment, create_dist, compute_log_density, center, spread)


@pytree
class LaplaceExpectations(Expectations):
    """Averages over the nodes of the predictive mixture."""

    mixture: Tree  # A `LaplacePredictive`.

    @override
    def get_chunk_size(self) -> int | None:
        return get_tuning().integral_count

    def _average_nodes(self, function: Callable[[BoundDistribution], Tree]) -> Tree:
        values, log_weights = self.mixture._compute_components()

        def weight_node(values: Values, weight: Array) -> Tree:
            terms = function(BoundDistribution(self.family._bound, values))
            return jax.tree.map(lambda term: weight * jnp.where(weight == 0, 0.0, term), terms)

        weighted = jax.vmap(weight_node)(values, jnp.exp(log_weights))
        return jax.tree.map(lambda terms: terms.sum(0), weighted)

    @override
    def compute_element_terms(self) -> ExpectedTerms:
        family, spec = self.family._bound, self.family.spec
        spec.require_exponential_family()
        if names := family.free_shape_names:
            raise ValueError(
                f"T depends on {' and '.join(names)}, so E[η] and E[A] do not describe the "
                f"likelihood. Use {describe_given(names)}, or pass the observations themselves."
            )
        center = None
        if spec.symmetry.center and not (spec.is_truncated or spec.variant.zero_modifier):
            values = family.fixed_params | self.mixture.mode.values
            center = jax.lax.stop_gradient(values[spec.symmetry.center])

        def compute_terms(dist: BoundDistribution) -> Tree:
            eta = compute_full_natural(dist)
            if center is not None:
                eta = compute_standardized_natural(Standardization(center), dist)
            return family.add_offset(eta), -family.compute_log_partition(eta)

        coefficients, constant = self._average_nodes(compute_terms)
        return ExpectedTerms(coefficients, constant, center)

    @override
    def evaluate_rows(self, x: Array) -> Array:
        def evaluate_element(expectations: LaplaceExpectations, x: Array) -> Array:
            return expectations._average_nodes(lambda dist: compute_log_prob(dist, x.astype(float)))

        ndims = [*self._get_event_ndims(), len(self.family._bound.event_shape)]
        return map_in_chunks(evaluate_element, (self, x), ndims, self.get_chunk_size())


@jit_in_float64
def _draw_nodes(predictive: LaplacePredictive, key: Array, *, shape: Shape) -> Values:
    def draw_element(predictive: LaplacePredictive, u: Array) -> Values:
        values, log_weights = predictive._compute_components()
        cdf = jnp.cumsum(jnp.exp(log_weights))
        index = jnp.searchsorted(cdf, u * cdf[-1])
        return fill_nan_unless(cdf[-1] > 0, jax.tree.map(lambda leaf: leaf[index], values))

    u = random.draw_uniform(random.create_seeds(key, shape + predictive.batch_shape))
    ndims = [*get_event_ndims(predictive, predictive.family._bound), 0]
    chunk_size = None if shape else get_tuning().integral_count
    return map_in_chunks(draw_element, (predictive, u), ndims, chunk_size)
