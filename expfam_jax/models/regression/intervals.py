"""The compiled profile intervals of a batch of GLMs."""

import jax.numpy as jnp
from jax import Array

from ...backend.chunking import map_in_chunks
from ...backend.event_ndims import get_event_ndims
from ...backend.precision import FLOAT32, cast_to_float64, jit_in_float64
from ...backend.trees import Tree, fill_nan_unless
from ...solver.status import is_usable_status
from .data import RegressionData
from .design import Design, uncenter_coef
from .estimates import Estimate, Report, Settings, build_designs, prepare_search
from .penalty import Penalty
from .precision import Precision
from .profile import ProfileCenter, find_profile_ends


def _compute_profile_intervals(
    data: RegressionData,
    penalty: Penalty | None,
    estimate: Estimate,
    report: Report,
    critical: Array,
    *,
    settings: Settings,
) -> tuple[Array, Array]:
    """A fit keeps neither its objective nor its coordinates, so each is solved again."""
    has_intercept, estimator = settings.layout.has_intercept, settings.estimator
    penalty, report, critical = cast_to_float64((penalty, report, critical))

    def profile_fit(
        data: RegressionData,
        design: Design,
        penalty: Penalty | None,
        estimate: Estimate,
        report: Report,
        critical: Array,
    ) -> Tree:
        objective, start, is_valid, _ = prepare_search(
            data.exclude_empty_rows(), design, penalty, settings
        )
        solution = estimator.solve(
            objective, start, settings.max_steps, is_valid, objective.weight > 0
        )
        main, is_limit = objective.main, jnp.isinf(report.coef).any()
        center = ProfileCenter(
            jnp.where(is_limit, solution.last_point, solution.point),
            jnp.where(is_limit, solution.last_step, 0.0),
            is_limit | is_usable_status(solution.status),
        )

        def to_coef(point: Array) -> Array:
            coef = main.to_coef(point[: main.size]).at[..., 0].add(main.origin)
            return uncenter_coef(coef, design.center, has_intercept).ravel()

        ends = find_profile_ends(
            estimator.adjust_objective(objective, solution.point),
            center,
            to_coef,
            report.coef.ravel(),
            critical,
            1.0 if objective.has_joint_dispersion else estimate.dispersion,
        ).reshape(2, *report.coef.shape)
        # Only the fit's second program can tell a column with a far entry from an aliased one.
        is_same_model = (~design.is_aliased | jnp.isnan(report.coef)).all()
        return tuple(fill_nan_unless(is_same_model, ends))

    precision = Precision(data.x.dtype == FLOAT32, False, False)
    args = (
        data,
        build_designs(data, penalty, settings.layout, precision),
        penalty,
        estimate,
        report,
    )
    event_ndims = [*get_event_ndims(args, settings.response.spec), 0]
    return map_in_chunks(profile_fit, (*args, critical), event_ndims, settings.layout.batch_size)


compute_profile_intervals = jit_in_float64(_compute_profile_intervals, widens=False)
