"""The conversion of a SciPy sparse matrix to a `SparseMatrix`, or to an array if it is small."""

from typing import Any

import numpy as np
from scipy import sparse

from ....backend.platforms import get_tuning
from ....data.host_matrices import MAX_SPARSE_ENTRIES
from ....inputs.conversion import MAX_LABEL_COUNT, as_numbers
from .blocks import RowBlock
from .matrix import SparseMatrix

# A matrix with a larger fraction of nonzero entries is faster as an array, and hardly larger.
_MAX_MATRIX_DENSITY = 0.25
# A column with a larger fraction can be nearly constant, so it is stored densely and centred.
_MAX_COLUMN_DENSITY = 0.5
# Eliminating a smaller fraction of the columns saves too little of a factorisation.
_MIN_DISJOINT_FRACTION = 1 / 8
# The cost of a row in a later block, relative to its own entries': it is padded, and gathered.
_LATER_BLOCK_COST = 3


def pack_matrix(X: Any) -> np.ndarray | SparseMatrix:
    """`X` is a SciPy sparse matrix or array in any format. It is never modified."""
    matrix, tuning = _read_canonical(X), get_tuning()
    (row_count, column_count), size = matrix.shape, matrix.shape[0] * matrix.shape[1]
    is_small = size <= tuning.densified_entries or column_count <= tuning.densified_columns
    if is_small or matrix.nnz > _MAX_MATRIX_DENSITY * size:
        return matrix.toarray()
    start, stop = _find_disjoint_columns(matrix)
    is_dense = np.bincount(matrix.indices, minlength=column_count) > _MAX_COLUMN_DENSITY * row_count
    is_dense[start:stop] = False
    dense: Any = np.empty((row_count, 0), matrix.dtype)
    if len(dense_indices := np.flatnonzero(is_dense)):
        dense = matrix[:, dense_indices].toarray()
        matrix = _select_entries(matrix, ~is_dense[matrix.indices])
    blocks = _split_rows(matrix, tuning.min_block_terms)
    return SparseMatrix(dense, blocks, tuple(dense_indices.tolist()), column_count, (start, stop))


def _read_canonical(X: Any) -> sparse.csr_array:
    """X in CSR format, with sorted indices and with no duplicates or stored zeros."""
    if X.ndim > 2:
        raise ValueError(f"A sparse X needs the shape (n, p), but has {X.shape}.")
    X = X.reshape((X.shape[0], 1)) if X.ndim == 1 else X
    if max(X.shape[0], X.nnz) > MAX_SPARSE_ENTRIES or X.shape[1] > MAX_LABEL_COUNT:
        raise ValueError(
            f"A sparse X may have {MAX_SPARSE_ENTRIES:,} rows, as many stored entries, and "
            f"{MAX_LABEL_COUNT:,} columns, but has shape {X.shape} and {X.nnz:,} entries."
        )
    matrix = sparse.csr_array(X)
    matrix.check_format()
    matrix.data = as_numbers(matrix.data, "X")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix if matrix.data.all() else _select_entries(matrix, matrix.data != 0)


def _select_entries(matrix: sparse.csr_array, is_kept: np.ndarray) -> sparse.csr_array:
    starts = np.append(0, np.cumsum(is_kept))[matrix.indptr]
    return sparse.csr_array((matrix.data[is_kept], matrix.indices[is_kept], starts), matrix.shape)


def _find_disjoint_columns(matrix: sparse.csr_array) -> tuple[int, int]:
    """The longest range of columns in which no row has two entries; empty if that is short."""
    previous = np.append(np.full(1, -1, matrix.indices.dtype), matrix.indices)
    previous[matrix.indptr] = -1
    # For each column, the last one before it with which it shares a row.
    conflicts = np.full(matrix.shape[1], -1, previous.dtype)
    np.maximum.at(conflicts, matrix.indices, previous[:-1])
    starts = np.maximum.accumulate(conflicts) + 1
    last = int(np.argmax(np.arange(len(starts)) - starts))
    start, stop = int(starts[last]), last + 1
    return (start, stop) if stop - start >= _MIN_DISJOINT_FRACTION * len(starts) else (0, 0)


def _split_rows(matrix: sparse.csr_array, min_block_terms: int) -> tuple[RowBlock, ...]:
    """Group the rows by length, so that a few long rows do not widen the others.

    A block's cost is the number of products in its Gram matrix, padding included.
    """
    lengths = np.diff(matrix.indptr)
    counts = np.bincount(lengths, minlength=2)
    squares = np.arange(len(counts), dtype=float) ** 2
    total = counts @ squares
    later = total - np.cumsum(counts * squares)
    costs = len(lengths) * squares + _LATER_BLOCK_COST * later + min_block_terms * (later > 0)
    width = 1 + int(np.argmin(costs[1:]))
    rows = np.flatnonzero(is_long := lengths > width)
    first = _select_entries(matrix, np.repeat(~is_long, lengths)) if len(rows) else matrix
    blocks = [_pad_rows(first, width, None)]
    while len(rows):
        width = int(lengths[rows].max())
        is_last = len(rows) * width**2 <= max(total / 4, min_block_terms)
        is_taken = is_last | (2 * lengths[rows] > width)
        taken, rows = rows[is_taken], rows[~is_taken]
        blocks.append(_pad_rows(matrix[taken], width, taken[:, None].astype(np.int32)))
    return tuple(blocks)


def _pad_rows(matrix: sparse.csr_array, width: int, rows: Any) -> RowBlock:
    row_count = matrix.shape[0]
    shifts = width * np.arange(row_count) - matrix.indptr[:-1]
    positions = np.arange(matrix.nnz) + np.repeat(shifts, np.diff(matrix.indptr))

    def pad_entries(entries: np.ndarray) -> Any:
        padded = np.zeros(row_count * width, entries.dtype)
        padded[positions] = entries
        return padded.reshape(row_count, width)

    indices = matrix.indices.astype(np.int32, copy=False)
    return RowBlock(pad_entries(indices), pad_entries(matrix.data), rows)
