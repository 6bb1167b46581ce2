"""The results of `fit`."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.batching import index_batch
from ..backend.branches import omit_fallbacks
from ..backend.event_ndims import EventNdim, get_event_ndims
from ..backend.host import jit_unless_small
from ..backend.precision import Float64Value
from ..backend.readback import is_readable
from ..backend.trees import Tree, is_traced, is_tracing, pytree, static_field, sum_terms
from ..data.groups import GroupedBatch, GroupLabels
from ..derived.censoring import CensoredValue
from ..distributions.distribution import Distribution, decode_parameters
from ..distributions.family import Family
from ..distributions.product import (
    DistributionLike,
    Product,
    ProductDistribution,
    build_block_diagonal,
    merge_parameters,
)
from ..domains.symmetries import Values
from ..inputs.labels import AxisLabels, Names, index_labels
from ..inputs.relabelling import align_pair, attach_batch_labels
from ..priors.prior import Prior
from ..solver.search import SolverOptions
from ..solver.solve import SolverResult
from ..solver.status import Status, find_most_severe
from . import covariance_labels, formatting, uncertainty
from .bias_reduction import describe_adjustment
from .estimates import FitOutput, compute_log_likelihood_terms
from .formatting import DataFrame, FrameContents, NamedIntervals
from .interval_methods import (
    INTERVAL_METHODS,
    PROFILE,
    WALD,
    describe_interval_method,
)
from .labelling import get_entry_labels, get_group_labels, merge_group_labels
from .likelihood_intervals import Level, ParameterIntervals, check_region, list_l1_names
from .model_result import ModelResult
from .quantities import Quantity, estimate_quantity
from .solutions import FitInputs, JointFunction, compute_from_solution, compute_from_solutions

_is_any_on_boundary = jit_unless_small(lambda status: jnp.any(status == Status.BOUNDARY.value))
_add_terms = jit_unless_small(sum_terms)
_find_maximum = jit_unless_small(lambda arrays: functools.reduce(jnp.maximum, arrays))


class FamilyFit(ModelResult[NamedIntervals], GroupedBatch):
    """The quantities, frames and printout that `Fit` and `ProductFit` share."""

    _DATA_PREPOSITION = "to"
    _INTERVAL_METHODS = INTERVAL_METHODS

    @property
    @abc.abstractmethod
    def dist(self) -> DistributionLike: ...

    @property
    @abc.abstractmethod
    def covariance(self) -> Array: ...

    @property
    @abc.abstractmethod
    def params(self) -> Values: ...

    @property
    @abc.abstractmethod
    def stderr(self) -> Values: ...

    @abc.abstractmethod
    def _describe_family(self) -> str: ...

    @abc.abstractmethod
    def _list_factors(self) -> Sequence[Fit]: ...

    @abc.abstractmethod
    def _get_sandwich_covariance(self) -> Array | None: ...

    @property
    def covariance_names(self) -> tuple[str, ...]:
        """The label of each row and column of `covariance`, such as "scale" or "loc[0]"."""
        values, params = self._get_real_values(), self.params
        # The covariance of a Hermitian matrix is that of its real form, which has more entries.
        for name, param in params.items():
            if isinstance(param, Array) and 2 * param.size == values[name].size:
                values[name] = param
        labels = {
            n: axes
            for n, axes in get_entry_labels(self.dist).items()
            if values[n].shape == params[n].shape
        }
        return covariance_labels.list_entry_names(values, self.status.ndim, labels)

    @property
    def covariance_blocks(self) -> dict[str, dict[str, Array]]:
        """`covariance` by name: `[a][b]` has the batch's axes, then those of a, then those of b."""
        return covariance_labels.split_covariance(self.covariance, self._get_real_values())

    def to_covariance_frame(self) -> DataFrame:
        """Tabulate `covariance`, with `covariance_names` as its labels.

        Returns:
            A square pandas frame. A batch stacks those of its fits, under a `MultiIndex`.
        """
        args = self.covariance, self.covariance_names, self.status, self.groups
        return covariance_labels.build_covariance_frame(*args)

    def estimate_quantity(self, function: Callable[[Any], Tree]) -> Quantity:
        """Estimate a function of the fitted distribution, with its standard error and intervals.

        >>> import expfam_jax as ef
        >>> fit = ef.fit(ef.Exponential, [3.0, 5.0, 7.0, 18.0, 43.0, 85.0, 91.0, 98.0])
        >>> survival = fit.estimate_quantity(lambda dist: 1 - dist.cdf(100.0))
        >>> print(f"{survival.value:.3f} ± {survival.stderr:.3f}")
        0.102 ± 0.082

        Args:
            function: maps one distribution, with no batch axes, to a real array or to a dict of
                such arrays. It is traced, so it must use `jax.numpy`. The result has derivatives
                in any array that it closes over.

        Returns:
            A `Quantity` with `value`, `stderr` and `confint`, whose arrays start with the batch's
            axes.
        """
        return estimate_quantity(self, function)

    def _get_real_values(self) -> Values:
        """`params`, with each complex parameter as the real array that `covariance` describes."""
        parts = [
            {n: f._output.values[n] for n in f.family.free_names} for f in self._list_factors()
        ]
        return merge_parameters(self.dist.family, parts)

    def _list_inputs(self) -> list[FitInputs]:
        return [
            FitInputs._make([f.family._bound, f._summary, f.prior]) for f in self._list_factors()
        ]

    def _compute_from_solutions(
        self, function: JointFunction, extra: Tree, is_search: bool = False
    ) -> Tree:
        """Solve again, and apply `function` to the solutions of each fit's factors."""
        first = self._list_factors()[0]
        return compute_from_solutions(
            self._list_inputs(),
            extra,
            is_search=is_search,
            options=first._options,
            function=function,
            dtype=first.log_likelihood.dtype,
        )

    def _search_intervals(self, function: JointFunction, extra: Tree) -> Tree:
        check_region(self._list_inputs())
        return self._compute_from_solutions(function, extra, is_search=True)

    def _get_column_names(self) -> Names | None:
        """The labels of the last batch axis."""
        return None

    def _get_frame_contents(self) -> FrameContents:
        estimates = self.params, self.stderr, self.confint()
        contents = formatting.build_frame_contents(
            *estimates, self.status.ndim, get_entry_labels(self.dist)
        )
        return contents._replace(groups=self.groups, column_names=self._get_column_names())

    def _format_placeholder(self) -> str:
        return f"Fit({self._describe_family()})"

    def _describe_model(self, is_plural: bool) -> str:
        return f"{self._describe_family()} fit{'s' * is_plural} by {self._describe_method()}"

    def _format_estimates(self) -> list[str]:
        columns = {"estimate": self.params, "std. error": self.stderr}
        prefix = describe_interval_method(self._interval_method)
        table = formatting.format_interval_table(
            columns, self.confint(), prefix, get_entry_labels(self.dist)
        )
        return [*table, self._describe_criteria()]

    def _format_batch_estimates(self) -> list[str]:
        labels = self.groups, self._get_column_names(), get_entry_labels(self.dist)
        return formatting.format_batch_table(
            self.params, self.stderr, np.asarray(self.status), *labels
        )


@jit_unless_small
def _select_on_boundary(status: Array, if_boundary: Tree, otherwise: Tree) -> Tree:
    is_on_boundary = (status == Status.BOUNDARY.value).T
    return jax.tree.map(lambda a, b: jnp.where(is_on_boundary, a.T, b.T).T, if_boundary, otherwise)


def _get_summary_ndims(fit: Fit, _: object) -> list[int]:
    return get_event_ndims(fit._summary.value, fit.family._bound)


@pytree
class Fit(FamilyFit):
    """A batch of estimates from `ef.fit`. Every array starts with the batch's axes.

    `fit[index]` indexes those axes. A string selects the group with that label or, if there are
    no groups, the column with that name. `get_group` takes a label of any type.

    >>> import expfam_jax as ef
    >>> print(ef.fit(ef.Poisson, [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]))
    Poisson fit by maximum likelihood to 10 observations: CONVERGED
          estimate  std. error  Wald 2.5%   97.5%
    rate       3.9      0.6245  2.84946  5.33784
    log-likelihood -22.3327, AIC 46.6654, BIC 46.968
    """

    # After indexing, every leaf has all the batch axes, as `vmap` needs.
    _SHARES_UNBATCHED_LEAVES = False

    family: Family
    """The family that was fitted, with its fixed parameters."""
    _summary: Annotated[Float64Value, EventNdim(_get_summary_ndims)]
    prior: Prior | None
    """The prior, in the form that the solver takes; None for maximum likelihood."""
    _output: FitOutput
    _options: SolverOptions = static_field()
    _group_labels: GroupLabels | None = static_field()
    _axis_labels: AxisLabels | None = static_field()
    _interval_method: str = static_field(default=WALD)

    @property
    def dist(self) -> Distribution:
        """The fitted distribution, with the batch's shape."""
        dist = Distribution(self.family, self._output.values, self._axis_labels)
        if self._group_labels is None:
            return dist
        return attach_batch_labels(dist, get_group_labels(self._group_labels, self.status.ndim))

    @property
    def params(self) -> dict[str, Array]:
        """The estimates of the free parameters by name. `dist.params` has the fixed ones too."""
        return self._decode_values(self._output.values)

    @property
    def stderr(self) -> dict[str, Array]:
        """The standard errors, shaped like `params`, of the kind that `errors` selected.

        Under a prior, the observed information is that of the posterior density.
        """
        return self._decode_values(self._get_stderr())

    @property
    def covariance(self) -> Array:
        """The covariance of the estimates, with `params` flattened in order: shape (..., k, k).

        JAX sorts a dict's keys, so match a gradient to it through `covariance_names` or
        `covariance_blocks`, or use `estimate_quantity`.
        """
        if (matrix := self._output.covariance) is not None:
            return matrix
        return self._compute_from_solution(uncertainty.compute_covariance)

    @property
    def log_likelihood(self) -> Array:
        """The log-likelihood at the estimate, without any prior."""
        return self._output.log_likelihood

    @property
    def groups(self) -> np.ndarray | None:
        """The label of each fit along the first axis, or None if the data were not grouped."""
        return None if self._group_labels is None else self._group_labels.values

    @property
    def has_prior(self) -> bool:
        return self.prior is not None

    @property
    def is_bias_reduced(self) -> bool:
        return self._options.adjustment is not None

    def log_likelihood_at(self, dist: Distribution) -> Array:
        """Compute the log-likelihood of the fitted data under other parameters.

        Args:
            dist: a distribution of the same family, or a batch that broadcasts against the fits.

        Returns:
            An array of the broadcast batch shape.
        """
        return self._get_log_likelihood_terms(dist)[0]

    def _get_log_likelihood_terms(self, dist: Distribution | None = None) -> list[Array]:
        """Arrays whose sum is the log-likelihood, with more digits than a float32 holds."""
        if dist is None:
            return jax.tree.leaves((self.log_likelihood, self._output.log_likelihood_remainder))
        if not isinstance(dist, Distribution) or dist.family.spec is not self.family.spec:
            raise ValueError(
                f"dist must be a distribution of the family {self.family!r}, not {dist!r}."
            )
        dtype, args = self.log_likelihood.dtype, (self.family._bound, self._summary)
        dist = align_pair(self.dist, dist)[0]
        return jax.tree.leaves(
            compute_log_likelihood_terms(*args, dist._bound, float_dtype=dtype, dtype=dtype)
        )

    def _compute_from_solution(self, function: Callable[[SolverResult], Tree]) -> Tree:
        """Solve again, and apply `function` to each fit's solution."""
        args, dtype = (self.family._bound, self._summary, self.prior), self.log_likelihood.dtype
        return compute_from_solution(*args, options=self._options, function=function, dtype=dtype)

    def _decode_values(self, values: Values) -> Values:
        ordered = {name: values[name] for name in self.family.free_names}
        return decode_parameters(self.family.spec, ordered)

    def _get_stderr(self) -> Values:
        if (stderr := self._output.stderr) is not None:
            return stderr
        return self._compute_from_solution(uncertainty.compute_standard_errors)

    def _pad_groups(self) -> Fit:
        """The same fits, with the rows of every group in one array."""
        return self

    def _list_factors(self) -> Sequence[Fit]:
        return [self]

    def _get_sandwich_covariance(self) -> Array | None:
        return self._output.covariance

    def _get_output(self) -> FitOutput:
        return self._output

    def _compute_intervals(self, level: float) -> NamedIntervals:
        has_boundary = self.family._bound.has_boundary_parameter
        if has_boundary and not is_traced(self.status):
            has_boundary = bool(_is_any_on_boundary(self.status))
        gradients = {}
        needs_profile = has_boundary and self._needs_boundary_profile
        if has_boundary and not needs_profile:
            gradients = self._compute_boundary_gradients()
        args = (self.family._bound, self._output.values, self._get_stderr(), gradients, level)
        ends = uncertainty.compute_intervals(*args, dtype=self.log_likelihood.dtype)
        if needs_profile:
            profile = self._search_intervals(ParameterIntervals(PROFILE), Level(level))
            ends = _select_on_boundary(self.status, tuple(profile), ends)
        return self._pair_ends(ends)

    def _compute_boundary_gradients(self) -> Values:
        compute = functools.partial(
            self._compute_from_solution, uncertainty.compute_boundary_gradients
        )
        is_eager = not (is_tracing() or is_traced(self)) and is_readable(self.status)
        if is_eager and self.family.spec.has_numerical_log_partition and self.prior is None:
            # The fallbacks of A are most of the compile time, and a slope that needs one is NaN.
            with omit_fallbacks(True):
                gradients = compute()
            is_needed = np.asarray(self.status) == Status.BOUNDARY
            if not any(np.isnan(np.asarray(g)[is_needed]).any() for g in gradients.values()):
                return gradients
        return compute()

    @property
    def _needs_boundary_profile(self) -> bool:
        """A censored likelihood may be flat on the boundary, so it needs its profile there."""
        return self._is_censored and not list_l1_names(self._list_inputs())

    @property
    def _is_censored(self) -> bool:
        parts = jax.tree.leaves(self._summary, is_leaf=lambda part: isinstance(part, CensoredValue))
        return any(isinstance(part, CensoredValue) for part in parts)

    def _compute_likelihood_intervals(self, level: float, method: str) -> NamedIntervals:
        if not self.family.free_names:
            return {}
        return self._pair_ends(self._search_intervals(ParameterIntervals(method), Level(level)))

    def _pair_ends(self, ends: Sequence[Values]) -> NamedIntervals:
        low, high = map(self._decode_values, ends)
        return {name: (low[name], high[name]) for name in low}

    def _describe_family(self) -> str:
        return repr(self.family)

    def _describe_method(self) -> str:
        adjustment = self._options.adjustment
        return describe_adjustment(adjustment) if adjustment else super()._describe_method()

    def _get_column_names(self) -> Names | None:
        labels = self._axis_labels or AxisLabels()
        return labels.restrict_to_batch(self.status.shape).get_batch_names(-1)

    def _get_batch_labels(self) -> AxisLabels | None:
        return merge_group_labels(self._axis_labels, self._group_labels, self.status.ndim)

    def _index_labels(self, index: object) -> Self:
        groups = self._group_labels and self._group_labels.index_groups(index)
        axis_labels = index_labels(self._axis_labels, self.status.shape, index)
        return dataclasses.replace(self, _group_labels=groups, _axis_labels=axis_labels)


class _ProductOutput(NamedTuple):
    """Combines the factors' outputs when an array is read."""

    factors: list[FitOutput]

    @property
    def status(self) -> Array:
        return find_most_severe([factor.status for factor in self.factors])

    @property
    def observation_count(self) -> Array:
        return _find_maximum([factor.observation_count for factor in self.factors])

    @property
    def degrees_of_freedom(self) -> Array:
        return _add_terms([factor.degrees_of_freedom for factor in self.factors])


@pytree
class ProductFit(FamilyFit):
    """The fit of a product. It has the attributes of a `Fit`, and `factors` has each factor's."""

    labels: tuple[int | str, ...] = static_field()
    factors: tuple[Fit, ...]
    # Only sandwich errors correlate the factors' estimates.
    _joint_covariance: Array | None = None
    _interval_method: str = static_field(default=WALD)

    @property
    def family(self) -> Product:
        return Product(self.labels, tuple(factor.family for factor in self.factors))

    @property
    def dist(self) -> ProductDistribution:
        return ProductDistribution(self.labels, tuple(factor.dist for factor in self.factors))

    @property
    def params(self) -> dict[str, Array]:
        return merge_parameters(self.family, [factor.params for factor in self.factors])

    @property
    def stderr(self) -> dict[str, Array]:
        return merge_parameters(self.family, [factor.stderr for factor in self.factors])

    @property
    def covariance(self) -> Array:
        if self._joint_covariance is not None:
            return self._joint_covariance
        return build_block_diagonal([factor.covariance for factor in self.factors])

    @property
    def log_likelihood(self) -> Array:
        return _add_terms([factor.log_likelihood for factor in self.factors])

    @property
    def bic(self) -> Array:
        """The sum of the factors' criteria, since a mask can give each its own count."""
        return _add_terms([factor.bic for factor in self.factors])

    @property
    def groups(self) -> np.ndarray | None:
        return self.factors[0].groups

    @property
    def has_prior(self) -> bool:
        return any(factor.has_prior for factor in self.factors)

    @property
    def is_bias_reduced(self) -> bool:
        return self.factors[0].is_bias_reduced

    def _describe_method(self) -> str:
        return (
            self.factors[0]._describe_method()
            if self.is_bias_reduced
            else super()._describe_method()
        )

    def __getitem__(self, index: object) -> ProductFit:
        """Index each factor, which resolves labels and may have a batch shape of its own."""
        factors, covariance = tuple(f[index] for f in self.factors), self._joint_covariance
        if covariance is not None:
            covariance = index_batch(covariance, [2], self._resolve_index(index))
        return dataclasses.replace(self, factors=factors, _joint_covariance=covariance)

    def _get_batch_labels(self) -> AxisLabels | None:
        return self.factors[0]._get_batch_labels()

    def _list_factors(self) -> Sequence[Fit]:
        return self.factors

    def _compute_from_solutions(
        self, function: JointFunction, extra: Tree, is_search: bool = False
    ) -> Tree:
        # The factors' blocks of rows may hold different groups.
        padded = dataclasses.replace(self, factors=tuple(f._pad_groups() for f in self.factors))
        return FamilyFit._compute_from_solutions(padded, function, extra, is_search)

    def _get_sandwich_covariance(self) -> Array | None:
        return self._joint_covariance

    def _format_estimates(self) -> list[str]:
        return [*super()._format_estimates(), *self._format_columns()]

    def _format_batch_estimates(self) -> list[str]:
        return [*super()._format_batch_estimates(), *self._format_columns()]

    def _format_columns(self) -> list[str]:
        """The names of numbered factors' columns, which their parameters' names do not show."""
        is_numbered = not any(isinstance(label, str) for label in self.labels)
        return formatting.format_label_line(
            "columns", self.dist.column_names if is_numbered else None
        )

    def _get_log_likelihood_terms(self) -> list[Array]:
        return [term for factor in self.factors for term in factor._get_log_likelihood_terms()]

    def _get_output(self) -> _ProductOutput:
        return _ProductOutput([factor._output for factor in self.factors])

    def _compute_intervals(self, level: float) -> NamedIntervals:
        return self._compute_likelihood_intervals(level, WALD)

    def _compute_likelihood_intervals(self, level: float, method: str) -> NamedIntervals:
        return merge_parameters(self.family, [f.confint(level, method) for f in self.factors])

    def _describe_family(self) -> str:
        return repr(self.family)
