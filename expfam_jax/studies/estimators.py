"""Calling a study's estimators, and tracing them together."""

import functools
import inspect
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ..backend.batching import Shape
from ..backend.platforms import Platform, get_platform
from ..backend.stages import Stages, split_stages
from ..backend.trees import Tree, is_traced
from ..estimation.formatting import iterate_entries
from ..inputs.labels import Names
from .matching import ComponentMatcher
from .outputs import Estimates, Output, read_output
from .simulators import is_tracing_error
from .truths import EstimatorFunction, Owner, Truth
from .user_functions import CallerPrecision, call_user_function

_DEFAULT_NAME = "mle"


class ArrayType(NamedTuple):
    shape: Shape
    labels: Names | None  # Along the last axis.


class Parameter(NamedTuple):
    """The static description of one estimate, which is a pytree of arrays, or of one test."""

    name: str
    structure: PyTreeDef
    arrays: tuple[ArrayType, ...]
    has_interval: bool = False
    is_angle: bool = False

    @property
    def size(self) -> int:
        return sum(math.prod(array.shape) for array in self.arrays)

    def has_same_entries(self, other: Parameter) -> bool:
        return (self.structure, self.arrays) == (other.structure, other.arrays)

    def unflatten_entries(self, entries: Array) -> Tree:
        """Split a last axis of length `size` into the arrays of the estimate."""
        leaves, start = [], 0
        for shape, _ in self.arrays:
            end = start + math.prod(shape)
            leaves.append(entries[..., start:end].reshape(entries.shape[:-1] + shape))
            start = end
        return jax.tree.unflatten(self.structure, leaves)

    def iterate_entries(
        self, value: Tree, batch_ndim: int, limit: int | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each scalar entry of `value` with a label, such as `coef[intercept]`."""
        for (path, leaf), array in zip(jax.tree.leaves_with_path(value), self.arrays, strict=True):
            name = f"{self.name}{jax.tree_util.keystr(path)}"
            labels = {name: (array.labels,)} if array.labels else None
            yield from iterate_entries({name: leaf}, batch_ndim, limit, labels)


class Estimator(NamedTuple):
    """The static description of what an estimator returns."""

    name: str
    parameters: tuple[Parameter, ...]
    tests: tuple[Parameter, ...]
    matcher: ComponentMatcher | None


class TracedEstimators(NamedTuple):
    estimators: tuple[Estimator, ...]
    owners: dict[str, dict[str, Owner]]  # By estimator and parameter, if it returns a fit.
    stages: Stages  # They map a scenario, an input and a key to `Estimates` by estimator.
    data_size: int  # The number of random entries in a data set.


def check_estimators(estimators: object) -> None:
    if estimators is not None and not (
        isinstance(estimators, Mapping) and estimators and all(map(callable, estimators.values()))
    ):
        raise TypeError(
            'estimators must be a dict of functions, such as {"mle": lambda x: ef.fit(F, x)}.'
        )


def _list_parameters(function: EstimatorFunction) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def _takes_key(parameters: Mapping[str, inspect.Parameter]) -> bool:
    """A default of another type, as in `lambda x, key=name`, is not a PRNG key."""
    if "key" not in parameters or len(parameters) == 1:
        return False
    default = parameters["key"].default
    return default is inspect.Parameter.empty or default is None or isinstance(default, jax.Array)


def _call_estimator(function: EstimatorFunction, data: Tree, key: Array) -> object:
    """Pass `key` by name. A tuple or a dict is unpacked if `function` needs several arguments."""
    parameters = _list_parameters(function)
    keywords = {"key": key} if _takes_key(parameters) else {}
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind not in variadic
        if name not in keywords
    ]
    if len(required) > 1 and isinstance(data, Mapping) and data.keys() >= set(required):
        return function(**{name: data[name] for name in parameters if name in data} | keywords)
    args = [*data] if len(required) > 1 and isinstance(data, tuple | list) else [data]
    if keywords and (index := [*parameters].index("key")) < len(args):
        return function(*args[:index], key, *args[index:])
    return function(*args, **keywords)


def _describe_parameter(name: str, value: Tree, labels: Tree, **flags: bool) -> Parameter:
    leaves, structure = jax.tree.flatten(value)
    names = jax.tree.leaves(labels) or [None] * len(leaves)
    arrays = (ArrayType(leaf.shape, label) for leaf, label in zip(leaves, names, strict=True))
    return Parameter(name, structure, tuple(arrays), **flags)


def _describe_estimator(output: Output, estimates: Estimates, truth: Truth) -> Estimator:
    owners, labels = truth.get_owners() | output.get_owners(), output.get_labels()
    parameters = tuple(
        _describe_parameter(
            name,
            estimates.params[name],
            labels.get(name),
            has_interval=name in estimates.intervals,
            is_angle=name in owners and owners[name].is_angle,
        )
        for name in output.get_params()
    )
    terms = output.get_test_labels()
    tests = tuple(
        _describe_parameter(n, t.pvalue, terms.get(n)) for n, t in estimates.tests.items()
    )
    return Estimator(output.name, parameters, tests, output.matcher)


class _Request(NamedTuple):
    """The hashable arguments of a trace."""

    key_type: jax.ShapeDtypeStruct
    n: int
    level: float
    precision: CallerPrecision


def _trace_estimators(
    functions: Mapping[str, EstimatorFunction] | None, truth: Truth, request: _Request
) -> TracedEstimators:
    key_type, n, level, precision = request
    estimators: dict[str, Estimator] = {}
    owners: dict[str, dict[str, Owner]] = {}
    data_sizes: list[int] = []

    def apply_estimator(name: str, function: EstimatorFunction, data: Tree, key: Array) -> Tree:
        # A key that follows the name does not change when other estimators are added.
        keys = jax.random.split(jax.random.fold_in(key, zlib.crc32(ascii(name).encode())))
        try:
            result = _call_estimator(function, data, keys[0])
        except (TypeError, ValueError, IndexError) as error:
            if not is_tracing_error(error):
                raise
            raise TypeError(
                f"The estimator {name!r} is compiled, so it cannot pass its data to NumPy, SciPy, "
                "float() or `if`. Write it with jax.numpy, and branch with jnp.where."
            ) from error
        output = read_output(name, result, level, keys[1])
        estimates, owners[name] = output.read_estimates(), output.get_owners()
        estimators[name] = _describe_estimator(output, estimates, truth)
        return estimates

    def apply_estimators(scenario: Tree, value: Tree, key: Array) -> dict[str, Estimates]:
        named = functions or {_DEFAULT_NAME: truth.create_estimator(scenario)}
        data = truth.build_data(scenario, value, n, precision)
        data_sizes.extend(leaf.size for leaf in jax.tree.leaves(data) if is_traced(leaf))
        calls = {name: functools.partial(apply_estimator, name, f) for name, f in named.items()}
        return {
            name: call_user_function(call, (data, key), precision).result
            for name, call in calls.items()
        }

    inputs = truth.get_input_type(key_type, n), key_type
    stages = split_stages(apply_estimators, truth.get_scenario_type(), inputs, n)
    return TracedEstimators(tuple(estimators.values()), owners, stages, sum(data_sizes))


@functools.lru_cache(64)
def _trace_default_estimator(
    structure: PyTreeDef, types: Tree, request: _Request, _: Platform
) -> TracedEstimators:
    return _trace_estimators(None, jax.tree.unflatten(structure, types), request)


def trace_estimators(
    functions: Mapping[str, EstimatorFunction] | None,
    truth: Truth,
    key_type: jax.ShapeDtypeStruct,
    n: int,
    level: float,
    precision: CallerPrecision,
) -> TracedEstimators:
    """Trace the estimators, for a data set of size `n` from one scenario of `truth`.

    A user's function is traced at every call, since a global that it reads may have changed.
    """
    request = _Request(key_type, n, level, precision)
    if functions is not None:
        return _trace_estimators(functions, truth, request)
    leaves, structure = jax.tree.flatten(truth)
    types = tuple(jax.ShapeDtypeStruct(np.shape(leaf), leaf.dtype) for leaf in leaves)
    return _trace_default_estimator(structure, types, request, get_platform())
