"""The result of a hypothesis test, and the tail probabilities of the usual statistics."""

from collections.abc import Hashable
from typing import override

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.trees import pytree, static_field
from ..inputs.validation import format_array
from ..numerics.tail_probabilities import compute_beta_tails, compute_gamma_tails
from .formatting import DataFrame, FrameContents, build_long_frame, format_table, is_printable

_MAX_PRINTED_TERMS = 60


@pytree
class Test:
    """The result of a hypothesis test. Each array has the batch shape, and is NaN if a fit failed.

    Attributes:
        name: a description of the test.
        statistic: the value of the test statistic for the data.
        pvalue: the probability, under the null hypothesis, of a statistic at least as extreme.
        df: the degrees of freedom of a χ² statistic, or of an F statistic's numerator.
        failures: the number of bootstrap replicates that gave no statistic, and were omitted.
        denominator_df: the degrees of freedom of an F statistic's denominator.
        estimate: the contrasts of `test_contrast`, along a further last axis.
        stderr: their standard errors.
    """

    __test__ = False  # Keeps pytest from collecting this class.

    name: str = static_field()
    statistic: Array
    pvalue: Array
    df: Array | None = None
    failures: Array | None = None
    denominator_df: Array | None = None
    estimate: Array | None = None
    stderr: Array | None = None

    def _get_printed_fields(self) -> dict[str, Array]:
        fields = {
            "statistic": self.statistic,
            "df": self.df,
            "denominator df": self.denominator_df,
            "p-value": self.pvalue,
            "failed replicates": self.failures,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def __repr__(self) -> str:
        if not is_printable(self, self.statistic):
            return f"Test({self.name})"
        with np.printoptions(formatter={"float": "{:.4g}".format}):
            parts = [f"{n} {format_array(v)}" for n, v in self._get_printed_fields().items()]
        return f"{self.name}: {', '.join(parts)}"


@pytree
class TermTests(Test):
    """A test of each of a model's `terms`, which lie along the last axis of every array.

    Indexing with a term's label gives its `Test`.
    """

    terms: tuple[Hashable, ...] = static_field(default=())

    def __getitem__(self, term: Hashable) -> Test:
        if term not in self.terms:
            raise KeyError(f"No term has the label {term!r}. The terms are in `terms`.")
        index, arrays = self.terms.index(term), self._get_columns()
        return Test(self.name, **{name: array[..., index] for name, array in arrays.items()})

    def _get_columns(self) -> dict[str, Array]:
        names = ("statistic", "df", "denominator_df", "pvalue")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def to_frame(self) -> DataFrame:
        """Tabulate the tests, in a pandas frame with a row for each term of each fit."""
        contents = FrameContents({"term": self.terms}, self._get_columns())
        placeholder = jnp.zeros(self.statistic.shape[:-1], int)
        return build_long_frame(placeholder, contents).drop(columns="status")

    @override
    def __repr__(self) -> str:
        if not is_printable(self, self.statistic) or self.statistic.ndim != 1:
            return Test.__repr__(self)
        fields = {name: np.asarray(array) for name, array in self._get_printed_fields().items()}
        rows = [
            [
                str(term),
                *(f"{a[i]:{'.7g' if n.endswith('df') else '.4g'}}" for n, a in fields.items()),
            ]
            for i, term in enumerate(self.terms[:_MAX_PRINTED_TERMS])
        ]
        table = format_table(["", *fields], rows, len(self.terms) - _MAX_PRINTED_TERMS)
        return "\n".join([f"{self.name} of each term", *table])


def compute_tail_probability(
    statistic: Array, df: Array, denominator_df: Array | None = None
) -> Array:
    """The upper tail of a scalar χ² statistic, or with `denominator_df` of an F statistic."""
    is_regular = (statistic > 0) & (statistic < jnp.inf) & (df > 0)
    limit = jnp.where(jnp.isnan(statistic), jnp.nan, statistic == 0)
    df, statistic = jnp.where(is_regular, df, 2.0), jnp.where(is_regular, statistic, 2.0)
    if denominator_df is None:
        return jnp.where(is_regular, compute_gamma_tails(df / 2, statistic / 2).mirrored.cdf, limit)
    other_df = jnp.where(is_regular, denominator_df, 2.0)
    total = other_df + df * statistic
    tails = compute_beta_tails(other_df / 2, df / 2, other_df / total, df * statistic / total)
    return jnp.where(is_regular, tails.cdf, limit)
