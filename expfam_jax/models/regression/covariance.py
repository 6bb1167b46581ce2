"""The kinds of covariance of a regression's estimate: model-based, sandwich, clustered and HC3.

Each works on any `Objective`, in the solver's coordinates.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...numerics.linalg import invert_free_block
from .data import RegressionData
from .objective import Blocks, Chunk, Objective, Predictor, Sums, assemble_blocks, sum_blocks

# A row whose leverage is within this of 1 is fitted exactly, and its score is rounding error.
_LEVERAGE_TOLERANCE = 1e-6
# The clusters' totals take 4 GB at this number of entries.
_MAX_CLUSTER_ENTRIES = 2**29

type _Scores = list[tuple[Predictor, Array]]


class Minimum(NamedTuple):
    """What a covariance needs of one solved objective."""

    objective: Objective
    point: Array
    likelihood: Sums  # At `point`, without the prior.
    # The inverse Hessian of the whole objective: the observed one if the kind of covariance
    # `uses_observed_information`, and otherwise the expected one where that is known.
    inverse: Array
    cluster_count: Array | None = None  # From `count_clusters`.


@dataclasses.dataclass(frozen=True)
class Covariance:
    """The model-based covariance, and the base class of the robust ones. It is static in `jit`."""

    is_robust: ClassVar[bool] = False
    uses_observed_information: ClassVar[bool] = False

    def compute_robust(self, minimum: Minimum) -> Array | None:
        """The covariance of the coordinates, or None if that is the inverse information."""
        return None

    def count_clusters(
        self, data: RegressionData, is_omitted: Array | bool = False
    ) -> Array | None:
        """The number of clusters with a row that has a weight or `is_omitted`, if there are any."""
        return None

    def choose_statistic_df(
        self, get_dispersion_df: Callable[[], Array | None], cluster_count: Array | None
    ) -> Array | None:
        """The degrees of freedom of a t statistic, or None for a z statistic."""
        return get_dispersion_df()

    def describe(self, cluster_count: Array | None) -> list[str]:
        """The printed lines of one fit."""
        return []


@dataclasses.dataclass(frozen=True)
class SandwichCovariance(Covariance):
    """H⁻¹(Σ ggᵀ)H⁻¹, for the score g of each observation. It is also called HC0."""

    is_robust = True
    uses_observed_information = True

    @override
    def compute_robust(self, minimum: Minimum) -> Array:
        objective, inverse = minimum.objective, minimum.inverse
        products = self._sum_score_products(minimum) / objective.divisor / objective.divisor
        return inverse @ objective.convert_score_products(products, minimum.likelihood) @ inverse

    def _compute_scores(self, minimum: Minimum, chunk: Chunk) -> _Scores:
        return minimum.objective.compute_scores(chunk, minimum.likelihood)

    def _sum_score_products(self, minimum: Minimum) -> Array:
        objective = minimum.objective

        def sum_chunk(data: RegressionData) -> Array:
            chunk = objective.evaluate_chunk(data, minimum.point)
            predictors, scores = zip(*self._compute_scores(minimum, chunk), strict=True)
            multiply = jax.vmap(functools.partial(jnp.tensordot, axes=0))
            pairs = itertools.combinations_with_replacement(range(len(scores)), 2)
            products = {(i, j): multiply(scores[i], scores[j]) for i, j in pairs}
            # A precision is squared, but a frequency is not.
            weights = chunk.weights**2 / jnp.where(data.weights > 0, data.weights, 1.0)
            blocks = sum_blocks(predictors, weights, products, objective.layout)
            return assemble_blocks(predictors, blocks)

        return objective.data.sum_chunks(sum_chunk, objective.layout)

    @override
    def choose_statistic_df(
        self, get_dispersion_df: Callable[[], Array | None], cluster_count: Array | None
    ) -> Array | None:
        return None

    @override
    def describe(self, cluster_count: Array | None) -> list[str]:
        return ["sandwich (HC0) standard errors"]


@dataclasses.dataclass(frozen=True)
class ClusteredCovariance(SandwichCovariance):
    """The sandwich of the total scores of G clusters, times G/(G − 1).

    Attributes:
        capacity: a bound on the codes in `RegressionData.clusters`.
    """

    capacity: int

    @override
    def count_clusters(self, data: RegressionData, is_omitted: Array | bool = False) -> Array:
        assert data.clusters is not None
        codes, is_used = jnp.broadcast_arrays(data.clusters, (data.weights > 0) | is_omitted)
        # A missing label has the code −1, which indexes the extra entry.
        has_rows = jnp.zeros(self.capacity + 1, bool).at[codes.astype(int)].max(is_used)
        count = has_rows[:-1].sum(dtype=float)
        return jnp.where(has_rows[-1], jnp.nan, count)

    @override
    def _sum_score_products(self, minimum: Minimum) -> Array:
        objective, layout, count = (
            minimum.objective,
            minimum.objective.layout,
            minimum.cluster_count,
        )
        assert count is not None

        def sum_chunk(data: RegressionData) -> list[Array]:
            assert data.clusters is not None
            chunk = objective.evaluate_chunk(data, minimum.point)
            codes = jnp.broadcast_to(data.clusters.astype(int), len(chunk.weights))
            return [
                predictor.scale
                * predictor.sum_groups((scores.T * chunk.weights).T, codes, self.capacity)
                for predictor, scores in self._compute_scores(minimum, chunk)
            ]

        # Each chunk adds a whole table of totals, so it needs at least as many rows as that has.
        chunk_size = layout.chunk_size and max(layout.chunk_size, self.capacity)
        layout = layout._replace(chunk_size=chunk_size * (chunk_size < len(objective.data.x)))
        totals = jnp.hstack(objective.data.sum_chunks(sum_chunk, layout))
        factor = jnp.where(count > 1, count / (count - 1), 1.0)
        # A failed fit has no rows, and must give the inputs that it shares no NaN gradient.
        return factor * (totals.T @ totals) + jnp.where((count > 1) | (count == 0), 0.0, jnp.nan)

    @override
    def choose_statistic_df(
        self, get_dispersion_df: Callable[[], Array | None], cluster_count: Array | None
    ) -> Array:
        assert cluster_count is not None
        return cluster_count - 1

    @override
    def describe(self, cluster_count: Array | None) -> list[str]:
        return [f"sandwich standard errors from {cluster_count:,.0f} clusters"]


@dataclasses.dataclass(frozen=True)
class JackknifeCovariance(SandwichCovariance):
    """HC3: the sum of squares of the one-step changes that omit each observation.

    Those steps use (I − WQ)⁻¹g in place of a row's score g, where W is its information about its
    predictors and Q is their covariance. With one predictor, WQ is the leverage.
    """

    uses_observed_information = False

    @override
    def _compute_scores(self, minimum: Minimum, chunk: Chunk) -> _Scores:
        objective, scores = minimum.objective, super()._compute_scores(minimum, chunk)
        blocks = objective.compute_row_information(chunk)
        predictors = chunk.predictors[: 1 + max(j for _, j in blocks)]
        precision = objective.estimate_dispersion(minimum.likelihood).precision / objective.divisor
        information = _stack_blocks(blocks, predictors)
        variances = _compute_predictor_covariances(predictors, precision * minimum.inverse)
        leverage = (information[..., None] * variances[:, None]).sum(2)
        leverage *= jnp.reshape(objective.compute_precisions(chunk.rows), (-1, 1, 1))

        # In the predictors' own scales the system is well conditioned, whatever their units.
        pairs = scores[: len(predictors)]
        scaled = jnp.hstack([p.scale * score.reshape(len(score), -1) for p, score in pairs])
        solved = _solve_regularized(jnp.eye(scaled.shape[1]) - leverage, scaled)
        parts = jnp.split(solved, len(pairs), axis=1)
        adjusted = [
            (p, v.reshape(s.shape) / p.scale) for (p, s), v in zip(pairs, parts, strict=True)
        ]
        return adjusted + scores[len(predictors) :]

    @override
    def choose_statistic_df(
        self, get_dispersion_df: Callable[[], Array | None], cluster_count: Array | None
    ) -> Array | None:
        return get_dispersion_df()

    @override
    def describe(self, cluster_count: Array | None) -> list[str]:
        return ["HC3 standard errors"]


def _stack_blocks(blocks: Blocks, predictors: Sequence[Predictor]) -> Array:
    """Each row's matrix, in the predictors' scales. Only a single predictor may have classes."""
    if blocks[0, 0].ndim > 1:
        return predictors[0].scale ** 2 * blocks[0, 0]
    entries = [
        left.scale * right.scale * blocks.get((min(i, j), max(i, j)), 0.0)
        for (i, left), (j, right) in itertools.product(enumerate(predictors), repeat=2)
    ]
    return jnp.stack(jnp.broadcast_arrays(*entries), 1).reshape(
        -1, len(predictors), len(predictors)
    )


def _compute_predictor_covariances(predictors: Sequence[Predictor], covariance: Array) -> Array:
    """Each row's covariance matrix of its predictors, each divided by its scale."""
    bounds = np.cumsum([0, *(predictor.size for predictor in predictors)]).tolist()
    slices = [slice(*pair) for pair in itertools.pairwise(bounds)]
    blocks = {
        (i, j): predictors[i].compute_quadratic_forms(
            covariance[slices[i], slices[j]], predictors[j]
        )
        / (predictors[i].scale * predictors[j].scale)
        for i, j in itertools.combinations_with_replacement(range(len(predictors)), 2)
    }
    return _stack_blocks(blocks, predictors)


def _solve_regularized(matrices: Array, vectors: Array) -> Array:
    """Solve each row's system, with 0 in any direction in which it is singular."""
    if (size := vectors.shape[1]) == 1:
        return vectors * matrices[:, 0] / (matrices[:, 0] ** 2 + _LEVERAGE_TOLERANCE**2)

    def solve_row(matrix: Array, vector: Array) -> Array:
        gram = (matrix[:, None] * matrix[..., None]).sum(0) + _LEVERAGE_TOLERANCE**2 * jnp.eye(size)
        inverse = invert_free_block(gram, jnp.ones(size, bool))
        return (inverse * (vector[:, None] * matrix).sum(0)).sum(1)

    return jax.vmap(solve_row)(matrices, vectors)


_KINDS = {"expected": Covariance, "sandwich": SandwichCovariance, "HC3": JackknifeCovariance}


def check_errors(errors: object, has_clusters: bool) -> None:
    """Raise unless the argument `errors` is None or names a kind that suits the other arguments."""
    if errors is not None and not (isinstance(errors, str) and errors in _KINDS):
        raise ValueError(f'errors must be "expected", "sandwich" or "HC3", not {errors!r}.')
    if has_clusters and errors not in (None, "sandwich"):
        raise ValueError(f'With clusters, errors must be "sandwich" or omitted, not {errors!r}.')


def create_covariance(errors: str | None, cluster_bound: int, coefficient_count: int) -> Covariance:
    """The kind for a checked `errors`. `cluster_bound` exceeds each cluster's code, or is 0."""
    if not cluster_bound:
        return _KINDS[errors or "expected"]()
    if cluster_bound * coefficient_count > _MAX_CLUSTER_ENTRIES:
        raise ValueError(
            f"{cluster_bound:,} clusters and {coefficient_count:,} coefficients need over "
            f"{_MAX_CLUSTER_ENTRIES:,} totals. Use larger clusters or fewer columns."
        )
    # Similar numbers of clusters share a program.
    step = 1 << max(cluster_bound.bit_length() - 2, 5)
    return ClusteredCovariance(-(-cluster_bound // step) * step)
