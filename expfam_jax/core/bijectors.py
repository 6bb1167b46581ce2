"""A bijection between two random variables, bound to one distribution's parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import Shape
from ..backend.forms import is_elementwise
from ..backend.primitives import substitute_primitives
from ..domains.supports import Endpoint, Interval, Support
from ..numerics.elementary import SIGMOIDS
from ..numerics.implicit import evaluate_with_slope

Transform = Callable[[Array], Array]

# The image of an integer may have this relative error, from a few roundings to float32,
_IMAGE_TOLERANCE = 3e-7
# but only up to this fraction of the distance to the next integer's image.
_MAX_SPACING_FRACTION = 1e-2
# A map is evaluated here for its limit at infinity. The square of this is still finite.
_LIMIT_ARGUMENT = 1e150


class Bijector(NamedTuple):
    """The map x = forward(y)."""

    forward: Transform
    inverse: Transform
    log_jacobian: Transform | None = None
    is_discrete: bool = False

    def compute_preimage(self, x: Array) -> Array:
        """Return y. A discrete y is rounded if only the rounding error in x makes it fractional."""
        y = self.inverse(x)
        if not self.is_discrete:
            return y
        integer = jnp.round(y)
        tolerance = jnp.minimum(
            _IMAGE_TOLERANCE * jnp.abs(x),
            _MAX_SPACING_FRACTION * jnp.abs(self.forward(integer + 1) - x),
        )
        return jnp.where(jnp.abs(self.forward(integer) - x) <= tolerance, integer, y)

    def compute_log_jacobian(self, y: Array) -> Array:
        """Return log |dx/dy|, or 0 for a mass function."""
        if self.is_discrete:
            return jnp.zeros(())
        if self.log_jacobian is not None:
            return jnp.asarray(self.log_jacobian(y), float)

        def map_forward(y: Array) -> Array:
            return substitute_primitives(self.forward, y, SIGMOIDS)[0]

        if y.ndim and not is_elementwise(self.forward, y):
            return jnp.linalg.slogdet(jax.jacfwd(map_forward)(y))[1]
        return jnp.log(jnp.abs(evaluate_with_slope(map_forward, y)[1])).sum()

    def map_endpoints(self, low: Endpoint, high: Endpoint) -> Array:
        """Return the images of `low` and `high`, in that order."""
        endpoints = jnp.array([low, high], float)
        images = jax.vmap(self.forward)(endpoints)
        # A formula such as y/(1 + y) has a limit at infinity, but evaluates to NaN there.
        limits = jax.vmap(self.forward)(jnp.clip(endpoints, -_LIMIT_ARGUMENT, _LIMIT_ARGUMENT))
        return lax.stop_gradient(jnp.where(jnp.isnan(images), limits, images))

    def compute_interval_preimage(
        self, low: Array, high: Array, base: Support
    ) -> tuple[Array, Array]:
        """Return the bounds on y for low ≤ x ≤ high, which may extend past the image of `base`."""
        first, last = self.map_endpoints(base.low, base.high)
        direction = jnp.where(first < last, 1.0, -1.0)
        safe_x = self.forward(base.get_example(None))

        def invert_bound(x: Array) -> Array:
            is_before, is_after = (
                direction * x <= direction * first,
                direction * x >= direction * last,
            )
            y = self.compute_preimage(jnp.where(is_before | is_after, lax.stop_gradient(safe_x), x))
            return jnp.where(is_before, base.low, jnp.where(is_after, base.high, y))

        bounds = invert_bound(low), invert_bound(high)
        return jnp.where(direction > 0, *bounds), jnp.where(direction > 0, *bounds[::-1])

    def compute_image(self, base: Support) -> Support:
        """Return a set that contains the image of `base`."""
        if base.ndim:
            return _FiniteArrays(base)
        return _ImageInterval(self.map_endpoints(base.low, base.high))


class _ImageInterval(Interval):
    """The interval between two computed endpoints, in either order, which may be infinite."""

    def __init__(self, endpoints: Array) -> None:
        super().__init__(-math.inf, math.inf)
        self.low, self.high, self.bounded = endpoints.min(), endpoints.max(), (True, True)


class _FiniteArrays(Support):
    """Every finite array of the shape of `base`. The inverse gives NaN outside the image."""

    def __init__(self, base: Support) -> None:
        self.base, self.ndim = base, base.ndim

    def get_shape(self, size: int | None) -> Shape:
        return self.base.get_shape(size)

    def contains_value(self, x: Array) -> Array:
        return jnp.all(jnp.isfinite(x))

    def get_example(self, size: int | None) -> Array:
        return self.base.get_example(size)
