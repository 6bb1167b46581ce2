"""The arguments that say which parameters a fit estimates."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from ....backend.precision import FLOAT64
from ....backend.traced_functions import TRACING_ERRORS, trace_in_float64
from ....backend.trees import is_traced
from ....domains.array_supports import PositiveDefinite
from ....domains.supports import Interval, Support
from ....inputs.conversion import as_numbers, as_parameter
from ....inputs.dataframes import is_frame, is_series
from ..model import LinearGaussianModel
from ..system import EVENT_NDIMS, System
from .basis import add_basis
from .blocks import Block, create_block, create_covariance_block
from .parameters import FunctionArguments, ModelEntries, Params

type Selection = bool | Literal["diagonal"] | ArrayLike
type Free = str | Iterable[str] | Mapping[str, Selection]
type ModelFunction = Callable[[Params], LinearGaussianModel]

# Each Newton step takes a pass over the data for each free entry.
MAX_FREE_ENTRIES = 256
# A start may lack symmetry, or have a negative eigenvalue, by this fraction of its largest entry.
_COVARIANCE_TOLERANCE = 1e-6


def _check_size(blocks: tuple[Block, ...], argument: str) -> None:
    count = sum(len(block.indices) for block in blocks)
    if not 1 <= count <= MAX_FREE_ENTRIES:
        raise ValueError(
            f"{argument} must select from 1 to {MAX_FREE_ENTRIES} entries to estimate, but selects "
            f"{count:,}."
        )


def _check_name(name: object, system: System) -> None:
    if not isinstance(name, str) or name not in EVENT_NDIMS:
        raise ValueError(f"free has {name!r}, but the names are {', '.join(EVENT_NDIMS)}.")
    if name not in system.values:
        raise ValueError(
            f"free has {name!r}, which the model lacks. Pass its starting value to "
            f"LinearGaussianModel, as {name}=."
        )
    if name in system.time_varying:
        raise ValueError(
            f"free has {name!r}, which varies with time. Pass a function that builds it from "
            "constant parameters, and give their starting values as init=."
        )


def _read_mask(selection: Selection, name: str, shape: tuple[int, ...]) -> np.ndarray:
    description = f"free[{name!r}]"
    if isinstance(selection, str):
        if selection != "diagonal" or len(shape) != 2:
            choices = 'True, "diagonal"' if len(shape) == 2 else "True"
            raise ValueError(f"{description} must be {choices} or a mask, not {selection!r}.")
        return np.eye(*shape, dtype=bool)
    if is_traced(selection):
        raise TypeError(f"{description} must not be traced. Build it with NumPy.")
    if is_frame(selection) or is_series(selection):
        raise TypeError(f"{description} is matched by position, so pass an array and not a frame.")
    mask = np.asarray(as_numbers(selection, description))
    if not np.isin(mask, [0, 1]).all():
        raise ValueError(f"{description} must be a Boolean mask, but it holds other values.")
    if mask.ndim and mask.shape != shape:
        raise ValueError(f"{description} must have shape {shape}, not {mask.shape}.")
    return np.broadcast_to(mask != 0, shape)


def _create_covariance_entries(name: str, is_free: np.ndarray, value: jax.Array) -> Block:
    # Uncorrelated variances need no Cholesky factor, which compiles and runs faster.
    is_diagonal = np.eye(len(is_free), dtype=bool)
    is_coupling = is_free.any(1)[:, None] & ~is_diagonal
    if not is_coupling.any() or not (
        is_traced(value) or (is_coupling & (is_free | (np.asarray(value) != 0))).any()
    ):
        return create_block(name, is_free, 0.0, math.inf)
    return create_covariance_block(name, is_free)


def _create_model_block(system: System, name: str, selection: Selection) -> Block:
    _check_name(name, system)
    value = system.values[name]
    is_free = _read_mask(selection, name, value.shape[value.ndim - EVENT_NDIMS[name] :])
    if name.endswith("covariance"):
        return _create_covariance_entries(name, is_free | is_free.T, value)
    return create_block(name, is_free, -math.inf, math.inf)


def read_model_entries(model: LinearGaussianModel, free: Free | None) -> ModelEntries:
    if not isinstance(free, Iterable):
        raise TypeError(
            "free must name the parameters to estimate, such as "
            f'free=["transition_covariance", "observation_covariance"], but is {free!r}.'
        )
    if not isinstance(free, Mapping):
        names = [free] if isinstance(free, str) else free
        free = dict.fromkeys(sorted(names) if isinstance(names, set) else names, True)
    candidates = (_create_model_block(model._system, *item) for item in free.items())
    blocks = tuple(block for block in candidates if block.indices)
    _check_size(blocks, "free")
    return add_basis(ModelEntries(model._system, blocks))


def _is_covariance(value: np.ndarray) -> bool:
    tolerance = _COVARIANCE_TOLERANCE * np.abs(value).max()
    return np.abs(value - value.T).max() <= tolerance >= -np.linalg.eigvalsh(value)[0]


def _create_argument_block(name: str, value: jax.Array, domain: Support | None) -> Block:
    is_free = np.ones(value.shape, bool)
    if isinstance(domain, PositiveDefinite):
        if value.ndim != 2 or len(value) != len(value.T):
            raise ValueError(
                f"init[{name!r}] must be a square matrix, but has shape {value.shape}."
            )
        block = create_covariance_block(name, is_free)
    elif domain is None:
        block = create_block(name, is_free, -math.inf, math.inf)
    elif type(domain) is Interval and not is_traced((domain.low, domain.high)):
        block = create_block(name, is_free, float(domain.low), float(domain.high))
    else:
        raise TypeError(
            f"domains[{name!r}] must be ef.support.positive_definite, or an interval with constant "
            f"bounds such as ef.support.positive, not {domain!r}."
        )
    if not is_traced(value):
        array, (low, high) = np.asarray(value), block.get_bounds()
        is_valid = (np.isfinite(array) & (array >= low) & (array <= high)).all()
        if not is_valid or (isinstance(domain, PositiveDefinite) and not _is_covariance(array)):
            expected = f"in {domain.description}" if domain else "finite"
            raise ValueError(f"init[{name!r}] must be {expected}, but is {array}.")
    return block


def _call_function(function: ModelFunction, params: Params) -> LinearGaussianModel:
    if not isinstance(model := function(params), LinearGaussianModel):
        raise TypeError(
            f"The function must return an ef.LinearGaussianModel, not a {type(model).__name__}."
        )
    if model.batch_shape:
        raise ValueError(
            f"The function must return one model, not a batch of shape {model.batch_shape}. Give y "
            "batch axes, or use jax.vmap."
        )
    return model


def read_function_arguments(
    function: ModelFunction,
    init: Mapping[str, ArrayLike] | None,
    domains: Mapping[str, Support] | None,
) -> tuple[FunctionArguments, LinearGaussianModel]:
    """The parameters, and the model at their start."""
    if not (isinstance(init, Mapping) and all(isinstance(name, str) for name in init)):
        raise TypeError(
            "A function needs the starting value of each of its parameters by name, such as "
            f'init={{"variance": 1.0}}, but init is {init!r}.'
        )
    if not isinstance(domains := {} if domains is None else domains, Mapping):
        raise TypeError(f"domains must be a dict by parameter name, not {domains!r}.")
    if unknown := [name for name in domains if name not in init]:
        raise ValueError(f"domains has {unknown[0]!r}, but init has only {', '.join(init)}.")
    start = {name: as_parameter(value, f"init[{name!r}]", False) for name, value in init.items()}
    if empty := [name for name, value in start.items() if not value.size]:
        raise ValueError(f"init[{empty[0]!r}] has no entries.")
    blocks = tuple(_create_argument_block(n, value, domains.get(n)) for n, value in start.items())
    _check_size(blocks, "init")
    model = _call_function(function, dict(start))
    types = {name: jax.ShapeDtypeStruct(value.shape, FLOAT64) for name, value in start.items()}
    try:
        traced = trace_in_float64(lambda params: function(params)._system, types)
    except TRACING_ERRORS as error:
        raise TypeError(
            "The function is compiled, so it cannot pass its parameters to NumPy, SciPy, float() "
            "or `if`. Write it with jax.numpy, and branch with jnp.where."
        ) from error
    return FunctionArguments(traced, start, blocks), model
