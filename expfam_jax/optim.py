"""Natural-gradient steps in η, as optax transformations.

Each takes a family, and then the parameters are its η, with any batch axes. Or it takes a pytree
of families that is a prefix of the parameters, with None for parts that it should not transform.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy import optax

from .backend.chunking import map_in_chunks
from .backend.event_ndims import get_event_ndims
from .backend.precision import jit_in_float64
from .backend.reductions import is_true_for_all
from .backend.trees import Tree, add_scaled, select_tree
from .core.bound_distribution import create_from_natural, is_valid
from .core.bound_family import BoundFamily
from .core.curved import require_full_family
from .core.inspection import get_series_chunk_size
from .distributions.family import Family, get_natural_event_ndims
from .distributions.product import Product
from .solver.natural_gradient import solve_fisher

__all__ = ["keep_in_domain", "natural_gradient", "scale_by_fisher"]

# Below this fraction of its length, a step that still leaves the domain is dropped.
_MIN_STEP_LENGTH = 0.5**60


def natural_gradient(
    family: Tree, learning_rate: optax.ScalarOrSchedule = 1.0
) -> optax.GradientTransformation:
    """Descend by `learning_rate` times F⁻¹∇, with a shorter step where η would leave its domain.

    To put momentum or clipping between the parts, chain `scale_by_fisher` and `keep_in_domain`.

    >>> import jax, optax, expfam_jax as ef
    >>> def loss(eta):
    ...     return ef.kl_divergence(ef.Gamma.from_natural(eta), ef.Gamma(3.0, 2.0))
    >>> optimizer, eta = ef.optim.natural_gradient(ef.Gamma), ef.Gamma(1.0, 1.0).natural()
    >>> step, _ = optimizer.update(jax.grad(loss)(eta), optimizer.init(eta), eta)
    >>> [round(float(entry), 4) for entry in optax.apply_updates(eta, step)]
    [3.0, -2.0]

    Args:
        family: a family, whose η is the parameters; or a pytree of families that is a prefix of
            the parameters, with None for each part that takes plain gradient steps.
        learning_rate: a number or an optax schedule.

    Returns:
        An optax transformation. Its `update` requires the parameters.
    """
    steps = scale_by_fisher(family), optax.scale_by_learning_rate(learning_rate)
    return optax.chain(*steps, keep_in_domain(family))


def scale_by_fisher(family: Tree) -> optax.GradientTransformation:
    """Multiply gradients in η by the inverse of the Fisher information, which is never formed.

    Args:
        family: as for `natural_gradient`.

    Returns:
        A stateless optax transformation.
    """
    return _create_transformation(_solve_fisher, family)


def keep_in_domain(family: Tree) -> optax.GradientTransformation:
    """Shorten each distribution's step until its η stays in the domain. Put it last in a chain.

    Args:
        family: as for `natural_gradient`.

    Returns:
        A stateless optax transformation.
    """
    return _create_transformation(_shorten_step, family)


# Maps one distribution's family, η, update and the dtypes of η's leaves to a new update.
type _Rule = Callable[[BoundFamily, Tree, Tree, tuple[np.dtype, ...]], Tree]


def _solve_fisher(family: BoundFamily, eta: Tree, gradient: Tree, _: object) -> Tree:
    return solve_fisher(family, eta, gradient)


def _shorten_step(family: BoundFamily, eta: Tree, step: Tree, dtypes: tuple[np.dtype, ...]) -> Tree:
    """A step that leaves the domain goes under half of the way to its boundary. NaN becomes 0."""

    def try_half_length(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = state[0] / 2
        leaves, structure = jax.tree.flatten(add_scaled(eta, length, step))
        # η must still be inside once it has been rounded to the parameters' dtype.
        rounded = [
            lax.reduce_precision(leaf, info.nexp, info.nmant)
            for leaf, info in zip(leaves, map(jnp.finfo, dtypes), strict=True)
        ]
        moved = create_from_natural(family, jax.tree.unflatten(structure, rounded))
        return length, ~is_valid(moved)

    length, is_outside = lax.while_loop(
        lambda state: state[1] & (state[0] > _MIN_STEP_LENGTH),
        try_half_length,
        (jnp.array(2.0), jnp.array(True)),
    )
    step = jax.tree.map(lambda entry: jnp.where(length < 1, length / 2, 1.0) * entry, step)
    is_dropped = is_outside | ~is_true_for_all(jnp.isfinite, step)
    return select_tree(is_dropped, jax.tree.map(jnp.zeros_like, step), step)


@jit_in_float64
def _map_rule(
    family: BoundFamily, eta: Tree, update: Tree, *, rule: _Rule, dtypes: tuple[np.dtype, ...]
) -> Tree:
    event_ndims = get_natural_event_ndims(family)
    event_ndims += event_ndims[len(get_event_ndims(family)) :]
    return map_in_chunks(
        lambda family, eta, update: rule(family, eta, update, dtypes),
        (family, eta, update),
        event_ndims,
        get_series_chunk_size(family),
    )


def _is_family(node: object) -> bool:
    return node is None or isinstance(node, Family | Product)


def _create_transformation(rule: _Rule, families: Tree) -> optax.GradientTransformation:
    if not all(map(_is_family, jax.tree.leaves(families, is_leaf=_is_family))):
        raise TypeError(
            f"This takes a family such as ef.Gamma, or a pytree of them, not {families!r}."
        )

    def transform_update(family: Family | Product | None, update: Tree, eta: Tree) -> Tree:
        if family is None:
            return update
        if isinstance(family, Product):
            factors = list(map(transform_update, family.factors, update, eta, strict=True))
            return factors if isinstance(update, list) else tuple(factors)
        family, eta = family._read_natural(eta, "The parameters")
        require_full_family(family._bound, "A natural gradient")
        _, arrays = family._read_natural(update, "The updates")
        dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(eta))
        result = _map_rule(family._bound, eta, arrays, rule=rule, dtypes=dtypes)
        return jax.tree.unflatten(jax.tree.structure(update), jax.tree.leaves(result))

    def transform_updates(updates: Tree, params: Tree) -> Tree:
        if params is None:
            raise ValueError("A natural gradient needs η: call update(gradients, state, params).")
        return jax.tree.map(transform_update, families, updates, params, is_leaf=_is_family)

    return optax.stateless(transform_updates)
