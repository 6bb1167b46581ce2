"""The wider ranges of a truncated family's parameters.

Truncation can make the integral converge where the untruncated one does not, as at a negative rate
on a bounded interval. A range extends past an open end if the parameters still describe η one to
one there. Whether given values define a distribution then depends on the bounds.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.host import evaluate_on_host
from ..domains.supports import Domain, Interval, Support
from ..domains.symmetries import Values

# The distances past an end at which a parameterization is tested.
_PROBE_DISTANCES = (0.0, 0.3, 2.7)
# A parameter is recovered from η if it has a smaller error.
_ROUND_TRIP_TOLERANCE = 1e-9
# A search that ends at a smaller coordinate has converged to the end itself.
_END_TOLERANCE = 1e-7


def find_extended_domains(
    domains: Mapping[str, Support], names: Sequence[str], recover: Callable[[Values], Values]
) -> dict[str, Interval]:
    """Return the wider interval of each of `names` that has one.

    `recover` converts values of all the parameters in `domains` to η and back, or else to NaN.
    """

    def can_pass_end(name: str, end: float, outward: int) -> bool:
        def measure_errors() -> list[Array]:
            examples = {key: domain.get_example(None) for key, domain in domains.items()}
            probes = [examples | {name: jnp.asarray(end + outward * d)} for d in _PROBE_DISTANCES]
            return [value - probe[key] for probe in probes for key, value in recover(probe).items()]

        return bool(np.all(np.abs(evaluate_on_host(measure_errors)) < _ROUND_TRIP_TOLERANCE))

    extended = {}
    for name in names:
        if not isinstance(domain := domains[name], Interval):
            continue
        ends = float(domain.low), float(domain.high)
        low, high = (
            outward * math.inf
            if math.isfinite(end) and not is_closed and can_pass_end(name, end, outward)
            else end
            for end, is_closed, outward in zip(ends, domain.closed, (-1, 1), strict=True)
        )
        if (low, high) != ends:
            extended[name] = Interval(low, high, closed=domain.closed)
    return extended


class ExtendedCoordinate:
    """A parameter's coordinate u, of a kind that the sign of `unit` selects for each fit.

    At 0 it is that of the `usual` range. Above 0 it covers the `extended` range; on the whole line,
    x is end + unit · sinh u. Below 0 the distance from the end is −unit · u², which makes an
    estimate on that end an ordinary minimum.
    """

    def __init__(self, usual: Domain, extended: Interval, unit: Array) -> None:
        self.usual, self.extended, self.unit = usual, extended, unit
        pairs = (usual.low, extended.low), (usual.high, extended.high)
        self.ends = [end for end, new_end in pairs if end != new_end]
        self.end, self.inward = self.ends[0], 1.0 if usual.low != extended.low else -1.0

    def measure_distance(self, x: Array) -> Array:
        """Return the distance to the nearest end that the extended range passes."""
        return jnp.abs(x - jnp.array(self.ends)).min()

    def reflect_value(self, x: Array) -> Array:
        return 2 * self.end - x

    def is_on_end(self, u: Array) -> Array:
        return (self.unit < 0) & (jnp.abs(u) < _END_TOLERANCE)

    def from_unconstrained(self, u: Array) -> Array:
        usual = self.usual.from_unconstrained(jnp.where(self.unit == 0, u, 0.0))
        if any(self.extended.bounded):
            extended = self.extended.from_unconstrained(u)
        else:
            extended = self.end + self.unit * jnp.sinh(u)
        squared = self.end - self.inward * self.unit * u * u
        return jnp.where(self.unit == 0, usual, jnp.where(self.unit > 0, extended, squared))

    def to_unconstrained(self, x: Array) -> Array:
        inside = jnp.where(self.unit == 0, x, self.usual.get_example(None))
        ratio = (x - self.end) / jnp.where(self.unit == 0, 1.0, self.unit)
        is_line = not any(self.extended.bounded)
        extended = jnp.arcsinh(ratio) if is_line else self.extended.to_unconstrained(x)
        squared = jnp.sqrt(jnp.where(self.unit < 0, jnp.abs(ratio), 1.0))
        other = jnp.where(self.unit > 0, extended, squared)
        return jnp.where(self.unit == 0, self.usual.to_unconstrained(inside), other)
