"""Cache keys for users' functions, derived from what they compute.

A function's identity misses a change to a global that it reads, and differs between equal lambdas.
Lowered text omits large constants.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from .jaxprs import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    WrappedFun,
    call_traced,
    trace_function,
)
from .modes import use_float64_engine
from .trees import Tree, is_traced


class Fingerprint:
    """Equal for programs that compute the same function. Its hash is computed once."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


# JAX reuses the program of a nested `jit`, so each is read once.
_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()
_features: weakref.WeakKeyDictionary[Jaxpr, frozenset[str]] = weakref.WeakKeyDictionary()
_CLOSURE = "closure in a derivative rule"


def _hash_array(array: Array | np.ndarray) -> Hashable:
    """Hash the values of `array`. A tracer has none, so its result equals no other."""
    if is_traced(array):
        return object()
    with jax.ensure_compile_time_eval():
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        values = np.asarray(array)
    return values.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()


def _hash_parameter(value: object) -> Hashable:
    if isinstance(value, Jaxpr):
        return _hash_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_hash_parameter, value))
    if isinstance(value, np.ndarray):
        return _hash_array(value)
    if isinstance(value, WrappedFun):
        # A custom derivative rule, which JAX wraps anew at each call and traces only on demand.
        return value.debug_info.func_src_info
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _hash_jaxpr(jaxpr: Jaxpr) -> Fingerprint:
    if (fingerprint := _fingerprints.get(jaxpr)) is not None:
        return fingerprint
    indices: dict[Var, int] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return _hash_array(atom.val), atom.aval
        return indices.setdefault(atom, len(indices)), atom.aval

    def describe_equation(equation: JaxprEqn) -> Hashable:
        params = ((name, _hash_parameter(v)) for name, v in equation.params.items())
        atoms = map(describe_atom, (*equation.invars, *equation.outvars))
        return equation.primitive, tuple(params), tuple(atoms)

    _fingerprints[jaxpr] = fingerprint = Fingerprint(
        tuple(map(_hash_array, jaxpr.consts)),
        tuple(map(describe_atom, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(map(describe_equation, jaxpr.eqns)),
        tuple(map(describe_atom, jaxpr.outvars)),
    )
    return fingerprint


def _has_closure_in_derivative_rule(equation: JaxprEqn) -> bool:
    params = equation.params
    return bool(params.get("num_consts")) and any(
        isinstance(value, WrappedFun) for value in params.values()
    )


def _list_features(program: Jaxpr) -> frozenset[str]:
    """List the names of the primitives in `program` and its nested programs, and any `_CLOSURE`."""
    if (features := _features.get(program)) is None:
        names = {equation.primitive.name for equation in program.eqns}
        names |= {_CLOSURE} if any(map(_has_closure_in_derivative_rule, program.eqns)) else set()
        nested = (inner for e in program.eqns for inner in jaxprs_in_params(e.params))
        _features[program] = features = frozenset(names.union(*map(_list_features, nested)))
    return features


def compute_program_fingerprint(program: Jaxpr, captured: Sequence[Array]) -> Fingerprint:
    """Fingerprint a result of `trace_function`, whose `captured` arrays are passed as arguments.

    Their values count only if a custom derivative rule may hold its own reference to them.
    """
    has_closure = captured and _CLOSURE in _list_features(program)
    values = [_hash_array(array) for array in captured] if has_closure else []
    return Fingerprint(_hash_jaxpr(program), *(array.dtype for array in captured), *values)


def has_callback(program: Jaxpr) -> bool:
    return not {"pure_callback", "io_callback"}.isdisjoint(_list_features(program))


def has_while_loop(program: Jaxpr) -> bool:
    return "while" in _list_features(program)


@dataclasses.dataclass(frozen=True)
class StaticFunction:
    """A user's function as a static argument. Equal ones share compiled code."""

    fingerprint: Fingerprint
    function: Callable[..., Tree] = dataclasses.field(compare=False)

    def __call__(self, *args: Tree) -> Tree:
        return call_traced(self.function, *args)


def make_static(function: Callable[..., Tree], *args: Tree) -> StaticFunction:
    """Key `function` by its float64 program for these arguments, and by the arrays that it reads.

    `args` may be shapes and dtypes.
    """
    with use_float64_engine():
        program, captured, structure = trace_function(function, *args)
    values = map(_hash_array, captured)
    fingerprint = Fingerprint(_hash_jaxpr(program), structure, *values)
    return StaticFunction(fingerprint, function)
