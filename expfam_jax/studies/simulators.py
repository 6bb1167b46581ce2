"""A function `simulate(key, n)` as the truth of a study, and its table of scenarios."""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Self, override

import jax
import numpy as np
from jax import Array

from ..backend.batching import Shape
from ..backend.jaxprs import Literal, remove_dead_code
from ..backend.precision import FLOAT64
from ..backend.stages import Stage
from ..backend.traced_functions import TRACING_ERRORS
from ..backend.trees import Tree, is_float, is_traced, pytree, static_field
from ..inputs import dataframes
from ..inputs.conversion import as_numbers
from .truths import EstimatorFunction, Owner, TargetFunction, Truth
from .user_functions import CallerPrecision, TracedCall, call_user_function

type SimulatorFunction = Callable[..., Tree]

_KEY_ADVICE = "Draw every random number from key, with jax.random or a distribution's sample."


@pytree
class SimulatorTruth(Truth):
    """Every scenario receives the same key, so its results do not depend on the other scenarios."""

    scenarios: OrderedDict[str, Array]  # Each has one first axis of scenarios.
    function: SimulatorFunction | None = static_field()
    shape: Shape = static_field()

    @property
    @override
    def batch_shape(self) -> Shape:
        return self.shape

    @override
    def flatten_scenarios(self) -> Tree:
        return self.scenarios

    @override
    def get_scenario_type(self) -> Tree:
        def get_type(column: Array) -> jax.ShapeDtypeStruct:
            dtype = FLOAT64 if is_float(column) else column.dtype
            return jax.ShapeDtypeStruct(column.shape[1:], dtype)

        return jax.tree.map(get_type, self.scenarios)

    @override
    def get_input_type(self, key_type: Tree, n: int) -> Tree:
        return key_type

    @override
    def count_entries(self, n: int) -> int:
        return n

    @override
    def build_data(self, scenario: Tree, value: Tree, n: int, precision: CallerPrecision) -> Tree:
        def call_simulator(scenario: Tree, key: Array) -> Tree:
            assert self.function is not None
            return self.function(key, n, **scenario)

        try:
            call, repeat = (
                call_user_function(call_simulator, (scenario, value), precision) for _ in range(2)
            )
        except (TypeError, ValueError, IndexError) as error:
            if not is_tracing_error(error):
                raise
            raise TypeError(
                "The simulator is traced and compiled by JAX, so it cannot pass its key, its draws "
                "or a scenario's parameters to NumPy, SciPy, pandas, int(), float() or `if`, and "
                f"its shapes may depend on n alone. {_KEY_ADVICE} Compute with jax.numpy, branch "
                "with jnp.where, and return a mask in place of a subset of the rows."
            ) from error
        _check_randomness(call, repeat)
        return call.result

    @override
    def reduce_replicates(self, reduce: Stage, keys: Array, estimator_keys: Array, n: int) -> Tree:
        map_replicates = jax.vmap(reduce, (None, 0, 0))
        map_scenarios = jax.vmap(map_replicates, (0, None, None), 1, axis_size=self.scenario_count)
        return map_scenarios(self.scenarios, keys, estimator_keys)

    @override
    def create_estimator(self, scenario: Tree) -> EstimatorFunction:
        raise TypeError(
            "A simulator has no default estimator. Pass estimators, as in "
            '{"mle": lambda x: ef.fit(F, x)}.'
        )

    @override
    def get_parameters(self, scenario: Tree) -> OrderedDict[str, Tree]:
        return scenario

    @override
    def provides_target(self, estimator: str, parameter: str, owner: Owner | None) -> bool:
        return parameter in self.scenarios

    @override
    def get_target(self, scenario: Tree, name: str) -> Tree:
        return scenario[name].astype(float)

    @override
    def adapt_target(self, function: TargetFunction) -> TargetFunction:
        simulator = self.function
        return lambda scenario: function(dict(scenario) or simulator)

    @override
    def drop_function(self) -> Self:
        return dataclasses.replace(self, function=None)


def is_tracing_error(error: Exception) -> bool:
    """Whether a user's function failed because it needs the value of a traced array."""
    # NumPy's and SciPy's own checks of a seed print the tracer that they were given.
    types = (*TRACING_ERRORS, jax.errors.NonConcreteBooleanIndexError)
    return isinstance(error, types) or any(text in str(error) for text in ("Tracer", "key<"))


def _list_constants(call: TracedCall) -> list[Tree]:
    atoms = [atom for equation in call.program.eqns for atom in equation.invars]
    literals = [atom.val for atom in atoms if isinstance(atom, Literal)]
    values = [*call.captured, *literals, *jax.tree.leaves(call.result)]
    numbers = (v for v in values if isinstance(v, np.ndarray | np.generic | int | float))
    return [value for value in numbers if np.asarray(value).dtype.kind in "biufc"]


def _check_randomness(call: TracedCall, repeat: TracedCall) -> None:
    """Raise if the data are random in a way that tracing would freeze."""
    program = remove_dead_code(call.program)
    atoms = [*program.outvars, *(atom for equation in program.eqns for atom in equation.invars)]
    if not any(atom is program.invars[-1] for atom in atoms):
        raise ValueError(
            "The simulator returns no array that depends on its key, so every replicate would be "
            f"the same. {_KEY_ADVICE} Return arrays, in any tuples or dicts, and not a data frame."
        )
    pairs = zip(_list_constants(call), _list_constants(repeat), strict=False)
    if not all(a is b or np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        raise ValueError(
            "Two calls of the simulator with one key differ, as with draws from numpy.random. It "
            f"is traced once, so every replicate would repeat those draws. {_KEY_ADVICE} Create a "
            "fixed design outside the simulator."
        )


def _read_column(name: object, column: object) -> Tree:
    if not isinstance(name, str):
        raise TypeError(f"The keys of scenarios are keyword names, but one is {name!r}.")
    if is_traced(column):
        return as_numbers(column, name)
    numbers = np.asarray(as_numbers(column, f"scenarios[{name!r}]"))
    # An integer may be an index, and a Boolean a condition.
    original = np.asarray(column)
    return original if original.dtype.kind in "biu" else numbers


def _read_scenarios(scenarios: object) -> tuple[OrderedDict[str, Array], Shape]:
    if dataframes.is_frame(scenarios):
        names = dataframes.get_column_names(scenarios) or ()
        scenarios = {name: dataframes.get_column(scenarios, i) for i, name in enumerate(names)}
    if not isinstance(scenarios, Mapping):
        raise TypeError(
            'scenarios must be a dict of columns, such as {"slope": [0.0, 0.2]}, or a data frame, '
            f"not {type(scenarios).__name__}."
        )
    columns = {name: _read_column(name, column) for name, column in scenarios.items()}
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(shape := tuple(set(lengths.values()))) > 1 or 0 in shape:
        raise ValueError(
            f"Each column of scenarios needs one entry for each scenario, but the lengths are "
            f"{lengths}. For a grid, list every combination, as itertools.product does."
        )

    def repeat_scalar(column: Array) -> Array:
        return column if column.ndim else column[None].repeat(max(shape, default=1))

    return OrderedDict((name, repeat_scalar(column)) for name, column in columns.items()), shape


def read_simulator(function: SimulatorFunction, scenarios: object) -> SimulatorTruth:
    columns, shape = _read_scenarios({} if scenarios is None else scenarios)
    try:
        inspect.signature(function).bind("key", "n", **columns)
    except TypeError as error:
        arguments = ", ".join(["key", "n", *(f"{name}=..." for name in columns)])
        raise TypeError(
            f"The simulator must accept the call simulate({arguments}): {error}."
        ) from None
    return SimulatorTruth(columns, function, shape)
