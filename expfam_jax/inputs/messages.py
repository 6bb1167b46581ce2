"""Parts of error messages: an invalid entry's index, an argument, and a call of `given`."""

from collections.abc import Sequence

import numpy as np


def describe_index(index: tuple[int, ...]) -> str:
    """Return " at index ...", or an empty string for a scalar."""
    if not index:
        return ""
    return f" at index {index[0] if len(index) == 1 else index}"


def describe_argument(value: object) -> str:
    """The `repr` of `value`; or its type if that has several lines, as for a frame or a fit."""
    text = repr(value)
    return f"an object of type {type(value).__name__}" if "\n" in text else text


def find_first_true(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def describe_given(names: Sequence[str]) -> str:
    """Write the call of `Family.given` that fixes these parameters."""
    return f"given({', '.join(f'{name}=...' for name in names)})"
