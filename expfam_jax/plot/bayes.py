"""The marginal distribution of one parameter, under a prior and under its posterior."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.trees import Tree
from ..bayes.posterior import Posterior
from ..distributions.distribution import Distribution
from ..distributions.family import Family
from ..estimation.formatting import iterate_entries
from ..families.normal import Normal
from ..priors.conjugate import ConjugatePrior
from ..priors.conjugate_pairs import find_pair
from ..studies.credible_intervals import get_scale_family
from . import canvas
from .canvas import Axes, LegendEntry, Range
from .reading import (
    check_drawable,
    check_unbatched,
    choose_parameter,
    evaluate_padded,
    read_scalar_model,
)

# Stands in for an infinite draw, so that quantiles can be interpolated.
_MAX_DRAW = 1e300


class _Marginal(NamedTuple):
    density: Callable[[np.ndarray], np.ndarray]
    bulk: Range
    support: Range = (-np.inf, np.inf)
    is_simulated: bool = False


# By the entry's name. Only the one that is drawn is computed.
type _Marginals = dict[str, Callable[[], _Marginal]]


def posterior(
    post: Posterior, prior: object = None, parameter: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the marginal density of one parameter, under the prior and under the posterior.

    The range follows the posterior, so a vague prior is drawn only in part. Marginals are exact
    for scalars and Gaussians, and otherwise come from draws with a fixed key.

    Args:
        post: one result of `ef.posterior`.
        prior: the prior that it was given. Without it, the posterior is drawn alone.
        parameter: a name such as "scale", or an entry such as "probs[2]". By default the first.
        ax: the matplotlib axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    if not isinstance(post, Posterior):
        raise TypeError(f"This needs the result of ef.posterior, not a {type(post).__name__}.")
    check_drawable(post.status, "posterior")
    shapes = {}
    if post.fit is None:
        marginals = _list_marginals(post.family, post.dist, {})
    elif np.isnan(float(post.log_evidence)):
        raise ValueError(
            "The mode is on a boundary or an L1 breakpoint, where there is no Laplace "
            "approximation. Use a conjugate prior, or a smooth one that keeps the mode inside."
        )
    else:
        marginals = _list_gaussian_marginals(post.fit.params, post.fit.stderr)
        shapes = {name: np.shape(value) for name, value in post.fit.params.items()}
    parameter = choose_parameter(parameter, [*marginals])
    main = marginals[parameter]()
    curves, window = [("posterior" if post.exact else "posterior (Laplace)", main, "C0")], main.bulk
    if prior is not None:
        if parameter not in (marginals := _list_marginals(post.family, prior, shapes)):
            raise ValueError(f"This prior has no marginal for {parameter}. Leave the prior out.")
        prior_marginal = marginals[parameter]()
        curves.insert(0, ("prior", prior_marginal, canvas.GUIDE_COLOR))
        window = canvas.extend_range(window, prior_marginal.bulk, 1.5)

    # Each curve has its own grid points, in case it is much narrower than the other.
    ranges = np.clip([window, *(marginal.bulk for _, marginal, _ in curves)], *window)
    x = np.unique([np.linspace(low, high, 170) for low, high in ranges])
    ax, peak = canvas.get_axes(ax), 0.0
    entries: list[LegendEntry] = []
    for name, marginal, color in curves:
        density = marginal.density(x)
        density = np.where(np.isfinite(density), density, np.nan)
        (line,) = ax.plot(x, density, color=color, ls="-" if marginal is main else "--")
        entries.append((line, name + ", from draws" * marginal.is_simulated))
        peak = max(peak, canvas.find_peak(x, density, marginal.support))
    ax.fill_between(x, density, color="C0", alpha=0.2, lw=0)
    ax.set(xlim=window, ylim=(0, canvas.HEADROOM * peak))
    return canvas.label_axes(ax, parameter, "density", entries)


@runtime_checkable
class _PriorLike(Protocol):
    """A distribution from this library or another."""

    def log_prob(self, x: Tree, /) -> Tree: ...


def _list_marginals(family: Family, dist: object, shapes: Mapping[str, Shape]) -> _Marginals:
    """For a prior as `ef.posterior` reads it. `shapes` are those of the parameters, if known."""
    if isinstance(dist, Mapping):
        groups = (_list_entry_marginals(n, d, shapes.get(n, ())) for n, d in dist.items())
        return {name: marginal for group in groups for name, marginal in group.items()}
    if not isinstance(dist, _PriorLike):
        raise TypeError(
            "Only a prior that is a distribution, or a dict of them, can be drawn. "
            "Leave it out to draw the posterior alone."
        )
    pair, (first, *others) = find_pair(family._bound, dist), family.free_names
    if isinstance(dist, ConjugatePrior):
        check_unbatched(dist.batch_shape, "prior")
        with jax.enable_x64(True):
            values = family.from_natural(dist.sample(jax.random.key(0), 20_000)).params
        return _list_simulated_marginals({name: values[name] for name in family.free_names})
    if pair and isinstance(dist, Distribution):
        check_unbatched(dist.batch_shape, "prior")
        if others or (pair.is_reparameterized and first != "scale"):
            return _list_simulated_marginals(jax.vmap(pair.to_parameters)(_draw_samples(dist)))
        if first == "scale":
            # A Gamma precision and an InverseGamma variance have the same parameters.
            return {first: lambda: _create_marginal(get_scale_family()(**dist.params))}
    if others:
        raise ValueError(f"This is not a prior for {family!r}. Pass the one that the update used.")
    return _list_entry_marginals(first, dist, shapes.get(first, ()))


def _list_entry_marginals(name: str, dist: _PriorLike, shape: Shape) -> _Marginals:
    """For the parameter `name`, whose prior `dist` may be from another library."""
    if not isinstance(dist, Distribution):
        if shape:
            raise TypeError(f"The prior for {name} is from another library. Leave it out.")
        # It has no quantiles, so its empty range does not affect the range shown.
        foreign = _Marginal(lambda x: np.exp(evaluate_padded(dist.log_prob, x)), (np.inf, -np.inf))
        return {name: lambda: foreign}
    batch = dist.batch_shape
    if dist.event_shape:
        check_unbatched(batch, "prior")
        if dist.family.spec.is_gaussian_vector:
            return _list_gaussian_marginals({name: dist.mean()}, {name: np.sqrt(dist.variance())})
        return _list_simulated_marginals({name: _draw_samples(dist)})

    def select_marginal(index: np.ndarray) -> _Marginal:
        return _create_marginal(dist[np.unravel_index(index, batch)] if batch else dist)

    # A scalar distribution applies to each entry.
    if len(batch) > len(shape):
        check_unbatched(batch, "prior")
    indices = np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), shape)
    entries = iterate_entries({name: indices}, 0, None)
    return {entry: functools.partial(select_marginal, index) for entry, index in entries}


def _list_gaussian_marginals(means: Mapping[str, Tree], scales: Mapping[str, Tree]) -> _Marginals:
    def create_gaussian(loc: np.ndarray, scale: np.ndarray) -> _Marginal:
        return _create_marginal(Normal(loc, scale))

    pairs = zip(iterate_entries(means, 0, None), iterate_entries(scales, 0, None), strict=True)
    return {
        name: functools.partial(create_gaussian, loc, scale) for (name, loc), (_, scale) in pairs
    }


def _list_simulated_marginals(draws: Mapping[str, Tree]) -> _Marginals:
    entries = iterate_entries(draws, 1, None)
    return {name: functools.partial(_estimate_marginal, x) for name, x in entries}


def _create_marginal(dist: Distribution) -> _Marginal:
    model = read_scalar_model(dist)
    bulk = canvas.find_bulk(model.compute_component_quantiles)
    return _Marginal(lambda x: model.compute_densities(x)[:, 0], bulk, model.support)


def _draw_samples(dist: Distribution) -> Array:
    count = min(400_000, max(10_000_000 // math.prod(dist.event_shape), 2000))
    return dist.sample(jax.random.key(0), count)


def _estimate_marginal(draws: np.ndarray) -> _Marginal:
    ordered = np.sort(np.nan_to_num(draws.astype(float), posinf=_MAX_DRAW, neginf=-_MAX_DRAW))
    low, high = canvas.find_bulk(lambda q: np.quantile(ordered, np.asarray(q)))

    def estimate_density(x: np.ndarray) -> np.ndarray:
        """The share of the draws in a window around x, which is clipped to their range."""
        radius = min(high - low, x[-1] - x[0]) / (4 * len(ordered) ** 0.2)
        ends = np.clip([x - radius, x + radius], ordered[0], ordered[-1])
        shares = np.diff(np.searchsorted(ordered, ends), axis=0)[0] / len(ordered)
        is_inside = (x >= ordered[0]) & (x <= ordered[-1]) & (ends[1] > ends[0])
        return np.divide(shares, ends[1] - ends[0], out=np.zeros_like(x), where=is_inside)

    return _Marginal(estimate_density, (low, high), is_simulated=True)
