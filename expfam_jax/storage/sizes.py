"""The stored form of a family's event size."""

from ..domains.kronecker import MatrixSize


def write_size(size: int | None) -> list[int] | int | None:
    return [*size.shape] if isinstance(size, MatrixSize) else size


def read_size(node: list[int] | int | None) -> int | None:
    return MatrixSize(*node) if isinstance(node, list) else node
