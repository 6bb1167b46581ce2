"""The public divergences between two distributions."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jax import Array

from ..backend.event_ndims import get_event_ndims
from ..backend.trees import sum_terms
from ..derived import information
from ..derived.boundary import differentiate_information
from ..derived.embeddings import MAX_STATISTIC_SIZE
from ..derived.evaluation import evaluate_batch
from ..derived.nesting import compare_nested, find_nesting
from ..inputs.labels import LabelError
from ..inputs.relabelling import align_pair
from ..inputs.validation import check_broadcast
from . import gaussian_divergences
from .base import Independent
from .distribution import Distribution, check_equal_constants, read_pair
from .product import DistributionLike, pair_factors


class UnrelatedFamiliesError(ValueError):
    """The two distributions have no common family in which to derive a divergence."""


class _Divergence(NamedTuple):
    within_family: Callable[..., Array]
    between_gaussians: Callable[..., Array]


_KL = _Divergence(
    information.compute_kl_divergence, gaussian_divergences.compute_gaussian_divergence
)
_CROSS_ENTROPY = _Divergence(
    information.compute_cross_entropy, gaussian_divergences.compute_gaussian_cross_entropy
)


def _compare_within_family(divergence: _Divergence, p: Distribution, q: Distribution) -> Array:
    q, _ = read_pair(p, q)
    support = p.family.spec.static_support
    if support.ndim and not support.is_discrete:
        check_equal_constants(p, q, information.list_fixed_constants(p._bound))
    dists = [p._bound, q._bound]
    return evaluate_batch(divergence.within_family, dists, one_sided=differentiate_information)


def _check_shapes(p: Distribution | Independent, q: Distribution | Independent) -> None:
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"Both must have one event shape, not {p.event_shape} and {q.event_shape}."
        )
    check_broadcast((p, q), get_event_ndims((p, q)), "the two distributions")


def _compare_factors(divergence: _Divergence, p: Distribution, q: Distribution) -> Array:
    if p.family.spec is q.family.spec:
        return _compare_within_family(divergence, p, q)
    q, p = align_pair(p, q)[0], p.drop_labels()
    _check_shapes(p, q)
    if all(map(gaussian_divergences.is_gaussian_vector, (p, q))):
        return divergence.between_gaussians(p, q.drop_labels())
    if (nesting := find_nesting(p.family._bound, q.family._bound)) is None:
        limit = f" T may have up to {MAX_STATISTIC_SIZE} entries." if p.event_shape else ""
        raise UnrelatedFamiliesError(
            "Both must be of one family, or one family must be a special case of the other on the "
            f"same support, but they are {p.family.spec.name} and {q.family.spec.name}.{limit} "
            "For a Monte Carlo estimate, use p.sample_and_log_prob and q.log_prob."
        )
    return evaluate_batch(
        compare_nested,
        [p._bound, q._bound],
        one_sided=differentiate_information,
        compare=divergence.within_family,
        nesting=nesting,
    )


def _get_entry_names(distribution: Distribution | Independent) -> tuple[Hashable, ...] | None:
    base = distribution.base if isinstance(distribution, Independent) else distribution
    return getattr(base, "column_names", None)


def _compare_independent(divergence: _Divergence, p: Any, q: Any) -> Array:
    if isinstance(p, Independent) and isinstance(q, Independent) and p.ndim == q.ndim:
        _check_shapes(p, q)
        return p._sum_entries(_compare_distributions(divergence, p.base, q.base))
    if not (
        gaussian_divergences.is_gaussian_vector(p) and gaussian_divergences.is_gaussian_vector(q)
    ):
        raise UnrelatedFamiliesError(
            "Both must come from to_independent with the same ndim, unless both are Gaussian "
            f"vectors, but they are {p!r} and {q!r}."
        )
    _check_shapes(p, q)
    first, second = map(_get_entry_names, (p, q))
    if first and second and first != second:
        raise LabelError(
            f"Both must have the same labels in the same order, not {first} and {second}."
        )
    return divergence.between_gaussians(p.drop_labels(), q.drop_labels())


def _compare_distributions(divergence: _Divergence, p: Any, q: Any) -> Array:
    p, q = (d.base if isinstance(d, Independent) and not d.ndim else d for d in (p, q))
    if isinstance(p, Independent) or isinstance(q, Independent):
        return _compare_independent(divergence, p, q)
    return sum_terms(_compare_factors(divergence, *pair) for pair in pair_factors(p, q))


def kl_divergence(p: DistributionLike | Independent, q: DistributionLike | Independent) -> Array:
    """Compute the Kullback-Leibler divergence KL(p ‖ q) = E_p[log p(x) − log q(x)].

    >>> import expfam_jax as ef
    >>> round(float(ef.kl_divergence(ef.Normal(0.0, 1.0), ef.Normal(1.0, 1.0))), 6)
    0.5

    Args:
        p: the distribution under which the expectation is taken.
        q: a distribution whose batch broadcasts against that of `p`. Its family is that of `p`, or
            one of the two is a special case of the other, as the Exponential is of the Gamma.

    Returns:
        The divergence in nats, with the broadcast batch shape.
    """
    return _compare_distributions(_KL, p, q)


def cross_entropy(p: DistributionLike | Independent, q: DistributionLike | Independent) -> Array:
    """Compute the cross entropy −E_p[log q(x)].

    >>> import expfam_jax as ef
    >>> round(float(ef.cross_entropy(ef.Exponential(1.0), ef.Exponential(1.0))), 6)
    1.0

    Args:
        p: the distribution under which the expectation is taken.
        q: a distribution, as for `kl_divergence`.

    Returns:
        The cross entropy in nats, with the broadcast batch shape.
    """
    return _compare_distributions(_CROSS_ENTROPY, p, q)
