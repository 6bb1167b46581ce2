"""How a plain, a truncated and a transformed family differ. `BoundFamily` delegates to these.

`zero_modified.py` adds the zero-inflated and hurdle variants.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING

from jax import Array

from ..backend.primitives import substitute_primitives
from ..backend.trees import Tree, substitute_safe_input
from ..domains.supports import Support
from ..domains.truncated_support import TruncatedSupport
from ..numerics.elementary import ALL_KERNELS
from .bijectors import Bijector

if TYPE_CHECKING:
    from .bound_family import BoundFamily
    from .spec import FamilySpec, Function, SupportSource
    from .zero_modified import ZeroModified

# The constants that hold a truncated family's bounds.
BOUNDS = ("low", "high")
# The parameter of a zero-inflated or hurdle family, and its alternative form.
ZERO_PROBS, ZERO_LOGITS = "zero_probs", "zero_logits"


class Variant:
    """A plain family, whose T and h take the observation itself, on the declared support."""

    @property
    def is_truncated(self) -> bool:
        """Whether this family was truncated, or one that it was transformed from."""
        return False

    @property
    def parent_spec(self) -> FamilySpec | None:
        """The family that this one was directly truncated from."""
        return None

    @property
    def base_spec(self) -> FamilySpec | None:
        """The family that this one was transformed from."""
        return None

    @property
    def zero_modifier(self) -> ZeroModified | None:
        """The zero-inflated or hurdle variant whose T and η this family has."""
        return None

    def get_constructor(self, spec: FamilySpec) -> tuple[Function, tuple[object, ...]] | None:
        """Return a function and its arguments, if they give this very `spec` in any process."""
        parent = self.parent_spec
        return (getattr, (parent, "truncation")) if parent and parent.truncation is spec else None

    def truncate_variant(self, spec: FamilySpec) -> Variant:
        """Return the variant of the truncation of `spec`."""
        return Truncated(spec)

    def get_observed_source(self, spec: FamilySpec) -> SupportSource | None:
        """Return the declared set of the observations, before any truncation."""
        return spec.support

    def has_moving_boundary(self, spec: FamilySpec) -> bool:
        support = spec.static_support
        return not (isinstance(spec.support, Support) or support.is_discrete or support.ndim)

    def apply_bounds(self, family: BoundFamily, support: Support) -> Support:
        return support

    def get_support(self, family: BoundFamily) -> Support:
        return self.apply_bounds(family, family.resolve_support(family.spec.support))

    def get_observed_support(self, family: BoundFamily) -> Support:
        return self.get_support(family)

    def get_base_family(self, family: BoundFamily) -> BoundFamily:
        raise TypeError(f"{family.spec.name} is not a transformed family.")

    def create_bijector(self, family: BoundFamily) -> Bijector:
        raise TypeError(f"{family.spec.name} is not a transformed family.")

    def transform_forward(self, family: BoundFamily, y: Array) -> Array:
        return y

    def transform_inverse(
        self, family: BoundFamily, x: Array, values: Tree
    ) -> tuple[Array, Array | float, Array]:
        is_inside = family.observed_support.contains_in_closure(x)
        x = substitute_safe_input(is_inside, x, family.get_example(), (family.fixed_params, values))
        return x, 0.0, is_inside


@dataclasses.dataclass(frozen=True, eq=False)
class Truncated(Variant):
    """The family `parent` between the constants in `BOUNDS`."""

    parent: FamilySpec

    @property
    def is_truncated(self) -> bool:
        return True

    @property
    def parent_spec(self) -> FamilySpec:
        return self.parent

    def has_moving_boundary(self, spec: FamilySpec) -> bool:
        return not spec.static_support.is_discrete

    def apply_bounds(self, family: BoundFamily, support: Support) -> Support:
        return TruncatedSupport(support, *family.get_truncation_bounds())


@dataclasses.dataclass(frozen=True, eq=False)
class Transformed(Variant):
    """The family of x = forward(y), where y is of `base`. The spec's functions all describe y."""

    base: FamilySpec
    forward: Function
    inverse: Function
    log_jacobian: Function | None
    support: SupportSource | None  # The set of x. By default it is the image of the set of y.

    @property
    def is_truncated(self) -> bool:
        return self.base.is_truncated

    @property
    def base_spec(self) -> FamilySpec:
        return self.base

    @property
    def zero_modifier(self) -> ZeroModified | None:
        return self.base.variant.zero_modifier

    def truncate_variant(self, spec: FamilySpec) -> Variant:
        return TruncatedTransformed(
            self.base.truncation, self.forward, self.inverse, self.log_jacobian, self.support, spec
        )

    def get_observed_source(self, spec: FamilySpec) -> SupportSource | None:
        return self.support

    def has_moving_boundary(self, spec: FamilySpec) -> bool:
        if self.is_truncated:
            return not spec.static_support.is_discrete
        adds_constants = spec.constants != self.base.constants
        is_moved = adds_constants and not isinstance(self.support, Support)
        return is_moved or self.base.has_moving_boundary

    def get_support(self, family: BoundFamily) -> Support:
        return family.base_family.support if self.is_truncated else super().get_support(family)

    def get_observed_support(self, family: BoundFamily) -> Support:
        if self.support is None:
            support = family.bijector.compute_image(family.base_family.observed_support)
        else:
            support = family.resolve_support(self.support)
        return self.apply_bounds(family, support)

    def get_base_family(self, family: BoundFamily) -> BoundFamily:
        names = self.base.domains
        fixed_params = {name: value for name, value in family.fixed_params.items() if name in names}
        return family.with_spec(self.base, fixed_params)

    def create_bijector(self, family: BoundFamily) -> Bijector:
        def bind_constants(function: Function) -> Function:
            return functools.partial(family.call_with_constants, function)

        return Bijector(
            bind_constants(self.forward),
            bind_constants(self.inverse),
            self.log_jacobian and bind_constants(self.log_jacobian),
            family.spec.static_support.is_discrete,
        )

    def transform_forward(self, family: BoundFamily, y: Array) -> Array:
        return family.bijector.forward(family.base_family.transform_forward(y))

    def transform_inverse(
        self, family: BoundFamily, x: Array, values: Tree
    ) -> tuple[Array, Array | float, Array]:
        x, _, is_inside = super().transform_inverse(family, x, values)
        bijector = family.bijector
        y = substitute_primitives(bijector.compute_preimage, x, ALL_KERNELS)[0]
        base = family.base_family
        argument, base_log_jacobian, is_inside_base = base.transform_inverse(y, values)
        others = family.fixed_params, values
        y = substitute_safe_input(is_inside_base, y, base.get_example(), others)
        log_jacobian = substitute_primitives(bijector.compute_log_jacobian, y, ALL_KERNELS)[0]
        return argument, base_log_jacobian + log_jacobian, is_inside & is_inside_base


@dataclasses.dataclass(frozen=True, eq=False)
class TruncatedTransformed(Truncated, Transformed):
    """A transformed family with bounds on x. Its base is truncated at their preimages."""

    def get_base_family(self, family: BoundFamily) -> BoundFamily:
        fixed_params = super().get_base_family(family).fixed_params
        parent = family.with_spec(self.parent, family.fixed_params)
        low, high = family.get_truncation_bounds()
        base_support = parent.base_family.observed_support
        bounds = family.bijector.compute_interval_preimage(low, high, base_support)
        return family.with_spec(self.base, fixed_params | dict(zip(BOUNDS, bounds, strict=True)))
