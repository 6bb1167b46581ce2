"""Likelihood-ratio tests."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import broadcast_map
from ..backend.precision import Float64Value, jit_in_float64
from ..backend.trees import sum_terms
from ..distributions.distribution import Distribution
from ..distributions.product import get_factors
from ..estimation.results import Fit, ProductFit
from ..estimation.significance import Test, compute_tail_probability
from ..inputs.conversion import DataLike
from ..inputs.labels import AxisLabels
from ..inputs.messages import describe_index
from ..inputs.relabelling import get_alignment_labels, reorder_batch
from ..inputs.validation import find_first_failure
from ..models.regression.base import BaseRegression
from ..solver.status import Status, is_usable_status

# Fits to the same data have counts that agree to this relative tolerance, even in float32.
_COUNT_TOLERANCE = 1e-5
# The solver leaves two equal maxima of a log-likelihood within these tolerances of each other.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-6, 1e-12

type _Result = Fit | ProductFit | BaseRegression


class _Maximum(NamedTuple):
    """A maximised log-likelihood, as terms to be summed in float64."""

    terms: list[Array]
    df: Array
    observation_count: Array


class _Model(NamedTuple):
    """What a likelihood-ratio test reads from a fit or a regression."""

    maximum: _Maximum
    labels: AxisLabels  # The labels of the groups, and the names of the columns or responses.
    measures: frozenset[tuple[bool, bool]]  # Whether each factor is discrete, and has an atom.
    has_groups: bool


def _read_model(result: _Result) -> _Model:
    if isinstance(result, BaseRegression):
        # With separation or collinearity the supremum is known, and any other failure gives NaN.
        is_usable, terms = result.status != Status.NOT_CONVERGED.value, [result.log_likelihood]
        names = result._get_response_names()
        labels = AxisLabels((names,)).restrict_to_batch(result.status.shape)
        specs, has_groups = [result._get_spec()], False
    else:
        is_usable, terms = is_usable_status(result.status), result._get_log_likelihood_terms()
        factors = get_factors(result.dist)
        labels = get_alignment_labels(factors[0]) or AxisLabels()
        specs, has_groups = [factor.family.spec for factor in factors], result.groups is not None
    terms = [jnp.where(is_usable, term, jnp.nan) for term in terms]
    measures = frozenset((s.static_support.is_discrete, s.static_support.has_atom) for s in specs)
    maximum = _Maximum(terms, result.degrees_of_freedom, result.count)
    return _Model(maximum, labels, measures, has_groups)


def likelihood_ratio_test(
    null: Fit | ProductFit | BaseRegression | Distribution,
    alternative: Fit | ProductFit | BaseRegression,
    *,
    df: DataLike | None = None,
    boundary: bool = False,
) -> Test:
    """Test a model against a larger one that contains it, by Wilks's χ² approximation.

    >>> import expfam_jax as ef
    >>> test = ef.likelihood_ratio_test(ef.Poisson(2.0), ef.fit(ef.Poisson, [3, 1, 4, 1, 5, 9]))
    >>> round(float(test.pvalue), 4)
    0.0049

    Args:
        null: a maximum-likelihood fit to the same data, or a distribution in the family of
            `alternative`.
        alternative: a result of `fit`, `glm` or `fit_regression`. If only this one has `groups`,
            the test is of whether the groups differ.
        df: the degrees of freedom. The default is the difference in the numbers of parameters.
        boundary: whether the null puts one parameter on the boundary of its domain, as a Poisson
            does a NegativeBinomial's. The statistic is then an equal mixture of χ² distributions
            with df and df − 1 degrees of freedom.

    Returns:
        A `Test`, whose `statistic`, `pvalue` and `df` have the batch shape of the fits.
    """
    results = [alternative] if isinstance(null, Distribution) else [null, alternative]
    are_regressions = isinstance(null, BaseRegression) and isinstance(alternative, BaseRegression)
    if not (are_regressions or all(isinstance(result, Fit | ProductFit) for result in results)):
        raise TypeError(
            "null and alternative must be two results of ef.glm or ef.fit_regression, or two "
            "results of ef.fit. Beside a result of ef.fit, null may also be a distribution."
        )
    if any(result.has_prior or result.is_bias_reduced for result in results):
        raise ValueError(
            "A likelihood-ratio test needs maximum-likelihood fits, without a prior or "
            "bias_reduction."
        )
    if any(
        isinstance(result, BaseRegression) and result._is_quasi_likelihood for result in results
    ):
        raise ValueError(
            'With dispersion="pearson" this family has no likelihood. Use test_terms or '
            "test_contrast, which give F tests."
        )
    models = list(map(_read_model, results))
    smaller, larger = models[0], models[-1]
    if smaller.measures != larger.measures:
        raise ValueError(
            "A likelihood of counts cannot be compared with one of real numbers, nor one with a "
            "point mass at 0 with one that has none."
        )
    is_pooled = larger.has_groups and not smaller.has_groups
    maximum, full_df, count = _sum_maximum(larger.maximum, is_pooled=is_pooled)
    if isinstance(null, Distribution):
        if not isinstance(alternative, Fit):
            raise TypeError(
                "If null is a distribution, alternative cannot be the fit of a product."
            )
        null_terms, default_df = alternative._get_log_likelihood_terms(null), full_df
    else:
        ndims = [0] * (len(smaller.maximum.terms) + 2)
        aligned = reorder_batch(smaller.maximum, ndims, smaller.labels, larger.labels, "null")
        differs = jnp.abs(count - aligned.observation_count) > _COUNT_TOLERANCE * count
        if (index := find_first_failure(~differs)) is not None:
            raise ValueError(
                f"Both fits must be to the same data, but their counts "
                f"differ{describe_index(index)}."
            )
        null_terms, default_df = aligned.terms, full_df - aligned.df
    # A regression's log-likelihood has been rounded to its dtype.
    tolerance = _RELATIVE_TOLERANCE + are_regressions * float(np.finfo(count.dtype).eps)
    statistic = _compute_statistic(maximum, null_terms, tolerance=tolerance, dtype=count.dtype)
    df = jnp.broadcast_to(
        default_df if df is None else jnp.asarray(df, count.dtype), statistic.shape
    )
    is_nested = (df > 0) & (statistic >= 0) | jnp.isnan(statistic)
    if (index := find_first_failure(is_nested)) is not None:
        raise ValueError(
            "The null must be a special case of the alternative, with fewer parameters and no "
            f"higher likelihood, but is not{describe_index(index)}."
        )
    pvalue = _compute_pvalue(statistic, df, boundary=boundary)
    return Test("Likelihood-ratio test", statistic, pvalue, df)


@jit_in_float64
def _sum_maximum(maximum: _Maximum, *, is_pooled: bool) -> tuple[Float64Value, Array, Array]:
    """Sum the terms. If `is_pooled`, also sum every field over the groups that have data."""
    totals = sum_terms(maximum.terms), maximum.df, maximum.observation_count
    value, df, count = (
        jnp.where(maximum.observation_count > 0, total, 0.0).sum(0) if is_pooled else total
        for total in totals
    )
    return Float64Value(value), df, count


@jit_in_float64
def _compute_statistic(maximum: Array, null_terms: list[Array], *, tolerance: float) -> Array:
    """The statistic is negative only if that exceeds the error of the two fits."""
    gain = maximum - sum_terms(null_terms)
    is_negligible = (gain < 0) & (gain > -_ABSOLUTE_TOLERANCE - tolerance * jnp.abs(maximum))
    return 2 * jnp.where(is_negligible, 0.0, gain)


@jit_in_float64
def _compute_pvalue(statistic: Array, df: Array, *, boundary: bool) -> Array:
    # An estimate on the boundary has the null's likelihood, up to the solver's error.
    statistic = jnp.where(boundary & (statistic < _ABSOLUTE_TOLERANCE), 0.0, statistic)
    dfs = [df, df - 1] if boundary else [df]
    tails = [broadcast_map(compute_tail_probability, (statistic, df), (0, 0)) for df in dfs]
    return jnp.mean(jnp.stack(tails), 0)
