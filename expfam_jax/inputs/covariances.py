"""Checks of matrices and covariances that may be singular, in eager calls."""

from typing import Any

import numpy as np

from ..backend.trees import is_traced
from ..numerics.covariance_factors import SEMIDEFINITE_TOLERANCE
from .messages import describe_index
from .validation import find_first_failure, format_array


def check_finite(array: Any, name: str, is_ignored: Any = False, remedy: str = "") -> None:
    if is_traced((array, is_ignored)):
        return
    host = np.asarray(array)
    if (index := find_first_failure(np.isfinite(host) | np.asarray(is_ignored))) is not None:
        raise ValueError(
            f"{name} must be finite, but is {host[index]}{describe_index(index)}.{remedy}"
        )


def check_semidefinite(matrices: Any, name: str) -> None:
    """Raise unless each matrix is finite, symmetric and positive semidefinite, up to rounding."""
    check_finite(matrices, name)
    if is_traced(matrices):
        return
    host = np.asarray(matrices, float)
    variances = np.diagonal(host, axis1=-2, axis2=-1)
    scales = np.sqrt(np.where(variances > 0, variances, 1.0))
    correlations = host / scales[..., None] / scales[..., None, :]
    is_valid = np.abs(correlations - correlations.mT).max((-2, -1)) <= SEMIDEFINITE_TOLERANCE
    is_valid &= ((variances > 0) | (host == 0).all(-1)).all(-1)
    # An elimination's remainder may be several times the least eigenvalue.
    is_valid &= np.linalg.eigvalsh(correlations)[..., 0] >= -SEMIDEFINITE_TOLERANCE / 10
    if (index := find_first_failure(is_valid)) is not None:
        raise ValueError(
            f"{name} must be symmetric and positive semidefinite, but is "
            f"{format_array(host[index])}{describe_index(index)}."
        )
