"""Compact sets of vectors, which integrate a density and draw from it in up to three dimensions."""

import abc
import math
from typing import ClassVar, Self, TypeGuard, override

import jax.numpy as jnp
from jax import Array

from ..backend.batching import Shape
from ..numerics import cubature
from ..numerics.integral import Integrand, Total
from ..numerics.starting_points import generate_irregular_values
from .supports import Support


class Manifold(Support):
    """A set with no boundary. Its methods that take an integrand need the `event_size`."""

    ndim = 1
    name: ClassVar[str]  # In `ef.support`.
    constraint_count: ClassVar[int]  # The number of entries, minus the dimension of the set.

    def __init__(self, event_size: int | None = None) -> None:
        self.event_size = event_size

    def __call__(self, size: int) -> Self:
        """Return the set of the vectors that have `size` entries."""
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"ef.support.{self.name} takes a number of entries, but got {size!r}.")
        return type(self)(self.infer_event_size((int(size),)))

    def get_shape(self, size: int | None) -> Shape:
        return super().get_shape(self.event_size or size)

    def infer_event_size(self, shape: Shape) -> int:
        if shape[-1] <= self.constraint_count:
            raise ValueError(
                f"A point on a {self.name} needs at least {self.constraint_count + 1} entries, "
                f"but has {shape[-1]}."
            )
        return shape[-1]

    def with_event_size(self, size: int | None) -> Self:
        return self if self.event_size or size is None else type(self)(size)

    @property
    def is_integrable(self) -> bool:
        return (self.event_size or 0) - self.constraint_count <= cubature.MAX_AXIS_COUNT

    def require_integrable(self) -> None:
        if not self.is_integrable:
            limit = cubature.MAX_AXIS_COUNT + self.constraint_count
            raise ValueError(
                f"Without a log_partition, a point on a {self.name} may have at most {limit} "
                f"entries, but has {self.event_size}. Write a log_partition or, if the points are "
                f"shorter, give their length as in support=ef.support.{self.name}({limit - 1})."
            )

    @abc.abstractmethod
    def create_chart(self, integrand: Integrand) -> cubature.Chart:
        """Return coordinates that suit this `integrand`."""

    def compute_total(self, integrand: Integrand) -> Total:
        self.require_integrable()
        return cubature.integrate_chart(integrand, self.create_chart(integrand))

    def compute_mean(self, integrand: Integrand) -> Total:
        """`compute_total`, for an integrand whose factor is any smooth function of the entries."""
        return self.compute_total(integrand)

    def build_envelope(self, integrand: Integrand) -> cubature.Envelope:
        """Return a sampler of the density that is proportional to `integrand`."""
        self.require_integrable()
        return cubature.build_envelope(integrand, self.create_chart(integrand))


def can_integrate_manifold(support: Support) -> TypeGuard[Manifold]:
    return isinstance(support, Manifold) and support.is_integrable


class Torus(Manifold):
    """Vectors of angles in radians, in any range. Draws and moments refer to [−π, π]."""

    description = "the vectors of finite angles"
    name, constraint_count, low, high = "torus", 0, -math.pi, math.pi

    def contains_value(self, x: Array) -> Array:
        return jnp.isfinite(x).all()

    def get_example(self, size: int | None) -> Array:
        return jnp.zeros(self.get_shape(size))

    def get_probe_value(self, u: Array | float, size: int | None) -> Array:
        return jnp.asarray(u * generate_irregular_values(*self.get_shape(size)))

    def create_chart(self, integrand: Integrand) -> cubature.Chart:
        return cubature.TorusChart(*self.get_shape(None))

    @override
    def compute_mean(self, integrand: Integrand) -> Total:
        return cubature.integrate_chart(integrand, cubature.OpenTorusChart(*self.get_shape(None)))
