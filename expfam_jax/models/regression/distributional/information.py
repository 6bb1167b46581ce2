"""The Fisher information of a regression, as each row's expectation of its squared score."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax import Array

from ....backend.trees import Tree
from ....derived.integration import compute_expectation
from ..data import RegressionData, map_rows
from ..objective import Blocks, Objective, Row, assemble_blocks, sum_blocks
from .response import DistributionResponse


def _compute_row_information(response: DistributionResponse, row: Row) -> Blocks:
    row = response.clip_predictors(row)

    def compute_products(y: Array, _: Array) -> Blocks:
        def compute_loss(predictors: Tree) -> Array:
            return response.compute_loss(Row(row.fixed_params, y, predictors))[0]

        scores = jax.jacfwd(compute_loss)(row.predictors)
        pairs = itertools.combinations_with_replacement(range(len(scores)), 2)
        return {(i, j): jnp.tensordot(scores[i], scores[j], 0) for i, j in pairs}

    distribution = response.model.create_distribution(row.fixed_params, row.predictors)
    return compute_expectation(distribution, compute_products, 'Use errors="observed".')


def sum_fisher_information(objective: Objective, point: Array) -> Array:
    """The expectation of the likelihood's Hessian at `point`, for uncensored responses."""
    assert isinstance(objective.response, DistributionResponse)
    # The integral is over the shifted y.
    response = dataclasses.replace(objective.response, shift=None)

    def sum_chunk(data: RegressionData) -> Array:
        predictors, weights, rows = objective.evaluate_chunk(data, point)
        blocks = map_rows(lambda row: _compute_row_information(response, row), rows)
        return assemble_blocks(
            predictors, sum_blocks(predictors, weights, blocks, objective.layout)
        )

    return objective.data.sum_chunks(sum_chunk, objective.layout) / objective.divisor
