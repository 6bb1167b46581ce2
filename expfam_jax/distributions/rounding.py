"""Errors for host parameters that a float32 program would round to a different distribution."""

from typing import NoReturn

import jax
import numpy as np

from ..backend.trees import Tree, is_traced
from ..core.bound_distribution import BoundDistribution
from ..core.bound_family import BoundFamily
from ..derived.evaluation import evaluate_batch
from ..derived.information import compute_kl_divergence
from ..domains.supports import Interval, Support
from ..inputs.messages import describe_index, find_first_true

# Rounding may move a distribution by this many standard deviations.
MAX_ROUNDING_SHIFT = 0.01
# It may change a parameter's distance from a boundary by this fraction, as it does for 1 − 1e-7.
_MAX_DISTANCE_CHANGE = 0.25

type HostValues = dict[str, np.ndarray]


def _round_to_float32(exact: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    # XLA reads subnormal numbers as zero.
    return np.where(np.abs(rounded) < np.finfo(np.float32).tiny, np.float32(0), rounded)


def _measure_error(exact: np.ndarray) -> np.ndarray:
    rounded = _round_to_float32(exact)
    return np.abs(np.subtract(rounded, exact, where=np.isfinite(rounded), out=np.zeros_like(exact)))


def _is_location(domain: Support) -> bool:
    return isinstance(domain, Interval) and not any(domain.bounded)


def _raise_rounding_error(
    family: BoundFamily, name: str, exact: np.ndarray, is_lost: np.ndarray
) -> NoReturn:
    index = find_first_true(np.asarray(is_lost))
    raise ValueError(
        f"{family.spec.name}'s {name} is {float(exact[index])!r}{describe_index(index)}, "
        f"which float32 rounds to {float(_round_to_float32(exact)[index])!r}. That changes the "
        "distribution. Set jax.config.update('jax_enable_x64', True), or shift or rescale the "
        "variable. To accept the rounding, pass the value as float32."
    )


def select_inexact(values: dict[str, object]) -> HostValues:
    """Return the host values that a float32 program would round. With x64 there are none."""
    if jax.enable_x64.value:
        return {}
    return {
        name: np.asarray(value, float)
        for name, value in values.items()
        if isinstance(value, float | int)
        or (isinstance(value, np.ndarray) and value.dtype != np.float32)
        if np.asarray(value).dtype.kind != "c"
    }


def check_boundary_rounding(family: BoundFamily, host_values: HostValues) -> None:
    """Raise if a value overflows, or is rounded onto or well towards an end of its domain."""
    for name, exact in host_values.items():
        domain, rounded = family.spec.domains[name], _round_to_float32(exact)
        allows_infinity = (
            isinstance(domain, Interval) and any(domain.closed) and not domain.bounded[1]
        )
        is_lost = np.isinf(rounded) & np.isfinite(exact) & (not allows_infinity)
        if domain.is_integer:
            is_lost |= (np.abs(exact) >= 2**31) & (rounded != exact)
        elif domain.ndim < 2 and not _is_location(domain):
            # On a simplex, the other entries hold the distance from 1.
            for end in (domain.low,) if domain.ndim else (domain.low, domain.high):
                # An infinite value at an infinite end has no distance, and loses nothing.
                with np.errstate(invalid="ignore"):
                    is_lost |= _measure_error(exact) > _MAX_DISTANCE_CHANGE * np.abs(exact - end)
        if is_lost.any():
            _raise_rounding_error(family, name, exact, is_lost)


def check_location_rounding(family: BoundFamily, host_values: HostValues) -> None:
    """Raise if a location of unknown scale moves by more than `MAX_ROUNDING_SHIFT`."""
    for name, exact in host_values.items():
        is_lost = _measure_error(exact) > MAX_ROUNDING_SHIFT
        if _is_location(family.spec.domains[name]) and is_lost.any():
            # A power of ten is a conventional limit, and not a measurement.
            is_lost &= np.log10(np.maximum(np.abs(exact), 1.0)) % 1 != 0
            if is_lost.any():
                _raise_rounding_error(family, name, exact, is_lost)


def check_distribution_rounding(distribution: BoundDistribution, host_values: HostValues) -> None:
    """Raise if rounding moves the distribution by more than `MAX_ROUNDING_SHIFT`."""
    family, domains = distribution.family, distribution.family.spec.domains
    scales = [
        np.sqrt(np.abs(np.diagonal(exact, 0, -2, -1))) if domains[name].ndim == 2 else exact
        for name, exact in host_values.items()
        if not _is_location(domains[name])
    ]
    min_scale = min((scale.min(initial=1.0) for scale in scales), default=1.0)
    for name, exact in host_values.items():
        # This cheap bound precedes the divergence. A count's scale is its square root.
        scale = min_scale if _is_location(domains[name]) else np.sqrt(np.abs(exact))
        is_suspect = _measure_error(exact) > MAX_ROUNDING_SHIFT * scale
        if is_suspect.any() and _has_moved(distribution, host_values):
            _raise_rounding_error(family, name, exact, is_suspect)


def _has_moved(distribution: BoundDistribution, host_values: HostValues) -> bool:
    others = {name: value for name, value in distribution.values.items() if name not in host_values}
    if is_traced((distribution.family, others)):
        check_location_rounding(distribution.family, host_values)
        return False
    rounded = {name: _round_to_float32(exact) for name, exact in host_values.items()}
    versions: Tree = host_values, rounded
    pair = [BoundDistribution(distribution.family, others | values) for values in versions]
    with jax.core.eval_context():
        divergence = np.asarray(evaluate_batch(compute_kl_divergence, pair))
    return bool(np.any(divergence > MAX_ROUNDING_SHIFT**2 / 2))
