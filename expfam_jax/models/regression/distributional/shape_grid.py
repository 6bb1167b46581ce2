"""Further searches from a family's grid of shape parameters, and from slopes sampled around it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import override

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from ....backend.trees import Tree, concatenate_leaves
from ....domains.symmetries import Values
from ....numerics import random
from ....numerics.linalg import compute_whitening, restrict_to_free
from ....solver.shape_grid import GridPerturbation, GridSearch, ShapeGrid, create_shape_grid
from ..data import RegressionData
from ..objective import Objective
from ..solver import SearchResult
from .parameters import Parameter
from .response import DistributionResponse

# A row of the grid spans this many standard deviations of the sampled slopes, on each side.
_GRID_DEVIATION_COUNT = 3.0
# A row of the grid takes this many passes at this many observations. The count follows the volume
# of the slopes' confidence region, up to a limit.
_REFERENCE_PASS_COUNT, _REFERENCE_WEIGHT, _MAX_PASS_COUNT = 4, 1200.0, 128


def _split_by_parameter(
    objective: Objective, parameters: tuple[Parameter, ...], point: Array
) -> Iterator[tuple[Parameter, Tree, Array]]:
    """Each parameter and predictor, with its coordinates in the shape of its coefficients."""
    pairs = zip(objective.predictors, objective.split_point(point), strict=True)
    parts = [part.reshape(predictor.coef_shape) for predictor, part in pairs]
    return zip(parameters, objective.predictors, parts, strict=True)


@dataclasses.dataclass(frozen=True)
class _SlopeSampler(GridPerturbation):
    """Gaussian offsets of the shape parameters' slopes, in every pass but the first.

    A slope has about the standard error of its intercept, and as many maxima within that. The
    extent of the grid's row therefore sets their scale.

    Attributes:
        is_sampled: a mask of those slopes among the coordinates.
        whitening: maps independent noise to offsets that change each predictor by a variance of 1.
    """

    objective: Objective
    parameters: tuple[Parameter, ...]
    is_sampled: Array
    whitening: Array

    @override
    def count_passes(self) -> Array:
        slope_count = self.is_sampled.sum()
        volume = (_REFERENCE_WEIGHT / self.objective.weight) ** (slope_count / 2)
        count = jnp.fmin(_REFERENCE_PASS_COUNT * volume, _MAX_PASS_COUNT)
        return 1 + jnp.where(slope_count > 0, count, 0).astype(jnp.int32)

    @override
    def perturb_point(self, point: list[Array], row: Values, index: Array) -> list[Array]:
        deviations = []
        for parameter, predictor, part in _split_by_parameter(
            self.objective, self.parameters, point[0]
        ):
            radius = jnp.zeros(())
            if parameter.name in row:
                first, last = (parameter.compute_predictor(row[parameter.name][i]) for i in (0, -1))
                radius = jnp.abs(last - first) / (2 * predictor.scale)
            deviations.append(jnp.full(part.size, radius / _GRID_DEVIATION_COUNT))
        seeds = random.create_seeds(jax.random.key(index), point[0].shape)
        offset = jnp.concatenate(deviations) * (self.whitening @ random.draw_normal(seeds))
        is_moved = self.is_sampled & (index >= len(jax.tree.leaves(row)[0]))
        return [point[0] + jnp.where(is_moved, offset, 0.0)]


def _create_perturbation(
    objective: Objective, parameters: tuple[Parameter, ...], names: tuple[str, ...], free: Array
) -> GridPerturbation:
    """For the slopes of the parameters in `names`."""
    parts = list(_split_by_parameter(objective, parameters, free))
    indices = [i for i, (p, _, part) in enumerate(parts) if p.name in names and part.shape[-1] > 1]
    if not indices:
        return GridPerturbation()
    masks = [mask.at[..., 0].set(False) & (i in indices) for i, (*_, mask) in enumerate(parts)]
    is_sampled = concatenate_leaves(masks)

    def sum_grams(data: RegressionData) -> list[Array]:
        predictors, weights, _ = objective.evaluate_chunk(data, jnp.zeros(free.shape))
        return [
            predictor.sum_gram(weights, jnp.ones_like(weights), objective.layout)
            if index in indices
            else jnp.zeros((predictor.size,) * 2)
            for index, predictor in enumerate(predictors)
        ]

    gram = block_diag(*objective.data.sum_chunks(sum_grams, objective.layout)) / objective.weight
    whitening = compute_whitening(restrict_to_free(gram, is_sampled))
    return _SlopeSampler(objective, parameters, is_sampled, whitening)


def search_shape_grid(
    search: Callable[[Array], SearchResult], objective: Objective, start: Array, free: Array
) -> SearchResult:
    """The best result of `search`, from `start` and from any grid that the family has."""
    response = objective.response
    assert isinstance(response, DistributionResponse)
    model = response.model
    family = model.bind_family(objective.safe_row.fixed_params)
    if not (model.spec.shape_grid and family.has_free_shape_parameter):
        return search(start)

    def create_grid(point: list[Array]) -> ShapeGrid:
        """Around the parameters at the mean of the columns."""
        estimate = {
            parameter.name: parameter.compute_value(
                predictor.origin + predictor.scale * part[..., 0]
            )
            for parameter, predictor, part in _split_by_parameter(
                objective, model.parameters, point[0]
            )
        }
        if response.shift is not None:
            estimate[model.spec.symmetry.center] += response.shift
        return create_shape_grid(family, estimate, objective.weight)

    def replace_shapes(point: list[Array], shapes: Values) -> list[Array]:
        parts = []
        for parameter, predictor, part in _split_by_parameter(
            objective, model.parameters, point[0]
        ):
            if parameter.name in shapes:
                z = parameter.compute_predictor(shapes[parameter.name])
                part = part.at[..., 0].set((z - predictor.origin) / predictor.scale)
            parts.append(part.ravel())
        return [jnp.where(free, jnp.concatenate(parts), point[0])]

    grid_search = GridSearch(
        lambda point: objective.compute_value(point[0]),
        objective.divisor,
        create_grid,
        replace_shapes,
        _create_perturbation(objective, model.parameters, family.free_shape_names, free),
    )
    return grid_search.find_minimum(lambda point: search(point[0]), [start])
