"""Rectangular matrices, and the covariances of their rows and of their columns."""

import math
from typing import Self

from ..backend.batching import Shape
from .array_supports import LowerCholesky, PositiveDefinite
from .supports import Interval, Support

# T has the square of this many entries, and A takes a time that grows as the cube.
MAX_MATRIX_ENTRIES = 1024


class MatrixSize(int):
    """The size of a family of rectangular matrices. As a number, it is the longer axis's length.

    An axis of length 0 is not known yet. A plain integer is the size of square matrices.
    """

    shape: Shape

    def __new__(cls, row_count: int, column_count: int) -> Self:
        size = super().__new__(cls, max(row_count, column_count))
        size.shape = row_count, column_count
        return size

    def __getnewargs__(self) -> Shape:  # type: ignore[override]
        return self.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and self.shape == get_matrix_shape(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return int.__hash__(self)

    def __repr__(self) -> str:
        return " × ".join(str(length or "any") for length in self.shape)


def get_matrix_shape(size: int | None) -> Shape:
    return size.shape if isinstance(size, MatrixSize) else (size or 0,) * 2


def merge_sizes(known: int | None, size: int) -> int | None:
    """Return the size that has the axes of both, or None if they differ in one."""
    pairs = [*zip(get_matrix_shape(known), get_matrix_shape(size), strict=True)]
    if any(first and second and first != second for first, second in pairs):
        return None
    return MatrixSize(*map(max, pairs)) if isinstance(size, MatrixSize) else size


class RealMatrices(Interval):
    """Matrices of any shape, whose entries are all free."""

    def __init__(self) -> None:
        super().__init__(-math.inf, math.inf, "the real matrices", ndim=2)

    def get_shape(self, size: int | None) -> Shape:
        return get_matrix_shape(size)

    def infer_event_size(self, shape: Shape) -> int:
        if not 0 < math.prod(shape) <= MAX_MATRIX_ENTRIES:
            raise ValueError(
                f"A matrix may have from 1 to {MAX_MATRIX_ENTRIES:,} entries, but has shape "
                f"{shape}."
            )
        return MatrixSize(*shape)


class _AlongAxis(Support):
    """Square matrices that are as long as one `axis` of a rectangular matrix."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def get_shape(self, size: int | None) -> Shape:
        return (get_matrix_shape(size)[self.axis],) * 2

    def infer_event_size(self, shape: Shape) -> int:
        return MatrixSize(*(shape[-1] * (axis == self.axis) for axis in range(2)))


class AxisCovariances(_AlongAxis, PositiveDefinite):
    """The covariances along one axis."""


class AxisFactors(_AlongAxis, LowerCholesky):
    """The Cholesky factors of those covariances."""
