"""The true values that a study's estimates are compared with."""

import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..backend.batching import Shape
from ..backend.fingerprints import StaticFunction, make_static
from ..backend.trees import Tree, is_traced
from ..inputs import dataframes
from ..inputs.conversion import as_numbers
from ..inputs.labels import Names
from ..solver.status import PACKAGE_PREFIX
from .estimators import ArrayType, Estimator, Parameter, TracedEstimators
from .outputs import qualify_name
from .truths import TargetFunction, Truth

# By the name of an estimate, its value or a `TargetFunction`; or by estimator, a dict of those.
type TargetArgument = Mapping[str, Tree]


class ResolvedTargets(NamedTuple):
    """The static part of the targets."""

    # Each computed target's name and function. One that the truth provides needs none.
    functions: tuple[tuple[str, StaticFunction | None], ...]
    # For each estimator, each of its parameters with the name of that parameter's target.
    assignments: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]

    def group_by_estimator(self, values: dict[str, Tree]) -> dict[str, dict[str, Tree]]:
        """Convert a dict by target to one by estimator and parameter."""
        return {
            estimator: {parameter: values[target] for parameter, target in pairs}
            for estimator, pairs in self.assignments
        }

    def evaluate_functions(self, truth: Truth) -> dict[str, Tree]:
        """Compute those targets, along a first axis of scenarios."""

        def evaluate_scenario(scenario: Tree) -> dict[str, Tree]:
            return {
                n: f(scenario) if f else truth.get_target(scenario, n) for n, f in self.functions
            }

        return jax.vmap(evaluate_scenario, axis_size=truth.scenario_count)(
            truth.flatten_scenarios()
        )


def _order_by_label(value: Tree, labels: Names, name: str) -> Tree:
    """Convert a dict or a series by coefficient to an array, with NaN for a missing name."""
    if not any(label in value for label in labels):
        raise ValueError(
            f"{name} has the labels {Names(value.keys())}, but the terms are {labels}."
        )
    entries = [as_numbers(value[label], name) if label in value else np.nan for label in labels]
    module = jnp if is_traced(entries) else np
    return module.stack(module.broadcast_arrays(*entries), -1)


def _read_array(value: Tree, array: ArrayType, batch: Shape, name: str) -> Tree:
    """Return an array of shape `batch + array.shape`. None is an unknown value."""
    if value is None:
        return np.full(batch + array.shape, np.nan)
    has_labels = isinstance(value, Mapping) or (
        dataframes.has_index(value) and value.ndim == 1 and not Names(value.index).is_default
    )
    if array.labels and has_labels:
        value = _order_by_label(value, array.labels, name)
    value = as_numbers(value, name)
    if np.shape(value) not in (array.shape, batch + array.shape):
        by_scenario = f", or {batch + array.shape} with one value for each scenario" * bool(batch)
        raise ValueError(
            f"{name} has the shape {np.shape(value)}, but needs that of the estimate, "
            f"{array.shape}{by_scenario}."
        )
    return (jnp if is_traced(value) else np).broadcast_to(value, batch + array.shape).astype(float)


def _read_value(value: Tree, parameter: Parameter, batch: Shape, name: str) -> Tree:
    """Give a user's value the pytree structure of the estimate."""

    def read_node(node: Tree, value: Tree, name: str) -> Tree:
        if isinstance(node, int):
            return _read_array(value, parameter.arrays[node], batch, name)
        if isinstance(node, Mapping):
            value = {} if value is None else value
            if not isinstance(value, Mapping) or not value.keys() <= node.keys():
                raise ValueError(
                    f"{name} must be a dict like the estimate, with the keys {[*node]}."
                )
            return {key: read_node(node[key], value.get(key), f"{name}[{key!r}]") for key in node}
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        if not isinstance(value, Sequence | np.ndarray | jax.Array | None):
            value = structure.flatten_up_to(value)  # type: ignore[attr-defined]
        values = [None] * len(children) if value is None else [*value]
        if len(values) != len(children):
            raise ValueError(f"{name} needs {len(children)} entries, but has {len(values)}.")
        pairs = zip(children, values, strict=True)
        return jax.tree.unflatten(structure, [read_node(*pair, name) for pair in pairs])

    indices = jax.tree.unflatten(parameter.structure, range(len(parameter.arrays)))
    return read_node(indices, value, name)


class _Resolver:
    """Collects each target once, however many estimators share it."""

    def __init__(self, argument: TargetArgument, traced: TracedEstimators, truth: Truth) -> None:
        self._traced, self._truth = traced, truth
        names = {estimator.name for estimator in traced.estimators}
        self._specific = {
            n: t for n, t in argument.items() if n in names and isinstance(t, Mapping)
        }
        self._shared = {n: t for n, t in argument.items() if n not in self._specific}
        self._parameters: dict[str, Parameter] = {}
        self.functions: dict[str, StaticFunction | None] = {}
        self.values: dict[str, Tree] = {}
        estimated = {p.name for estimator in traced.estimators for p in estimator.parameters}
        for name, target in self._shared.items():
            if isinstance(target, Mapping) and name not in estimated:
                raise ValueError(
                    f"targets has a dict for {name!r}, but no estimator has that name, and none "
                    "returns such an estimate."
                )
        # An unused target is harmless, unless it is a misspelling that a default would replace.
        for name in self._shared.keys() - estimated:
            for match in difflib.get_close_matches(
                str(name), map(str, estimated - argument.keys())
            ):
                warnings.warn(
                    f"No estimator returns the target {name!r}. Did you mean {match!r}?",
                    skip_file_prefixes=(PACKAGE_PREFIX,),
                )

    def _add_target(self, key: str, target: Tree, parameter: Parameter) -> None:
        truth, name = self._truth, f"The target of {parameter.name!r}"
        if callable(target):
            function: TargetFunction = truth.adapt_target(target)

            def evaluate_target(scenario: Tree) -> Tree:
                return jax.tree.map(
                    jnp.asarray, _read_value(function(scenario), parameter, (), name)
                )

            self.functions[key] = make_static(evaluate_target, truth.get_scenario_type())
            return
        ndim, count = len(truth.batch_shape), truth.scenario_count
        value = _read_value(target, parameter, truth.batch_shape, name)
        self.values[key] = jax.tree.map(lambda a: a.reshape(count, *a.shape[ndim:]), value)

    def assign_targets(self, estimator: Estimator) -> tuple[tuple[str, str], ...]:
        """Pair each of the estimator's parameters with the name of its target."""
        specific, owners = (
            self._specific.get(estimator.name, {}),
            self._traced.owners[estimator.name],
        )
        keys, unknown_count = {}, 0
        for parameter in estimator.parameters:
            key = name = parameter.name
            target = specific.get(name, self._shared.get(name))
            if target is None and self._truth.provides_target(
                estimator.name, name, owners.get(name)
            ):
                keys[name], self.functions[name] = name, None
                continue
            unknown_count += target is None
            # Regressions with different terms take different entries of a shared target.
            if name in specific or not parameter.has_same_entries(
                self._parameters.setdefault(name, parameter)
            ):
                key = qualify_name(estimator.name, name)
            if key not in self.functions and key not in self.values:
                self._add_target(key, target, parameter)
            keys[name] = key
        if keys and unknown_count == len(keys):
            raise ValueError(
                f"The estimator {estimator.name!r} returns {', '.join(map(repr, keys))}, but "
                f"targets has {', '.join(map(repr, self._shared)) or 'no entry for it'}. Say what "
                f"it estimates: targets={{{next(iter(keys))!r}: true value}}."
            )
        return tuple(keys.items())


def resolve_targets(
    argument: TargetArgument | None, traced: TracedEstimators, truth: Truth
) -> tuple[ResolvedTargets, dict[str, Tree]]:
    """Assign a target to each estimate. Also return the constant ones, by scenario."""
    if not isinstance(argument, Mapping | None):
        raise TypeError(
            f'targets must be a dict, such as {{"slope": 0.4}}, not {type(argument).__name__}.'
        )
    resolver = _Resolver(argument or {}, traced, truth)
    assignments = tuple((e.name, resolver.assign_targets(e)) for e in traced.estimators)
    return ResolvedTargets(tuple(resolver.functions.items()), assignments), resolver.values
