"""Reading the arguments of `LinearGaussianModel` as a `System`, with errors that name the cause."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import get_event_ndims
from ...derived.gaussians import is_gaussian
from ...distributions.distribution import Distribution
from ...inputs import dataframes
from ...inputs.conversion import as_numbers, as_parameter
from ...inputs.covariances import check_finite, check_semidefinite
from ...inputs.labels import Names, get_axis_names, match_columns
from ...inputs.relabelling import get_labels
from ...inputs.validation import check_broadcast
from .system import EVENT_AXES, REQUIRED_NAMES, System


class EntryNames(NamedTuple):
    """The labels of the entries of each kind of vector."""

    state: Names | None = None
    observation: Names | None = None
    input: Names | None = None


def move_axis[A: (Array, np.ndarray)](array: A, source: int, destination: int) -> A:
    """`moveaxis`, which compiles nothing for a NumPy array, or for an axis that stays."""
    if source % array.ndim == destination % array.ndim:
        return array
    return (np if isinstance(array, np.ndarray) else jnp).moveaxis(array, source, destination)


def read_initial(
    initial: object, names: Names | None = None
) -> tuple[dict[str, object], EntryNames]:
    if not (isinstance(initial, Distribution) and is_gaussian(initial.family._bound)):
        raise TypeError(
            "initial must be the first state's Gaussian distribution, such as "
            f"ef.MultivariateNormal(loc, covariance_matrix), not {initial!r}."
        )
    params = initial.params
    if "covariance_matrix" in params:
        # `covariance()` is NaN for a singular matrix, which a traced caller may pass.
        loc, covariance = params["loc"], params["covariance_matrix"]
    elif initial.event_shape:
        loc, covariance = initial.mean(), initial.covariance()
    else:
        loc, covariance = initial.mean()[..., None], initial.variance()[..., None, None]
    labels = get_labels(initial)
    actual = labels.event if labels and initial.event_shape else None
    if actual and names and (indices := match_columns(actual, names, "initial")) is not None:
        loc, covariance = loc[..., indices], covariance[..., indices[:, None], indices]
    values: dict[str, object] = {"initial_loc": loc, "initial_covariance": covariance}
    return values, EntryNames(names or actual)


def read_time_varying(names: str | Iterable[str], given: Iterable[str]) -> tuple[str, ...]:
    selected = {names} if isinstance(names, str) else set(names)
    allowed = [name for name in given if not name.startswith("initial")]
    if unknown := selected - set(allowed):
        raise ValueError(
            f"time_varying must name arguments that are given, among {', '.join(allowed)}, but "
            f"has {unknown.pop()!r}."
        )
    return tuple(sorted(selected))


def _align_labels(value: object, name: str, names: EntryNames) -> tuple[object, EntryNames]:
    """Order the event axes of a frame or a series by `names`, and add the labels that it brings."""
    axes = get_axis_names(value)
    pairs = zip(reversed(range(len(axes))), reversed(EVENT_AXES[name]), strict=False)
    for axis, kind in pairs:
        if (actual := axes[axis]) is None or actual.is_default:
            continue
        if (expected := getattr(names, kind)) is None:
            names = names._replace(**{kind: actual})
        else:
            value = dataframes.take_indices(value, match_columns(actual, expected, name), axis)
    return value, names


def _read_array(value: object, name: str, is_time_varying: bool, sizes: dict[str, int]) -> Array:
    """Convert one argument, and record in `sizes` the lengths that it is the first to show."""
    array, kinds = as_numbers(value, name), EVENT_AXES[name]
    if np.ndim(array) == is_time_varying:
        # A scalar is a 1 × 1 matrix, or the offset of every entry.
        module = np if isinstance(array, np.ndarray) else jnp  # A Python number stays weakly typed.
        size = sizes.get(kinds[0], 1) if len(kinds) == 1 else 1
        array = module.expand_dims(array, tuple(range(-len(kinds), 0)))
        array = module.broadcast_to(array, (*array.shape[:-1], size))
    event_shape = array.shape[int(is_time_varying) :][-len(kinds) :]
    pairs = zip(kinds, event_shape, strict=False)
    if len(event_shape) < len(kinds) or not all(0 < n == sizes.setdefault(k, n) for k, n in pairs):
        axes = ["time"] * is_time_varying + ["...", *(f"{kind}_size" for kind in kinds)]
        known = "".join(f", {kind}_size is {sizes[kind]}" for kind in sizes if kind in kinds)
        raise ValueError(
            f"{name} must have shape ({', '.join(axes)}){known}, but its shape is {array.shape}."
        )
    (check_semidefinite if name.endswith("covariance") else check_finite)(array, name)
    array = move_axis(array, 0, -1 - len(kinds)) if is_time_varying else array
    return as_parameter(array, name, False)


def read_system(
    arguments: Mapping[str, object], time_varying: str | Iterable[str], names: EntryNames
) -> tuple[System, EntryNames]:
    """`arguments` has the keys of `EVENT_AXES`. An option that is not given may be None."""
    given = [name for name in EVENT_AXES if arguments.get(name) is not None]
    if missing := [name for name in REQUIRED_NAMES if name not in given]:
        raise TypeError(f"{missing[0]} must be an array, not None.")
    varying, values = read_time_varying(time_varying, given), {}
    sizes: dict[str, int] = {}
    for name in given:
        value = arguments[name]
        if dataframes.is_frame(value) or name not in varying:
            value, names = _align_labels(value, name, names)
        values[name] = _read_array(value, name, name in varying, sizes)
    system = System(values, varying)
    check_broadcast(
        system, get_event_ndims(system), "the model's arrays (time_varying marks a time axis)"
    )
    return system, names
