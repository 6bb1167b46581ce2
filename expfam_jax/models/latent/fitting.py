"""Mixtures by EM: a whole fit, and a single differentiable step."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.batching import broadcast_map
from ...backend.branches import compute_if_any
from ...backend.event_ndims import get_event_ndims
from ...backend.precision import get_result_dtype, jit_in_float64
from ...backend.trees import Tree, fill_nan_unless, select_tree
from ...core.bound_distribution import BoundDistribution, compute_parameter
from ...core.bound_family import BoundFamily
from ...distributions.distribution import Distribution
from ...distributions.family import Family, wrap_family
from ...distributions.product import FamilyLike, get_factor_labels, get_factors, join_factors
from ...domains.symmetries import Values
from ...inputs.conversion import DataLike, RowsLike
from ...inputs.validation import find_first_failure
from ...numerics.elementary import log
from ...solver.status import Status, check_status
from . import reading
from .distribution import Mixture
from .em import Expectation
from .emissions import Emission
from .estimates import LatentSettings, convert_to_point, fit_batch
from .mixing import Logits, Mixing, Weights
from .model import LatentData, LatentModel, Point, create_model
from .plans import ModelKind, read_plan
from .reading import ParsedInputs
from .result import MixtureFit
from .starts import match_factors, read_start

# Stands in for a smaller weight, whose responsibilities would underflow.
_TINY_WEIGHT = 1e-250
# A component with a smaller share of the data has no effect on the others.
_NEGLIGIBLE_SHARE = 1e-30
_KIND = ModelKind("fit_mixture", "components", "component", reading.MAX_COMPONENTS)


def fit_mixture(
    key: Array,
    family: FamilyLike,
    x: RowsLike,
    components: int | Iterable[int] | None = None,
    restarts: int = 10,
    init: Mixture | None = None,
    max_steps: int = 1000,
    *,
    axis: int = 0,
    weights: DataLike | None = None,
    where: RowsLike | None = None,
    prior: object = None,
    accelerate: bool = True,
) -> MixtureFit:
    """Fit a mixture of distributions from one family to each data set in a batch, by EM.

    The result is differentiable in the data, the weights, fixed parameters and the prior.

    >>> import jax, expfam_jax as ef
    >>> x = [-1, 0, 1, 98, 99, 101, 102]
    >>> m = ef.fit_mixture(jax.random.key(0), ef.Normal, x, components=2)
    >>> [round(loc, 3) + 0 for loc in m.params["loc"].tolist()]
    [100.0, 0.0]

    Args:
        key: a JAX random key, which seeds the restarts.
        family: the family of the components, which may be an `ef.product`.
        x: the observations. Axes other than `axis` and the event's are separate data sets.
        components: the number of components. Given several, the fit of lowest BIC is returned.
        restarts: the number of seeded runs, of which the best is returned.
        init: a mixture to start a single run from, in place of the restarts.
        max_steps: the largest number of passes over the data.
        axis: the axis of `x` that holds the observations.
        weights: a non-negative weight for each observation.
        where: a mask of the observations that count. Shaped like `x`, it marks the observed
            columns of a product or a Gaussian. The others, and any NaN, are integrated out.
        prior: a prior over each component's parameters, in any form that `fit` takes.
        accelerate: if false, every step is a plain EM step.

    Returns:
        A `MixtureFit`, with the batch shape of the data sets. Without `init`, its components are
        in decreasing order of weight.

    Raises:
        ValueError: for invalid data, or more components than distinct observations.
    """
    if init is not None:
        _check_mixture(init, "init")
    init_count = None if init is None else init.component_count
    plan = read_plan(_KIND, key, components, init_count, restarts, max_steps, accelerate)
    counts = plan.counts
    init = init and match_factors(init, family)
    dataset = reading.read_arguments(family, x, axis, weights, where, start=init)
    inputs = reading.read_inputs(family, dataset, prior)
    inputs.check_orientation(plan.restart_count * counts[-1])
    init = init and read_start(inputs.data, init, "init")
    distinct_count = reading.count_distinct_rows(inputs.data, counts[-1])
    if (max_count := inputs.row_count if distinct_count is None else distinct_count) < counts[0]:
        noun = "observations" if distinct_count is None else "distinct observations"
        raise ValueError(
            f"{counts[0]} components need as many {noun}, but the data have {max_count}."
        )
    fit_count = functools.partial(fit_inputs, plan.key, inputs, init)
    return plan.fit_candidates(fit_count, inputs, max_count)


def fit_inputs(
    key: Array, inputs: ParsedInputs, init: Mixture | None, settings: LatentSettings
) -> MixtureFit:
    return MixtureFit(inputs.data, fit_batch(inputs.data, init, key, settings), inputs.labels)


def _check_mixture(mixture: object, name: str) -> None:
    if not isinstance(mixture, Mixture):
        raise TypeError(
            f"{name} must be an ef.Mixture, such as a fit's dist, not a {type(mixture).__name__}."
        )


def em_step(
    mixture: Mixture,
    x: RowsLike,
    *,
    family: FamilyLike | None = None,
    axis: int = 0,
    weights: DataLike | None = None,
    where: RowsLike | None = None,
    prior: object = None,
) -> tuple[Mixture, Array]:
    """Take one plain EM step, which is differentiable in every argument.

    A component of weight 0 keeps its parameters, and one that collapses gets NaN.

    >>> import expfam_jax as ef
    >>> start = ef.Mixture([0.5, 0.5], ef.Poisson([1.0, 50.0]))
    >>> after, _ = ef.em_step(start, [1, 3, 60])
    >>> [round(rate, 3) for rate in after.components.rate.tolist()]
    [2.0, 60.0]

    Args:
        mixture: the mixture to start from, whose batch broadcasts against the data sets.
        family: the family to fit. By default it is the components' family.
        x, axis, weights, where, prior: as in `fit_mixture`.

    Returns:
        The next mixture, and the log-likelihood of `mixture` plus any log-prior. The next mixture
        holds its weights and parameters in the same form, so it can be a `scan` carry.
    """
    _check_mixture(mixture, "The first argument")
    fitted_family = _get_shared_family(mixture) if family is None else family
    mixture = match_factors(mixture, fitted_family)
    dataset = reading.read_arguments(fitted_family, x, axis, weights, where, start=mixture)
    inputs = reading.read_inputs(fitted_family, dataset, prior)
    inputs.check_orientation(mixture.component_count)
    data, start = inputs.data, read_start(inputs.data, mixture, "The first argument")
    step = _compute_step(data, start, dtype=get_result_dtype(data, start))
    check_status(step.status, inputs.describe_invalid_data)
    fitted = reading.assemble_mixture(data, inputs.labels, step.mixing, step.values)
    pairs = zip(get_factors(mixture.components), get_factors(fitted.components), strict=True)
    factors = (
        Distribution(
            old.family if family is None else _restrict_fixed_params(new.family, old.family),
            new._values,
            old._axis_labels,
        )
        for old, new in pairs
    )
    template = mixture._with_mixing(step.mixing) if family is None else fitted
    return template._with_factors(factors), step.objective


def _can_keep_form(template: BoundFamily, family: BoundFamily) -> bool:
    """Whether the estimates of `family` can be held as the values of a `template` distribution."""
    return template.fixed_params.keys() <= family.fixed_params.keys()


def _restrict_fixed_params(family: Family, template: Family) -> Family:
    """`family` with only the fixed parameters of `template`, if it has them all."""
    if not _can_keep_form(template._bound, family._bound):
        return family
    fixed_params = {name: family.fixed_params[name] for name in template.fixed_params}
    return wrap_family(BoundFamily(family.spec, family.event_size, fixed_params))


def _get_shared_value(name: str, value: Array, event_ndim: int) -> Array:
    """A fixed parameter without its axis of components, along which it must not vary."""
    if (axis := value.ndim - event_ndim - 1) < 0:
        return value
    first = jnp.take(value, np.zeros(1, int), axis)
    if find_first_failure(value == first) is not None:
        raise ValueError(
            f"The fixed parameter {name} differs among the components, but em_step needs them to "
            "share it."
        )
    # Traced values that differ become invalid.
    invalid = jnp.nan if jnp.issubdtype(value.dtype, jnp.floating) else -1
    return jnp.where((value == first).all(axis), first.squeeze(axis), invalid)


def _get_shared_family(mixture: Mixture) -> FamilyLike:
    factors = []
    for index, factor in enumerate(get_factors(mixture.components)):
        family = factor.family
        pairs = zip(sorted(family.fixed_params.items()), get_event_ndims(family), strict=True)
        shared = {name: _get_shared_value(name, value, ndim) for (name, value), ndim in pairs}
        fixed_params = {} if index in mixture._free_total_factors else shared
        factors.append(wrap_family(BoundFamily(family.spec, family.event_size, fixed_params)))
    return join_factors(get_factor_labels(mixture.components), factors)


class _Step(NamedTuple):
    mixing: Mixing
    values: tuple[Values, ...]  # For each factor.
    objective: Array  # Before the step.
    status: Array


@jax.custom_jvp
def _compute_log_weights(weights: Array) -> Array:
    """`log`; but under differentiation a weight of 0 is tiny, so that it has a derivative."""
    return log(weights)


@_compute_log_weights.defjvp
def _compute_log_weights_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    weights = primals[0] + jnp.where(primals[0] == 0, _TINY_WEIGHT, 0.0)
    return log(weights), tangents[0] / weights


@functools.singledispatch
def _update_mixing(mixing: Mixing, model: LatentModel, point: Point) -> tuple[Mixing, Expectation]:
    """Run the E-step, and estimate the next weights in the form of `mixing`."""
    weights = mixing.normalize_weights()
    result = model.run_e_step(point._replace(states=_compute_log_weights(weights)))
    counts = result.statistics.states.counts
    estimates = counts / counts.sum()
    estimates -= lax.stop_gradient(jnp.where(mixing.values == 0, estimates, 0.0))
    # The E-step normalises the weights, but their derivatives are partial ones, as in `log_prob`.
    return Weights(estimates), result._replace(value=result.value + jnp.log(weights.sum()))


@_update_mixing.register
def _update_logits(mixing: Logits, model: LatentModel, point: Point) -> tuple[Mixing, Expectation]:
    """A very low logit is raised for the E-step and lowered after it, if that changes no other."""
    logs = mixing.to_terms().logs
    shift = lax.stop_gradient(jnp.maximum(math.log(_TINY_WEIGHT) - logs, 0.0))
    shift = jnp.where(logs == -jnp.inf, 0.0, shift)

    def mark_negligible() -> Array:
        frozen, raised = lax.stop_gradient((model, point._replace(states=logs + shift)))
        counts = frozen.run_e_step(raised).statistics.states.counts
        return counts < _NEGLIGIBLE_SHARE * counts.sum()

    shift *= compute_if_any(shift > 0, mark_negligible, jnp.zeros(len(logs), bool)).astype(float)
    result = model.run_e_step(point._replace(states=logs + shift))
    counts = result.statistics.states.counts
    return Logits(Weights(counts / counts.sum()).to_terms().logs - shift), result


def _convert_values(
    emission: Emission, old: BoundDistribution, values: Values, is_empty: Array
) -> Values:
    """One component's estimates in the form of `old`. With no data and no prior it keeps those."""
    family = emission.bound_family
    new = BoundDistribution(family, emission.coordinates.snap_to_boundary(values))
    names = old.values if _can_keep_form(old.family, emission.family) else values
    old_values, new_values = ({n: compute_parameter(d, n) for n in names} for d in (old, new))
    return new_values if emission.prior else select_tree(is_empty, old_values, new_values)


def _compute_element_step(data: LatentData, mixture: Mixture) -> _Step:
    data, is_valid = data.clean_rows()
    model = create_model(data, mixture.component_count, 1)
    point = convert_to_point(data, mixture._mixing.to_terms().logs, mixture.components)
    mixing, expectation = _update_mixing(mixture._mixing, model, point)
    is_empty = mixing.to_terms().logs == -jnp.inf
    emissions = data.list_factor_emissions()
    estimates = data.split_by_factor(data.estimate_values(expectation.statistics))
    values = tuple(
        jax.vmap(functools.partial(_convert_values, emissions[i]))(
            old._bound, estimates[i], is_empty
        )
        for i, old in enumerate(get_factors(mixture.components))
    )
    status = jnp.where(is_valid, Status.CONVERGED, Status.INVALID_DATA)
    mixing, values, value = fill_nan_unless(is_valid, (mixing, values, expectation.value))
    return _Step(mixing, values, value * model.total_weight, status)


@jit_in_float64
def _compute_step(data: LatentData, mixture: Mixture) -> _Step:
    return broadcast_map(_compute_element_step, (data, mixture), get_event_ndims((data, mixture)))
