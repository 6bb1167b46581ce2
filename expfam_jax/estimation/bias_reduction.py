"""The `bias_reduction` option of `fit`, and the fits to which it does not apply."""

import numpy as np

from ..core.bound_family import BoundFamily
from ..core.curved import is_curved
from ..inputs.messages import describe_given
from ..priors.prior import Prior
from ..solver.likelihood import MeanStatistics
from ..solver.score_adjustments import (
    ScoreAdjustment,
    compute_named_adjustment,
    compute_natural_adjustment,
)
from ..solver.status import REMEDIES, Status

# Each step inverts a dense information matrix of this size at most.
_MAX_SIZE = 1024
# The empirical adjustment stores a Hessian for each row.
_MAX_EMPIRICAL_SIZE = 32

ADJUSTED_REMEDIES = REMEDIES | {
    Status.NO_MLE: (
        "the adjusted score has no root, as with constant data or too few observations for "
        "bias_reduction; try the fit without it, or a prior"
    )
}


def read_bias_reduction(bias_reduction: object) -> ScoreAdjustment | None:
    """The term that `bias_reduction` adds to the score, or None for an unadjusted fit."""
    if isinstance(bias_reduction, bool | np.bool_):
        return compute_named_adjustment if bias_reduction else None
    if isinstance(bias_reduction, str) and bias_reduction == "natural":
        return compute_natural_adjustment
    raise ValueError(f'bias_reduction must be False, True or "natural", not {bias_reduction!r}.')


def check_adjustment(
    adjustment: ScoreAdjustment | None, family: BoundFamily, prior: Prior | None, data: object
) -> None:
    """Raise if `adjustment` does not apply to a fit of `data`, which are rows or their summary."""
    if adjustment is None:
        return
    if prior is not None:
        raise ValueError(
            "bias_reduction adjusts the maximum-likelihood estimate, so it cannot be combined with "
            "a prior. Pass only one of them."
        )
    if name := family.nonsmooth_parameter:
        raise ValueError(
            "bias_reduction needs a likelihood that is smooth in every free parameter, but an "
            f"order statistic estimates {name}. Fix it with {describe_given([name])}."
        )
    is_summary = isinstance(data, MeanStatistics)
    limit = _MAX_SIZE if is_summary else _MAX_EMPIRICAL_SIZE
    if (size := family.count_free_entries()) > limit:
        raise ValueError(
            f"bias_reduction takes at most {limit:,} parameter entries in each fit of "
            f"{family.spec.name}, but this one has {size:,}. Fit fewer columns at once."
        )
    if adjustment is compute_natural_adjustment and (not is_summary or is_curved(family)):
        raise ValueError(
            'bias_reduction="natural" needs uncensored data and a full exponential family, with '
            "any shape parameter fixed. Pass bias_reduction=True."
        )


def describe_adjustment(adjustment: ScoreAdjustment) -> str:
    """The estimator's name, for the first line of a printout."""
    suffix = " in η" if adjustment is compute_natural_adjustment else ""
    return f"bias-reduced maximum likelihood{suffix}"
