"""`shrink_dispersion`: empirical Bayes estimates of many regressions' concentrations."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.batching import index_batch
from ...backend.chunking import dispatch_in_chunks, map_in_chunks
from ...backend.event_ndims import Scalars, get_event_ndims
from ...backend.host import jit_unless_small
from ...backend.precision import Float64Value, jit_in_float64
from ...backend.readback import is_readable, read_reduction
from ...backend.trees import Tree, pytree, static_field, stop_gradient_unless
from ...domains.symmetries import Values
from ...numerics.starting_points import generate_irregular_values
from ...solver.status import Status, is_usable_status
from . import cox_reid
from .cox_reid import AdjustedLikelihood
from .data import PRECISION_WEIGHTS, RegressionData, map_designs
from .design import Design, build_design
from .dispersion_prior import GRID, DispersionPrior, fit_dispersion_prior
from .estimates import FitOutputs, Settings
from .fitting import fit_model
from .measures import FittedModel
from .planning import GlmModel
from .result import Regression

# The prior is estimated from at most this many responses, evenly spaced in the order of their
# means. Its error is then negligible beside the uncertainty of any one concentration.
_MAX_PRIOR_SAMPLE_SIZE = 2048


class _Fits(NamedTuple):
    data: RegressionData
    outputs: FitOutputs

    def map_models(
        self, function: Callable[..., Tree], others: Tree, settings: Settings, chunk_size: int
    ) -> Tree:
        """`function(fit, *others)` for each fit. `others` declare their event axes."""

        def evaluate_fit(fits: Tree, *others: Tree) -> Tree:
            center, estimate, _ = fits.outputs
            estimate = stop_gradient_unless(estimate.has_values > 0, estimate)
            fit = FittedModel(fits.data.exclude_empty_rows(), center, estimate, settings)
            return function(fit, *others)

        args = (self, *others)
        event_ndims = get_event_ndims(args, settings.response.spec)
        return map_in_chunks(evaluate_fit, args, event_ndims, chunk_size)

    def map_likelihoods(
        self,
        function: Callable[[AdjustedLikelihood, FittedModel], Tree],
        settings: Settings,
        name: str,
        point_count: int = 1,
    ) -> Tree:
        """For a `function` that evaluates the likelihood at `point_count` points at once."""
        layout, data = settings.layout, self.data
        build = functools.partial(build_design, layout=layout, rounding=0.0, penalty=None)
        design = map_designs(build, data.x, data.weights, layout)

        def evaluate_fit(fit: FittedModel, design: Design) -> Tree:
            return function(cox_reid.build_adjusted_likelihood(fit, design, name), fit)

        chunk_size = max(layout.batch_size // point_count, 1)
        return self.map_models(evaluate_fit, (design,), settings, chunk_size)


def _summarize_response(fit: FittedModel) -> tuple[Array, Array]:
    """One response's mean, and a sum that tells it from the others; 0 if its fit has no values."""
    weights, y = (jnp.asarray(array, float) for array in (fit.data.weights, fit.data.y))
    is_used = (weights > 0) & (fit.estimate.has_values > 0)
    weights, y = (jnp.where(is_used, array, 0.0) for array in jnp.broadcast_arrays(weights, y))
    total = jnp.where(is_used.any(), weights.sum(), 1.0)
    return weights @ y / total, generate_irregular_values(len(y)) @ y


def _compute_log_mean(mean: Array) -> Array:
    return jnp.where(mean > 0, jnp.log(jnp.where(mean > 0, mean, 1.0)), -jnp.inf)


class _PriorFit(NamedTuple):
    prior: Float64Value
    scale: Array
    has_data: Array
    is_converged: Array


@functools.partial(jit_in_float64, widens=False)
def _fit_prior(fits: _Fits, *, settings: Settings, name: str) -> _PriorFit:
    report = fits.outputs.report
    summaries = fits.map_models(_summarize_response, (), settings, settings.layout.batch_size)
    means, tie_breakers = (jnp.broadcast_to(part, report.status.shape) for part in summaries)
    is_informative = (means > 0) & (report.observation_count > report.degrees_of_freedom)
    # Ties are broken by the data, so that the order of the responses does not matter.
    keys = jax.lax.stop_gradient(
        (tie_breakers.ravel(), jnp.where(is_informative, means, jnp.inf).ravel())
    )
    count, sample_size = is_informative.sum(), min(means.size, _MAX_PRIOR_SAMPLE_SIZE)
    ranks = (2 * jnp.arange(sample_size) + 1) * jnp.maximum(count, sample_size) // (2 * sample_size)
    index = jnp.unravel_index(jnp.lexsort(keys)[ranks], means.shape)
    sample = index_batch(fits, get_event_ndims(fits, settings.response.spec), index, share=True)

    def evaluate_grid(likelihood: AdjustedLikelihood, _: FittedModel) -> Array:
        return jax.vmap(likelihood.compute_value)(GRID)

    table = sample.map_likelihoods(evaluate_grid, settings, name, len(GRID))
    is_used = (ranks < count) & jnp.isfinite(table).all(1)
    prior, is_converged = fit_dispersion_prior(table, _compute_log_mean(means[index]), is_used)
    return _PriorFit(Float64Value(prior), prior.scale, is_used.any(), is_converged & is_used.any())


class Shrinkage(NamedTuple):
    mean: Scalars
    trend: Scalars
    concentration: Scalars


@functools.partial(jit_in_float64, widens=False)
def _shrink_fits(
    prior: DispersionPrior, fits: _Fits, *, settings: Settings, name: str
) -> Shrinkage:
    def shrink_fit(likelihood: AdjustedLikelihood, fit: FittedModel) -> Shrinkage:
        mean, _ = _summarize_response(fit)
        center = prior.compute_center(_compute_log_mean(mean))
        shrunk = cox_reid.compute_log_mean_dispersion(likelihood, center, prior.scale)
        return Shrinkage(mean, *map(likelihood.to_concentration, (center, shrunk)))

    return fits.map_likelihoods(shrink_fit, settings, name)


@functools.partial(jit_in_float64, widens=False)
def _maximize_likelihoods(fits: _Fits, *, settings: Settings, name: str) -> Array:
    def maximize_likelihood(likelihood: AdjustedLikelihood, fit: FittedModel) -> Array:
        start = -jnp.log(jnp.asarray(fit.data.fixed_params[name][0], float))
        return likelihood.to_concentration(cox_reid.maximize_adjusted_likelihood(likelihood, start))

    return fits.map_likelihoods(maximize_likelihood, settings, name)


@pytree
class ShrunkRegression(Regression):
    """The result of `shrink_dispersion`: regressions whose concentrations are fixed at their
    empirical Bayes estimates. It has every attribute of a `Regression`.
    """

    _shrinkage: Shrinkage
    _prior_scale: Scalars
    _shape_name: str = static_field()

    @property
    def concentration(self) -> Array:
        """The shrunk concentration of each response, which is also in `params`."""
        return self._shrinkage.concentration

    @property
    def unshrunk_concentration(self) -> Array:
        """The maximum of each response's own Cox-Reid adjusted likelihood, at the fitted means.

        It is infinite without overdispersion, and NaN without residual degrees of freedom.
        """
        fits, dtype = _Fits(self._data, self._outputs), self.coef.dtype
        return _maximize_likelihoods(
            fits, settings=self._settings, name=self._shape_name, dtype=dtype
        )

    @property
    def trend_concentration(self) -> Array:
        """The prior's median concentration at each response's `response_mean`."""
        return self._shrinkage.trend

    @property
    def response_mean(self) -> Array:
        """The mean of each response over its rows, of which the trend is a function."""
        return self._shrinkage.mean

    @property
    def prior_scale(self) -> Array:
        """The prior's standard deviation of log concentration about the trend: at least 0.25."""
        return self._prior_scale

    @property
    @override
    def params(self) -> Values:
        """The shrunk concentration, by its name in the family."""
        return {self._shape_name: self.concentration}

    @override
    def _describe_method(self) -> str:
        return f"{super()._describe_method()} with a shrunk {self._shape_name}"

    @override
    def _describe_parameter(self, name: str, value: Array) -> str:
        return f"{name} {value:.6g}, trend {self.trend_concentration:.6g}"

    @override
    def _format_batch_estimates(self) -> list[str]:
        prior = f"the prior of log {self._shape_name} has the scale {self.prior_scale:.3g}"
        return [*super()._format_batch_estimates(), prior]


def _check_regression(regression: Regression) -> str:
    """The name of the shape parameter to shrink."""
    if not isinstance(regression, Regression):
        raise TypeError(
            f"shrink_dispersion takes the result of ef.glm, not {type(regression).__name__}."
        )
    response, family_name = regression._settings.response, regression._description.family_name
    if len(response.shape_names) != 1 or not response.has_boundary_at_zero:
        raise ValueError(
            "shrink_dispersion needs regressions that estimated a concentration, as those of "
            f"ef.NegativeBinomial do, but these of {family_name} did not."
        )
    if not response.has_orthogonal_predictors:
        raise ValueError(
            'shrink_dispersion needs a link of the mean, such as "log", not "canonical".'
        )
    if (
        regression.has_prior
        or response.uses_pearson
        or PRECISION_WEIGHTS in regression._data.fixed_params
    ):
        raise ValueError(
            "shrink_dispersion adjusts the family's own likelihood, so fit the regressions without "
            "prior, dispersion and precision_weights."
        )
    if regression.status.size < 2:
        raise ValueError(
            "shrink_dispersion pools a batch of regressions, but this has the batch shape "
            f"{regression.status.shape}. Pass glm a y with one column for each response."
        )
    return response.shape_names[0]


def _read_flag(_: ModuleType, flag: Array) -> Array:
    return flag


@jit_unless_small
def _flag_failed_prior(status: Array, is_converged: Array) -> Array:
    return jnp.where(is_usable_status(status) & ~is_converged, Status.NOT_CONVERGED.value, status)


def shrink_dispersion(regression: Regression) -> ShrunkRegression:
    """Share information on the concentration among many NegativeBinomial regressions, and refit.

    With few rows, the maximum-likelihood concentration is too large, and p-values are too small.
    Here the logarithm of each dispersion, 1 / concentration, has a normal prior about a smooth
    trend in the response's mean. The trend and the prior's scale maximise the marginal likelihood.
    Each dispersion is then its posterior mean, under the Cox-Reid adjusted likelihood.

    >>> import numpy as np
    >>> import expfam_jax as ef
    >>> counts = np.random.default_rng(0).negative_binomial(5, 0.05, size=(6, 500))
    >>> g = ef.shrink_dispersion(ef.glm(ef.NegativeBinomial, [0, 0, 0, 1, 1, 1], counts))
    >>> round(float(np.median(g.concentration)))
    5

    Args:
        regression: a batch of fits from `glm` that each estimated a concentration, with no prior.
            Size factors enter as its offset. All the batch's axes are pooled.

    Returns:
        A `Regression` of the same batch shape, with the concentrations fixed at those estimates.

    Raises:
        ValueError: if no response has both a nonzero count and residual degrees of freedom. Under a
            JAX transformation the status is then `NOT_CONVERGED`.
    """
    name, settings = _check_regression(regression), regression._settings
    fits = _Fits(regression._get_fitted_data(), regression._outputs)
    options = {"settings": settings, "name": name, "dtype": settings.dtype}
    prior, scale, has_data, is_converged = _fit_prior(fits, **options)
    if is_readable(has_data) and not read_reduction(_read_flag, has_data):
        raise ValueError(
            "shrink_dispersion needs a response with a nonzero count, and with more rows than "
            "coefficients. Without replicates, fix the concentration with given(concentration=...)."
        )
    shrinkage = dispatch_in_chunks(
        functools.partial(_shrink_fits, prior, **options),
        (fits,),
        get_event_ndims(fits, settings.response.spec),
        get_event_ndims,
        settings.layout.batch_size,
    )
    fixed_params = fits.data.fixed_params | {name: shrinkage.concentration[..., None]}
    model = GlmModel.from_settings(settings)._replace(
        response=settings.response.drop_shape_predictors()
    )
    data, description = fits.data._replace(fixed_params=fixed_params), regression._description
    refit = fit_model(model, data, None, description)
    report = refit._outputs.report
    report = report._replace(status=_flag_failed_prior(report.status, is_converged))
    outputs = refit._outputs._replace(report=report)
    return ShrunkRegression(data, outputs, refit._settings, description, shrinkage, scale, name)
