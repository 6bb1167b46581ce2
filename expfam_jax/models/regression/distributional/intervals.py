"""The compiled profile intervals of a batch of regressions for any parameter."""

import jax.numpy as jnp
from jax import Array

from ....backend.chunking import map_in_chunks
from ....backend.event_ndims import get_event_ndims
from ....backend.precision import FLOAT32, cast_to_float64, jit_in_float64
from ....backend.trees import Tree
from ....solver.status import is_usable_status
from ..data import RegressionData
from ..design import uncenter_coef
from ..precision import Precision
from ..profile import ProfileCenter, find_profile_ends
from .estimates import Penalties, Settings, build_designs, solve_fit


def _compute_profile_intervals(
    data: RegressionData, penalties: Penalties, coef: Array, critical: Array, *, settings: Settings
) -> tuple[Array, Array]:
    """A fit keeps neither its objective nor its coordinates, so each is solved again."""

    def profile_fit(
        data: RegressionData, designs: Tree, penalties: Penalties, coef: Array, critical: Array
    ) -> Tree:
        fit = solve_fit(data, designs, penalties, settings)
        solution, recession = fit.solution, fit.recession

        def to_coef(point: Array) -> Array:
            pairs = zip(fit.compute_coef(point), designs, strict=True)
            return jnp.concatenate([uncenter_coef(c, d.center, True).ravel() for c, d in pairs])

        direction = jnp.where(recession.is_limit, recession.direction, 0.0)
        center = ProfileCenter(solution.point, direction, is_usable_status(solution.status))
        return tuple(find_profile_ends(solution.objective, center, to_coef, coef, critical))

    penalties, coef, critical = cast_to_float64((penalties, coef, critical))
    is_float32 = any(x.dtype == FLOAT32 for x in [data.x, *(later.x for later in data.later)])
    designs = build_designs(data, penalties, Precision(is_float32, False, False), settings.layout)
    args = (data, designs, penalties)
    event_ndims = [*get_event_ndims(args, settings.model.spec), 1, 0]
    return map_in_chunks(
        profile_fit, (*args, coef, critical), event_ndims, settings.layout.batch_size
    )


compute_profile_intervals = jit_in_float64(_compute_profile_intervals, widens=False)
