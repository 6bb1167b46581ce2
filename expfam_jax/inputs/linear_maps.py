"""Reading the matrices, vectors and noise of a linear map of a Gaussian, in its labels' order."""

from typing import Any

import numpy as np

from ..backend.trees import is_traced
from .conversion import as_numbers
from .covariances import check_finite, check_semidefinite
from .labels import AxisLabels, align_affine_map, align_arguments, get_axis_names, select_columns


def _read_map(matrix: object, vector: object, size: int, name: str) -> tuple[Any, Any]:
    arrays = as_numbers(matrix, "matrix"), as_numbers(vector, name)
    shape, vector_shape = map(np.shape, arrays)
    if (
        len(shape) < 2
        or not shape[-2]
        or shape[-1] != size
        or vector_shape[-1:] not in ((), shape[-2:-1])
    ):
        raise ValueError(
            f"matrix needs {size} columns, and {name} an entry for each row, but they have shapes "
            f"{shape} and {vector_shape}."
        )
    return arrays


def read_affine_map(
    matrix: object, shift: object, size: int, labels: AxisLabels | None
) -> tuple[Any, Any, AxisLabels | None]:
    """Return the matrix, the shift, and the labels of the image."""
    matrix, shift, labels = align_affine_map(matrix, shift, labels)
    return *_read_map(matrix, shift, size, "shift"), labels


def read_noise_covariance(value: object, size: int, labels: AxisLabels | None) -> Any:
    """Convert a scalar, or matrices of this `size` whose entries have the event `labels`."""
    name, labels = "noise_covariance", AxisLabels((), labels.event if labels else None)
    array = as_numbers(align_arguments({name: value}, {name: 2}, labels)[0][name], name)
    if np.ndim(array) and array.shape[-2:] != (size, size):
        raise ValueError(
            f"{name} must be a scalar, or have a row and a column for each of the {size} rows of "
            f"matrix, but has shape {array.shape}."
        )
    check_semidefinite(array if np.ndim(array) or is_traced(array) else np.atleast_2d(array), name)
    return array


def read_linear_observation(
    matrix: object, noise_covariance: object, y: object, size: int, labels: AxisLabels | None
) -> tuple[Any, Any, Any]:
    """Return the matrix, y and the covariance, in the order of the matrix's rows."""
    rows = (*get_axis_names(matrix), None)[0]
    if rows is None or rows.is_default:
        # y and the covariance must still agree with each other.
        rows = (None, *get_axis_names(y))[-1]
    matrix = select_columns(matrix, labels.event if labels else None, "matrix")
    array, values = _read_map(matrix, select_columns(y, rows, "y"), size, "y")
    if not np.ndim(values) and array.shape[-2] > 1:
        raise ValueError(f"y needs an entry for each of the {array.shape[-2]} rows of matrix.")
    if not is_traced(values):
        check_finite(values, "y", np.isnan(values), " Mark a missing entry with NaN.")
    check_finite(array, "matrix")
    return (
        array,
        values,
        read_noise_covariance(noise_covariance, array.shape[-2], AxisLabels((), rows)),
    )
