"""Design matrices on the host, as NumPy arrays or in SciPy's CSR format, and their assembly."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

# A sparse design stores at most this many entries, which take 3 GB with their indices.
MAX_SPARSE_ENTRIES = 2**28

type HostMatrix = np.ndarray | sparse.csr_array


def to_dense(matrix: HostMatrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def to_sparse(matrix: HostMatrix) -> sparse.csr_array:
    """A dense matrix keeps its zeros, so that their products with NaN are NaN."""
    if not isinstance(matrix, np.ndarray):
        return matrix
    row_count, width = matrix.shape
    dtype = sparse.get_index_dtype(maxval=max(matrix.size, row_count))
    indices = np.tile(np.arange(width, dtype=dtype), row_count)
    starts = width * np.arange(row_count + 1, dtype=dtype)
    return sparse.csr_array((matrix.ravel(), indices, starts), matrix.shape)


def multiply_rows(left: HostMatrix, right: HostMatrix) -> HostMatrix:
    """Each row's products of an entry of `left` and one of `right`. The first varies fastest."""
    shape = (left.shape[0], left.shape[1] * right.shape[1])
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return (right[:, :, None] * left[:, None]).reshape(shape)
    left, right = to_sparse(left), to_sparse(right)
    lengths = np.diff(left.indptr)
    counts = lengths * np.diff(right.indptr)
    starts = np.append(0, np.cumsum(counts))
    rows = np.repeat(np.arange(shape[0]), counts)
    second, first = np.divmod(np.arange(starts[-1]) - starts[rows], lengths[rows])
    first, second = first + left.indptr[rows], second + right.indptr[rows]
    indices = left.indices[first] + left.shape[1] * right.indices[second]
    return sparse.csr_array((left.data[first] * right.data[second], indices, starts), shape)


def stack_columns(parts: Sequence[HostMatrix], row_count: int, is_sparse: bool) -> HostMatrix:
    if is_sparse:
        return sparse.hstack([*map(to_sparse, parts)], "csr")
    return np.hstack([np.empty((row_count, 0)), *map(to_dense, parts)])


def invalidate_rows(matrix: HostMatrix, is_invalid: np.ndarray) -> HostMatrix:
    """Put NaN in these rows: in place in a dense matrix, and in a sparse one's first column."""
    if isinstance(matrix, np.ndarray):
        matrix[is_invalid] = np.nan
    elif len(rows := np.flatnonzero(is_invalid)):
        entries = (np.full(len(rows), np.nan), (rows, np.zeros_like(rows)))
        return matrix + sparse.csr_array(entries, matrix.shape)
    return matrix


def merge_rows(
    parts: Sequence[tuple[np.ndarray, HostMatrix]], shape: tuple[int, int], is_sparse: bool
) -> HostMatrix:
    """A matrix of this `shape`, from the increasing indices and the rows of each of its `parts`.

    A row that no part has is invalid.
    """
    if len(parts) == 1 and len(parts[0][0]) == shape[0]:
        return parts[0][1]
    sources, start = np.zeros(shape[0], int), 1
    for rows, _ in parts:
        sources[rows], start = start + np.arange(len(rows)), start + len(rows)
    matrices = [np.zeros((1, shape[1])), *(matrix for _, matrix in parts)]
    if is_sparse:
        matrices[0] = sparse.csr_array(matrices[0])
    stacked = sparse.vstack(matrices, "csr") if is_sparse else np.vstack(matrices)
    return invalidate_rows(stacked[sources], sources == 0)
