"""Wald tests of linear hypotheses about a regression's coefficients."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...backend.batching import broadcast_map
from ...backend.host import jit_unless_small
from ...backend.placement import AnyArray, get_array_module
from ...backend.trees import Tree, fill_nan_unless, is_traced, sum_terms
from ...estimation.significance import TermTests, Test, compute_tail_probability
from ...estimation.uncertainty import compute_safe_sqrt
from ...inputs import dataframes
from ...inputs.conversion import as_numbers
from ...inputs.validation import check_broadcast, find_first_failure
from ...numerics.linalg import get_diagonal, invert_by_sweeping, invert_free_block
from .columns import Columns

# A contrast depends on earlier ones if they leave this fraction of its square, as float32 can.
_DEPENDENT_FRACTION = 1e-12
# The relative rounding error of the hypothesised value of such a contrast.
_VALUE_TOLERANCE = 1e-5
# A covariance with a larger variance inflation factor is singular to rounding.
_MAX_INFLATION = 1e13
# The most coefficient names that a message lists.
_MAX_LISTED_NAMES = 12


class Moments(NamedTuple):
    """A batch's m flattened coefficients and their covariance, finite where those are not."""

    coef: Array
    covariance: Array

    def compute_moments(self) -> Moments:
        return self


class MomentSource(Protocol):
    """A pytree from which a program can compute `Moments` in float64."""

    def compute_moments(self) -> Moments: ...


class Estimates(NamedTuple):
    """What the tests read from a batch of regressions."""

    source: MomentSource
    # As reported, where they mark the aliased and the infinite coefficients.
    coef: Array
    stderr: Array
    statistic_df: Array | None

    def read_arrays(self) -> tuple[Moments, Array, Array]:
        """The moments; which coefficients are NaN; and which have no standard error."""
        moments = self.source.compute_moments()
        is_missing, has_no_error = (
            jnp.isnan(array).reshape(moments.coef.shape) for array in (self.coef, self.stderr)
        )
        return moments, is_missing, has_no_error


class Term(NamedTuple):
    """The hypothesis that some flattened coefficients are 0, or equal those at `baselines`."""

    label: Hashable
    indices: tuple[int, ...]
    baselines: tuple[int, ...] | None = None


def list_column_terms(columns: Columns, first_index: int) -> list[Term]:
    """Each term that has any of the `columns`, of which the first has the index `first_index`."""
    formula = columns.formula
    widths = (
        [(name, 1) for name in columns.names] if formula is None else [*formula.term_widths.items()]
    )
    bounds = itertools.accumulate((width for _, width in widths), initial=first_index)
    pairs = zip(widths, itertools.pairwise(bounds), strict=True)
    return [Term(label, tuple(range(*ends))) for (label, width), ends in pairs if width]


def _find_coefficient(name: object, labels: Sequence[str]) -> int:
    label = (
        ": ".join(map(str, name))
        if isinstance(name, tuple) and str(name) not in labels
        else str(name)
    )
    if (count := labels.count(label)) == 1:
        return labels.index(label)
    if count:
        raise ValueError(f"{count} coefficients have the name {label!r}. Pass a matrix of numbers.")
    listed = ", ".join(map(repr, labels[:_MAX_LISTED_NAMES]))
    ending = ", ..." * (len(labels) > _MAX_LISTED_NAMES)
    raise ValueError(f"No coefficient has the name {name!r}. The names are {listed}{ending}.")


def _is_named_row(row: object) -> bool:
    if dataframes.is_series(row) and dataframes.has_index(row):
        return type(row.index).__name__ != "RangeIndex"
    return isinstance(row, str | Mapping)


def _align_weights(names: Sequence[object], weights: AnyArray, labels: Sequence[str]) -> AnyArray:
    """Expand the last axis of `weights`, which belongs to `names`, to all the coefficients."""
    indices = np.array([_find_coefficient(name, labels) for name in names], int)
    return weights @ (indices[:, None] == np.arange(len(labels))).astype(weights.dtype)


def _read_row(row: Tree, labels: Sequence[str]) -> AnyArray:
    if isinstance(row, str):
        row = {row: 1.0}
    if not _is_named_row(row):
        return as_numbers(row, "matrix")
    return _align_weights(
        list(row.keys()), as_numbers([w for _, w in row.items()], "matrix"), labels
    )


def _read_matrix(matrix: Tree, labels: Sequence[str]) -> AnyArray:
    """An array of shape (q, m), from any form of the argument of `test_contrast`."""
    if isinstance(matrix, np.ndarray) and matrix.dtype.kind in "UT":
        matrix = matrix.tolist()
    if (names := dataframes.get_column_names(matrix)) is not None:
        array = _align_weights(names, as_numbers(matrix, "matrix"), labels)
    elif isinstance(matrix, list | tuple) and any(map(_is_named_row, matrix)):
        rows = [_read_row(row, labels) for row in matrix]
        if any(np.shape(row) != (len(labels),) for row in rows):
            raise ValueError(f"Each row of matrix needs names, or {len(labels)} numbers.")
        array = get_array_module(*rows).stack(rows)
    else:
        array = _read_row(matrix, labels)
    if np.ndim(array) not in (1, 2) or array.shape[-1] != len(labels) or not array.size:
        raise ValueError(
            f"matrix needs a column for each of the {len(labels)} coefficients, any intercept "
            f"included, and at least one row, but has shape {np.shape(array)}."
        )
    if not is_traced(array) and not (np.isfinite(np.asarray(array)).all() and np.any(array)):
        raise ValueError("matrix must be finite, and must have an entry that is not 0.")
    return array.reshape(-1, len(labels))


def _compute_statistic(
    difference: Array, covariance: Array, is_used: Array, is_valid: Array
) -> Array:
    """The quadratic form over the used entries, which is NaN if their covariance is singular."""
    inverse = invert_free_block(lax.stop_gradient(covariance), is_used)
    inflation = (get_diagonal(inverse) * jnp.where(is_used, get_diagonal(covariance), 0.0)).max()
    is_valid &= (inflation < _MAX_INFLATION) & is_used.any()
    # A test that fails must give its inputs no NaN gradient.
    difference = jnp.where(is_used & is_valid, difference, 0.0)
    statistic = difference @ invert_free_block(covariance, is_used & is_valid) @ difference
    return fill_nan_unless(is_valid, statistic)


def _compute_significance(
    statistic: Array, df: Array, denominator_df: Array | None
) -> dict[str, Array]:
    """The fields of a `Test`, from a χ² statistic."""
    fields = {"statistic": statistic, "df": df}
    if denominator_df is not None:
        fields["statistic"] /= jnp.maximum(df, 1)
        fields["denominator_df"] = jnp.broadcast_to(denominator_df, statistic.shape)
    pvalue = broadcast_map(compute_tail_probability, (*fields.values(),), [0] * len(fields))
    return fields | {"pvalue": pvalue}


def _find_independent_rows(matrix: Array, value: Array) -> tuple[Array, Array]:
    """Which rows are independent of earlier ones, and whether the others' values agree."""
    matrix, value = lax.stop_gradient((matrix, value))
    magnitudes = jnp.abs(matrix).max(0)
    matrix /= jnp.where(magnitudes > 0, magnitudes, 1.0)
    gram = matrix @ matrix.T
    inverse, pivots = invert_by_sweeping(gram, jnp.ones(len(gram), bool), _DEPENDENT_FRACTION)
    combinations = gram @ inverse
    tolerance = _VALUE_TOLERANCE * (1 + jnp.abs(combinations).sum(1)) * jnp.abs(value).max()
    return pivots > 0, ((pivots > 0) | (jnp.abs(combinations @ value - value) <= tolerance)).all()


@jit_unless_small
def _test_contrasts(
    estimates: Estimates, matrix: Array, value: Array
) -> tuple[dict[str, Array], Array]:
    """The fields of a `Test`, and whether the hypothesis is consistent in any fit."""

    def test_fit(moments: Moments, has_no_error: Array, value: Array) -> Tree:
        coef, covariance = moments
        is_known = ~((matrix != 0) & has_no_error).any(1)
        coef = jnp.where(has_no_error, 0.0, coef)
        covariance = jnp.where(has_no_error[:, None] | has_no_error, 0.0, covariance)
        # A reference class's coefficients are constants.
        is_constant = (get_diagonal(covariance) == 0) & (coef == 0) & ~has_no_error
        is_used, is_consistent = _find_independent_rows(jnp.where(is_constant, 0.0, matrix), value)
        estimate, covariance = matrix @ coef, matrix @ covariance @ matrix.T
        statistic = _compute_statistic(
            estimate - value, covariance, is_used, is_known.all() & is_consistent
        )
        stderr = compute_safe_sqrt(get_diagonal(covariance))
        contrasts = fill_nan_unless(is_known, {"estimate": estimate, "stderr": stderr})
        return statistic, is_used.sum(dtype=float), contrasts, is_consistent

    moments, _, has_no_error = estimates.read_arrays()
    value = jnp.broadcast_to(value, (*jnp.shape(value)[:-1], len(matrix)))
    statistic, df, contrasts, is_consistent = broadcast_map(
        test_fit, (moments, has_no_error, value), [1, 2, 1, 1]
    )
    fields = _compute_significance(statistic, df, estimates.statistic_df) | contrasts
    return fields, is_consistent.any() | (not is_consistent.size)


def _get_test_name(estimates: Estimates) -> str:
    return "Wald χ² test" if estimates.statistic_df is None else "Wald F test"


def run_contrast_test(
    estimates: Estimates,
    labels: Sequence[str],
    batch_shape: tuple[int, ...],
    matrix: object,
    value: object,
) -> Test:
    """`labels` name the flattened coefficients."""
    rows, values = _read_matrix(matrix, labels), as_numbers(value, "value")
    if np.shape(values)[-1:] not in ((), (1,), (len(rows),)):
        raise ValueError(
            f"value needs one number, or one for each of the {len(rows)} rows of matrix along its "
            f"last axis, but has shape {np.shape(values)}."
        )
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError("value must be finite.")
    check_broadcast(
        (np.empty(batch_shape, bool), values), [0, min(np.ndim(values), 1)], "the fits and value"
    )
    work_entries = int(np.prod(batch_shape)) * max(len(labels), len(rows)) ** 2
    fields, is_consistent = _test_contrasts(
        estimates, rows, values, dtype=estimates.coef.dtype, work_entries=work_entries
    )
    if find_first_failure(is_consistent) is not None:
        raise ValueError(
            "The hypothesis contradicts itself: a row of matrix is a combination of the others, "
            "but its value is not the same combination of theirs."
        )
    return Test(_get_test_name(estimates), **fields)


@jit_unless_small
def _test_terms(estimates: Estimates, *, terms: tuple[Term, ...]) -> dict[str, Array]:
    def test_term(
        arrays: tuple[Moments, Array, Array], indices: Array, baselines: Array
    ) -> tuple[Array, Array]:
        (coef, covariance), is_missing, has_no_error = arrays
        has_baseline = baselines != indices
        is_used = ~is_missing[indices]
        is_valid = ~(is_used & (has_no_error[indices] | has_no_error[baselines])).any()
        sides = ((indices, jnp.ones(len(indices), bool), 1.0), (baselines, has_baseline, -1.0))
        difference = coef[indices] - jnp.where(has_baseline, coef[baselines], 0.0)
        block = sum_terms(
            jnp.where(
                left_mask[:, None] & right_mask,
                left_sign * right_sign * covariance[left[:, None], right],
                0.0,
            )
            for (left, left_mask, left_sign), (right, right_mask, right_sign) in itertools.product(
                sides, repeat=2
            )
        )
        return _compute_statistic(difference, block, is_used, is_valid), is_used.sum(dtype=float)

    # Terms of one size are tested together.
    sizes = [len(term.indices) for term in terms]
    order = np.argsort(sizes, kind="stable")
    groups = [[term for term in terms if len(term.indices) == size] for size in sorted(set(sizes))]

    def test_fit(*arrays: Tree) -> tuple[Array, Array]:
        results = [
            jax.vmap(test_term, (None, 0, 0))(
                arrays,
                jnp.array([term.indices for term in group]),
                jnp.array([term.baselines or term.indices for term in group]),
            )
            for group in groups
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[np.argsort(order)], *results)

    statistic, df = broadcast_map(test_fit, estimates.read_arrays(), [1, 2, 1, 1])
    denominator_df = estimates.statistic_df
    return _compute_significance(
        statistic, df, None if denominator_df is None else denominator_df[..., None]
    )


def run_term_tests(estimates: Estimates, terms: Sequence[Term]) -> TermTests:
    if not terms:
        raise ValueError("The model has no term but its intercept, which test_contrast can test.")
    # The labels are omitted, so that other names share the program.
    unlabelled = tuple(term._replace(label=None) for term in terms)
    fields = _test_terms(estimates, terms=unlabelled, dtype=estimates.coef.dtype)
    return TermTests(_get_test_name(estimates), **fields, terms=tuple(term.label for term in terms))
