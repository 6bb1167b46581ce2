from typing import Annotated, NamedTuple

import jax
import numpy as np
import pytest

from expfam_jax.backend.event_ndims import EventNdim, Matrices, Scalars, Vectors, get_event_ndims
from expfam_jax.backend.precision import Float64Value
from expfam_jax.backend.trees import pytree, static_field


class Moments(NamedTuple):
    mean: Vectors
    covariance: Matrices | None


@pytree
class Model:
    name: str = static_field()
    count: Scalars
    moments: Float64Value
    values: Annotated[dict, EventNdim(lambda model, ndims: {n: ndims[n] for n in model.values})]


def test_event_ndims_follow_the_order_of_the_leaves():
    moments = Moments(np.ones(1), np.ones((1, 1)))
    bits = jax.tree.map(lambda leaf: leaf[..., None], moments)
    values = {"scale": np.ones((1, 1, 1)), "loc": (np.ones(1), np.ones(1))}
    model = Model("model", np.ones(()), Float64Value(moments, bits), values)
    tree = {"second": model, "first": [moments._replace(covariance=None), None]}
    expected = [leaf.ndim for leaf in jax.tree.leaves(tree)]
    assert get_event_ndims(tree, {"loc": 1, "scale": 3}) == expected


def test_declaration_may_list_one_event_ndim_for_each_leaf():
    class Parameters(NamedTuple):
        values: Annotated[dict, EventNdim(lambda _, ndims: ndims)]

    parameters = Parameters({"loc": (np.ones(1), np.ones(())), "scale": np.ones((1, 1))})
    assert get_event_ndims(parameters, [1, 0, 2]) == [1, 0, 2]


def test_undeclared_array_is_rejected():
    with pytest.raises(TypeError, match="EventNdim"):
        get_event_ndims([np.ones(2)])
