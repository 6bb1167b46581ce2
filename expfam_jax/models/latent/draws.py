"""Draws from a mixture, alone or with their log-densities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.batching import Shape, broadcast_batch, broadcast_map
from ...backend.event_ndims import get_event_ndims
from ...backend.precision import jit_in_float64
from ...backend.trees import Tree, fill_nan_unless, is_float
from ...core.bound_distribution import BoundDistribution
from ...derived.sampling import replace_invalid
from ...derived.scored_draws import list_statistic_ndims, sample_statistics, score_statistic
from ...distributions.distribution import Distribution
from ...distributions.product import DistributionLike
from ...families.categorical import Categorical
from .mixing import Mixing, Terms


def _select_draws(
    mixing: Mixing,
    components: DistributionLike,
    key: Array,
    shape: Shape,
    draw: Callable[[DistributionLike, Array], Tree],
) -> tuple[Array, Tree]:
    """The component of each draw, and the result of `draw` for it."""
    batch = np.broadcast_shapes(mixing.values.shape, components.batch_shape)
    keys = jax.random.split(key, batch[-1] + 1)
    labels = Categorical(probs=jnp.broadcast_to(mixing.get_weights(), batch)).sample(
        keys[-1], shape
    )
    return labels, draw_by_labels(labels, components, keys[:-1], batch, draw)


def draw_by_labels(
    labels: Array,
    components: DistributionLike,
    keys: Array,
    batch: Shape,
    draw: Callable[[DistributionLike, Array], Tree],
) -> Tree:
    """The result of `draw` for the component that each label names. `batch` ends in their number.

    It takes one component at a time, so that memory does not grow with their number.
    """
    components = broadcast_batch(components, get_event_ndims(components), batch)

    def draw_component(j: Array) -> Tree:
        return draw(components[..., j], keys[j])

    def replace_draws(j: Array, draws: Tree) -> Tree:
        def select_leaf(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(labels == j, range(labels.ndim, new.ndim)), new, old)

        return jax.tree.map(select_leaf, draw_component(j), draws)

    # Invalid weights give a label of −1, whose draw keeps these values.
    shapes = jax.eval_shape(draw_component, 0)
    initial = jax.tree.map(lambda a: jnp.full_like(a, jnp.nan if is_float(a) else -1), shapes)
    return jax.lax.fori_loop(0, batch[-1], replace_draws, initial)


@jax.jit(static_argnums=3)
def draw_samples(mixing: Mixing, components: DistributionLike, key: Array, shape: Shape) -> Array:
    return _select_draws(mixing, components, key, shape, lambda d, key: d.sample(key, shape))[1]


@jax.jit(static_argnums=3)
def draw_with_own_log_prob(
    mixing: Mixing, components: DistributionLike, key: Array, shape: Shape
) -> tuple[Array, tuple[Array, Array]]:
    """The component of each draw; and the draw, with its log-density under that component."""
    return _select_draws(
        mixing, components, key, shape, lambda d, k: d.sample_and_log_prob(k, shape)
    )


def sum_with_own_term(terms: Terms, mixing: Mixing, labels: Array, log_prob: Array) -> Array:
    """The log of the total of `terms`, in which each draw's own density is `exp(log_prob)`."""
    is_own = labels[..., None] == jnp.arange(terms.logs.shape[-1])
    logs = jnp.where(is_own, mixing.to_terms().logs + log_prob[..., None], terms.logs)
    return terms._replace(logs=logs).compute_log_total()


def has_common_statistic(components: DistributionLike) -> bool:
    """Whether a hint draws a T that every component shares."""
    if not isinstance(components, Distribution):
        return False
    spec = components.family.spec
    return bool(spec.statistic_sampler) and not (spec.constants or spec.is_transformed)


@jit_in_float64
def draw_by_statistics(
    mixing: Mixing, components: Distribution, key: Array, *, shape: Shape, float_dtype: np.dtype
) -> tuple[Array, Array]:
    """Draws and their log-densities, with every component evaluated at the exact T."""
    family, ndims = components.family, get_event_ndims(components._bound)
    bound, valid = broadcast_map(replace_invalid, (components._bound,), ndims)

    def draw_component(component: DistributionLike, key: Array) -> Tree:
        assert isinstance(component, Distribution)
        return sample_statistics(component._bound, key, shape + component.batch_shape)

    safe = Distribution(family._replace(fixed_params=bound.family.fixed_params), bound.values)
    _, (x, statistic) = _select_draws(mixing, safe, key, shape, draw_component)
    draw_ndims = list_statistic_ndims(bound.family)

    def score_draw(bound: BoundDistribution, x: Array, statistic: Tree) -> tuple[Array, Array]:
        log_probs = jax.vmap(score_statistic, (0, None, None))(bound, x, statistic).log_prob
        return bound.family.support.round_inward(x, float_dtype), log_probs

    x, logs = broadcast_map(score_draw, (bound, x, statistic), [n + 1 for n in ndims] + draw_ndims)
    terms = Terms.from_logs(fill_nan_unless(valid, logs)).apply_weights(mixing.to_terms())
    is_valid = jnp.expand_dims(valid.all(-1), range(-draw_ndims[0], 0))
    return fill_nan_unless(is_valid, x), terms.compute_log_total()
