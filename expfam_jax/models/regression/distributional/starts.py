"""Further starts for a likelihood that may have several modes. Each varies the best point."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, override

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.platforms import get_tuning
from ....backend.precision import EPSILON
from ....core.variants import ZERO_PROBS
from ....derived.censoring import CensoredValue
from ..data import cast_to_float, map_rows
from ..objective import Objective
from .parameters import Model
from .response import DistributionResponse

# A separating plane is sought among normals that lie at these distances from the current slopes.
_NORMAL_DISTANCES = np.geomspace(0.1, 20.0, 512)
# At this intercept, `zero_probs` is negligible.
_NEGLIGIBLE_LOGIT = -30.0
# The rows nearest to that plane start at this logit, unless the slopes would exceed this norm.
_MARGIN_LOGIT, _MAX_SLOPE_NORM = 4.0, 1e3


class Start(NamedTuple):
    point: Array
    is_held: Array  # The coordinates that a first search holds, and a second one releases.


class Variation(abc.ABC):
    @abc.abstractmethod
    def choose_start(self, objective: Objective, optional: Sequence[int], best: Array) -> Start:
        """`optional` is the `Model.optional_indices`, and `best` the best point so far."""


class Staged(Variation):
    """Fits the other parameters first. They then explain any rows that an optional one also can."""

    @override
    def choose_start(self, objective: Objective, optional: Sequence[int], best: Array) -> Start:
        pairs = enumerate(objective.predictors)
        is_optional = [jnp.full(predictor.size, index in optional) for index, predictor in pairs]
        return Start(jnp.zeros_like(best), jnp.concatenate(is_optional))


@dataclasses.dataclass(frozen=True)
class Reset(Variation):
    """Gives the optional parameters new intercepts, and slopes of a new norm."""

    last_intercept: float
    other_intercept: float
    slope_norm: float = 0.0  # The slopes keep their direction. A negative norm reverses that.

    @override
    def choose_start(self, objective: Objective, optional: Sequence[int], best: Array) -> Start:
        parts = objective.split_point(best)
        for index in optional:
            slopes = parts[index].reshape(objective.predictors[index].coef_shape).at[..., 0].set(0)
            slopes *= self.slope_norm / jnp.maximum(jnp.linalg.norm(slopes), EPSILON)
            intercept = self.last_intercept if index == optional[-1] else self.other_intercept
            parts[index] = slopes.at[..., 0].set(intercept).ravel()
        return Start(jnp.concatenate(parts), jnp.zeros(len(best), bool))


class Separated(Variation):
    """Makes `zero_probs` near 1 beyond a plane that has only zeros beyond it, and near 0 elsewhere.

    That limit can be more likely than any finite maximum, and few paths from other starts reach it.
    """

    @override
    def choose_start(self, objective: Objective, optional: Sequence[int], best: Array) -> Start:
        response, index = objective.response, optional[-1]
        assert isinstance(response, DistributionResponse)
        uninflated = Reset(_NEGLIGIBLE_LOGIT, 0.0).choose_start(objective, optional, best).point
        data = cast_to_float(objective.data)
        predictors, weights, rows = objective.evaluate_chunk(data, uninflated)
        losses = weights * map_rows(response.compute_loss, response.clip_predictors(rows))[0]
        y = rows.y.bounds.low if isinstance(rows.y, CensoredValue) else rows.y
        columns = dataclasses.replace(objective, predictors=predictors).get_column_predictor(index)

        def fit_plane(normal: Array) -> tuple[Array, Array]:
            """The loss of the rows beyond the plane, and its coordinates."""
            normal = normal.at[0].set(0.0) / jnp.linalg.norm(normal[1:])
            distances = columns.apply_columns(normal)
            inner = jnp.where((weights > 0) & (y > 0), distances, -jnp.inf).max()
            is_beyond = (weights > 0) & (distances > inner)
            outer = jnp.where(is_beyond, distances, inner + 1).min()
            norm = jnp.minimum(2 * _MARGIN_LOGIT / (outer - inner), _MAX_SLOPE_NORM)
            coordinates = norm * normal.at[0].set(-(inner + outer) / 2)
            return jnp.where(is_beyond, losses, 0.0).sum(), coordinates

        parts = objective.split_point(
            Reset(0.0, 0.0, 1.0).choose_start(objective, optional, best)[0]
        )
        noise = np.random.default_rng(0).normal(size=(len(_NORMAL_DISTANCES), columns.size))
        noise *= _NORMAL_DISTANCES[:, None] / columns.size**0.5
        normals = (parts[index] + noise) * columns.get_free_mask()
        gains, planes = lax.map(fit_plane, normals, batch_size=get_tuning().separating_plane_count)
        parts[index] = planes[jnp.argmax(jnp.nan_to_num(gains))]
        return Start(jnp.concatenate(parts), jnp.zeros(len(best), bool))


def list_variations(objective: Objective, model: Model) -> list[Variation]:
    """The first is `Staged`, unless there are none."""
    if not (optional := model.optional_indices):
        return []
    variations = [Staged(), Reset(2.0, 2.0), Reset(-2.0, -2.0)]
    has_slopes = {model.names[i]: objective.predictors[i].coef_shape[-1] > 1 for i in optional}
    if any(has_slopes.values()):
        variations.append(Reset(-2.0, 0.0, -2.0))
    modifier = model.spec.variant.zero_modifier
    # Only in an inflated count can the parent explain a 0 too.
    is_ambiguous = (
        modifier and not modifier.is_conditional and model.spec.static_support.is_discrete
    )
    if is_ambiguous and has_slopes.get(ZERO_PROBS) and optional[-1] not in objective.penalties:
        variations.append(Separated())
    return variations
