"""Fitting hidden Markov models by EM."""

import operator
from collections.abc import Iterable

import numpy as np
from jax import Array

from ...backend.event_ndims import get_event_ndims
from ...backend.placement import get_array_module
from ...backend.trees import Tree, is_traced
from ...distributions.distribution import Distribution
from ...distributions.product import FamilyLike
from ...families.dirichlet import Dirichlet
from ...inputs.conversion import RowsLike
from ...inputs.validation import check_broadcast, format_array
from ..latent import reading
from ..latent.estimates import LatentSettings, fit_batch
from ..latent.plans import ModelKind, read_plan
from ..latent.starts import match_factors, read_start
from .distribution import MAX_STATES, HiddenMarkovModel
from .filters import ScaledFilter, choose_filter
from .result import HiddenMarkovFit
from .sequences import read_sequences
from .states import ChainArrays, ChainPrior

# Of all the restarts' transition matrices, of which EM keeps tens of copies.
_MAX_TRANSITION_ENTRIES = 2**24
_KIND = ModelKind("fit_hmm", "state_count", "state", MAX_STATES)


def fit_hmm(
    key: Array,
    family: FamilyLike,
    x: RowsLike,
    state_count: int | Iterable[int] | None = None,
    sequence_axis: int | None = None,
    restarts: int = 10,
    init: HiddenMarkovModel | None = None,
    max_steps: int = 1000,
    *,
    where: RowsLike | None = None,
    prior: object = None,
    transition_prior: Distribution | None = None,
    initial_prior: Distribution | None = None,
    accelerate: bool = True,
) -> HiddenMarkovFit:
    """Fit a hidden Markov model to each data set in a batch, by EM.

    The result is differentiable in the data, fixed parameters and the priors.

    >>> import jax, expfam_jax as ef
    >>> x = [0, 1, 0, 2, 1, 30, 28, 33, 29, 1, 1, 1]
    >>> fit = ef.fit_hmm(jax.random.key(0), ef.Poisson, x, state_count=2)
    >>> [round(rate, 3) for rate in fit.params["rate"].tolist()]
    [0.875, 30.0]

    Args:
        key: a JAX random key, which seeds the restarts.
        family: the family of the emissions, which may be an `ef.product`.
        x: the observations, of shape `(time, *batch, *event_shape)`. NaN is a missing observation.
        state_count: the number of states. Given several, the fit of lowest BIC is returned.
        sequence_axis: an axis of `x` that holds sequences which share one model. Other batch axes
            are separate fits. If it is 0, time is the next axis, and `x` may be a list of arrays
            or frames of different lengths.
        restarts: the number of seeded runs, of which the best is returned.
        init: a model to start a single run from, in place of the restarts. Its initial and
            transition probabilities of exactly 0 stay at 0, and are not counted as parameters.
        max_steps: the largest number of passes over the data.
        where: a mask of the observed steps. A sequence ends at its last one. Shaped like `x`, it
            marks the observed columns of a product or a Gaussian.
        prior: a prior over each state's parameters, in any form that `fit` takes.
        transition_prior: an `ef.Dirichlet` for every row of the transition matrix, or a batch of
            them with one for each row. Its concentrations must be at least 1.
        initial_prior: the same, for the initial probabilities.
        accelerate: if false, every step is a plain Baum-Welch step.

    Returns:
        A `HiddenMarkovFit`, with the batch shape of the data sets. Without `init` or a Dirichlet
        prior, its states are in decreasing order of their share of the observations.

    Raises:
        ValueError: for invalid data, more states than time steps, or several for constant data.
    """
    if not isinstance(init, HiddenMarkovModel | None):
        raise TypeError(
            "init must be an ef.HiddenMarkovModel, such as a fit's dist, not a "
            f"{type(init).__name__}."
        )
    init_count = None if init is None else init.state_count
    plan = read_plan(_KIND, key, state_count, init_count, restarts, max_steps, accelerate)
    counts, restarts = plan.counts, plan.restart_count
    _check_state_count(counts[-1], restarts)
    first = None if init is None else match_factors(init._first, family)
    # No estimated transition is tiny, so only those that `init` fixes at 0 need logarithms.
    method = ScaledFilter() if init is None else choose_filter(init.transition_matrix)
    sequence_axis = None if sequence_axis is None else operator.index(sequence_axis)
    inputs = read_sequences(family, x, where, sequence_axis, prior, first, method)
    inputs.check_orientation(restarts * counts[-1])
    if inputs.row_count < counts[0]:
        raise ValueError(
            f"{counts[0]} states need as many time steps, but the data have {inputs.row_count}. "
            "Time lies along the first axis of x."
        )
    reading.check_batches(inputs.data)
    is_constant = init is None and reading.count_distinct_rows(inputs.data, 2) == 1
    if is_constant and counts[0] > 1:
        raise ValueError(
            f"{counts[0]} states cannot be told apart, since every observation is equal."
        )
    if init is not None and first is not None:
        init = init._with_first(read_start(inputs.data, first, "init"))
        args = inputs.data, init
        check_broadcast(args, get_event_ndims(args), "the data sets and init")

    def fit_count(settings: LatentSettings) -> HiddenMarkovFit:
        state_prior = _read_prior(initial_prior, transition_prior, settings.state_count)
        reading.check_batches(data := inputs.data._replace(state_prior=state_prior))
        return HiddenMarkovFit(data, fit_batch(data, init, plan.key, settings), inputs.labels)

    return plan.fit_candidates(fit_count, inputs, 1 if is_constant else inputs.row_count)


def _check_state_count(state_count: int, restart_count: int) -> None:
    if restart_count * state_count**2 > _MAX_TRANSITION_ENTRIES:
        raise ValueError(
            f"restarts × state_count² must be at most {_MAX_TRANSITION_ENTRIES:,}, but is "
            f"{restart_count:,} × {state_count:,}². Lower either."
        )


def _read_prior_counts(prior: object, name: str, shape: tuple[int, ...]) -> Tree:
    if prior is None:
        return np.zeros(shape)
    if not (isinstance(prior, Distribution) and prior.family.spec is Dirichlet.spec):
        raise TypeError(f"{name} must be an ef.Dirichlet, not {prior!r}.")
    concentration: Tree = prior.params["concentration"]
    concentration = concentration if is_traced(concentration) else np.asarray(concentration)
    actual = (1,) * (len(shape) - concentration.ndim) + concentration.shape
    if actual[-1] != shape[-1] or actual[-len(shape)] not in (1, shape[-1]):
        raise ValueError(
            f"{name} has concentrations of shape {concentration.shape}, but {shape[-1]} states "
            f"need a shape that ends in {shape}."
        )
    if not is_traced(concentration) and (concentration < 1).any():
        raise ValueError(
            f"The concentrations of {name} must be at least 1, since the posterior otherwise has "
            f"no mode, but are {format_array(concentration)}."
        )
    module = get_array_module(concentration)
    return module.broadcast_to(concentration - 1, np.broadcast_shapes(actual, shape))


def _read_prior(initial: object, transition: object, state_count: int) -> ChainPrior | None:
    if initial is None and transition is None:
        return None
    initial_counts = _read_prior_counts(initial, "initial_prior", (state_count,))
    counts = _read_prior_counts(transition, "transition_prior", (state_count, state_count))
    return ChainPrior(ChainArrays(initial_counts, counts))
