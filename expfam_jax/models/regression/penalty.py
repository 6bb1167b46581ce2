"""Priors on a regression's coefficients."""

import functools
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from ... import support
from ...backend.event_ndims import EventNdim
from ...backend.trees import pytree, sum_terms
from ...core.bound_family import BoundFamily
from ...distributions.family import Family
from ...domains.supports import Support
from ...domains.symmetries import Values
from ...priors.prior import Prior, read_prior

COEF = "coef"


@pytree
class Penalty:
    """The negated sum of the priors' log-densities. It never depends on the intercept."""

    family: Annotated[BoundFamily, EventNdim(0)]  # Names the parameters that the priors see.
    priors: tuple[Prior, ...]

    @property
    def involves_slopes(self) -> bool:
        return any(prior.uses_parameter(COEF) for prior in self.priors)

    @property
    def has_l1(self) -> bool:
        return any(prior.l1_names for prior in self.priors)

    @property
    def has_smooth_part(self) -> bool:
        """Whether there is any term but the L1 penalty."""
        return any(prior.has_smooth_part for prior in self.priors)

    @property
    def is_log_concave(self) -> bool:
        return all(prior.is_log_concave for prior in self.priors)

    def is_valid(self) -> Array:
        return jnp.all(jnp.array([prior.is_valid() for prior in self.priors]))

    def get_l1_terms(self) -> tuple[Array, Array]:
        """The location and the rate of each slope's Laplace prior."""
        return next(prior.get_l1_terms()[COEF] for prior in self.priors if prior.l1_names)

    def compute_smooth_part(self, slopes: Array, shape_params: Values) -> Array:
        """The penalty without its L1 term. `slopes` has a row for each class."""

        def compute_log_density(row: Array) -> Array:
            return sum_terms(
                prior.compute_log_density(self.family, shape_params | {COEF: row}, {COEF: 0 * row})
                for prior in self.priors
            )

        return -jax.vmap(compute_log_density)(slopes).sum()


@functools.cache
def _create_parameter_family(shape_names: Sequence[str]) -> Family:
    """A prior is read against a family's parameters. Nothing else of this family is used."""
    domains: dict[str, Support] = {COEF: support.real_vector}
    domains |= dict.fromkeys(shape_names, support.real)
    return Family(
        jnp.sum, jnp.asarray, name="glm", parameters=domains, to_natural=dict, to_parameters=dict
    )


def read_penalty(prior: object, slope_count: int, shape_names: tuple[str, ...]) -> Penalty | None:
    parts = [p for p in (prior if isinstance(prior, list | tuple) else [prior]) if p is not None]
    if not parts or not slope_count:
        return None
    family = _create_parameter_family(shape_names)._with_event_size(slope_count, "X")
    priors = (read_prior(family._bound, {COEF: p} if hasattr(p, "log_prob") else p) for p in parts)
    penalty = Penalty(family._bound, tuple(filter(None, priors)))
    if [name for part in penalty.priors for name in part.l1_names] not in ([], [COEF]):
        raise ValueError("A regression takes at most one Laplace prior, and only on coef.")
    return penalty if penalty.priors else None
