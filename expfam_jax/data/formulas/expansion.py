"""The columns of a formula's terms. A categorical term is expanded into a sparse matrix.

formulaic decides which factors of each term lose a level, and supplies the contrasts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from scipy import sparse

from ...backend.platforms import get_tuning
from ..host_matrices import (
    MAX_SPARSE_ENTRIES,
    HostMatrix,
    invalidate_rows,
    multiply_rows,
    stack_columns,
)
from .expressions import EvaluationOptions
from .factors import CategoricalFactor, FactorResult, NumericFactor

type Factors = dict[str, NumericFactor | CategoricalFactor]


@dataclasses.dataclass(frozen=True, eq=False)
class NumericEncoder:
    """The columns of a numeric factor. formulaic unpacks one that is not a single vector."""

    text: str
    names: tuple[str, ...]
    specification: formulaic.ModelSpec | None = None

    @property
    def is_reduced(self) -> bool:
        """Whether an intercept replaces a column."""
        return self.specification is not None and len(self.specification.formula) > 1

    def count_entries(self, values: object) -> int:
        return len(self.names)

    def build_columns(self, values: Any, row_count: int) -> np.ndarray:
        if self.specification is None:
            return values.reshape(row_count, 1)
        matrix = _materialize(self.specification, {self.text: values}, row_count)
        return np.asarray(matrix.__wrapped__, float)[:, matrix.shape[1] - len(self.names) :]


@dataclasses.dataclass(frozen=True, eq=False)
class LevelEncoder:
    """The columns of a categorical factor, from the index of each row's level."""

    text: str
    names: tuple[str, ...]
    coding: sparse.csr_array  # It has a row for each level.

    def count_entries(self, codes: np.ndarray) -> np.ndarray:
        return np.diff(self.coding.indptr).astype(int)[codes]

    def build_columns(self, codes: np.ndarray, row_count: int) -> sparse.csr_array:
        return self.coding[codes]


type Encoder = NumericEncoder | LevelEncoder


class TermProduct(NamedTuple):
    """Some columns of a term: each product of one column from every encoder."""

    term: str
    scale: float
    encoders: tuple[Encoder, ...]

    @property
    def width(self) -> int:
        return math.prod(len(encoder.names) for encoder in self.encoders)

    @property
    def is_categorical(self) -> bool:
        return any(isinstance(encoder, LevelEncoder) for encoder in self.encoders)

    def generate_names(self) -> Iterator[str]:
        choices = itertools.product(*(encoder.names for encoder in reversed(self.encoders)))
        return (":".join(reversed(choice)) for choice in choices)


class Expansion(NamedTuple):
    """The recipe for a design's columns, without the intercept's."""

    products: tuple[TermProduct, ...]
    is_sparse: bool

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for product in self.products for name in product.generate_names())

    @property
    def term_widths(self) -> dict[str, int]:
        groups = itertools.groupby(self.products, lambda product: product.term)
        return {term: sum(product.width for product in products) for term, products in groups}

    def build_matrix(self, values: Mapping[str, Any], is_invalid: np.ndarray) -> HostMatrix:
        """The design of the rows whose factors have the `values` from `encode_factors`."""
        row_count = len(is_invalid)
        self._check_entry_count(values, row_count)

        @functools.cache
        def build_columns(encoder: Encoder) -> HostMatrix:
            return encoder.build_columns(values[encoder.text], row_count)

        def build_product(product: TermProduct) -> HostMatrix:
            columns = functools.reduce(multiply_rows, map(build_columns, product.encoders))
            return columns if product.scale == 1 else product.scale * columns

        with np.errstate(all="ignore"):
            parts = [*map(build_product, self.products)]
        return invalidate_rows(stack_columns(parts, row_count, self.is_sparse), is_invalid)

    def _check_entry_count(self, values: Mapping[str, Any], row_count: int) -> None:
        def count_entries(product: TermProduct) -> int:
            lengths = math.prod(e.count_entries(values[e.text]) for e in product.encoders)
            return int(np.broadcast_to(lengths, row_count).sum())

        if not self.is_sparse:
            return
        counts = [*map(count_entries, self.products)]
        if sum(counts) > MAX_SPARSE_ENTRIES:
            raise ValueError(
                f"Its columns have {sum(counts):,} nonzero entries, but a sparse design holds at "
                f"most {MAX_SPARSE_ENTRIES:,}. The term {self.products[np.argmax(counts)].term} "
                f"has {max(counts):,}. Treatment and sum contrasts need about one for each row."
            )


def encode_factors(
    factors: Factors, results: Mapping[str, FactorResult], options: EvaluationOptions
) -> tuple[dict[str, Any], np.ndarray | bool]:
    """Each factor's numbers or level indices, and the rows that have a missing or new level."""
    values = {}
    is_null: Any = np.False_
    for text, factor in factors.items():
        encoded = factor.encode_values(results[text])
        if encoded.unknown_level is not None and not options.is_lenient:
            raise ValueError(
                f"{text} has the level {encoded.unknown_level!r}, which is not one of the "
                f"{factor.width:,} levels of the fit."
            )
        values[text], is_null = encoded.values, is_null | encoded.is_null
    return values, is_null


def plan_expansion(
    terms: Sequence[Term], factors: Factors, values: Mapping[str, Any], row_count: int
) -> Expansion:
    """Choose columns that have full rank unless the data are collinear."""

    @functools.cache
    def create_encoder(text: str, is_reduced: bool) -> Encoder:
        if isinstance(factor := factors[text], CategoricalFactor):
            return _create_level_encoder(text, factor, is_reduced)
        return _create_numeric_encoder(text, values[text], is_reduced, row_count)

    # The structure depends only on which factors span the intercept, so each is one dummy column.
    placeholders = {
        text: FactorValues(
            {0: np.ones(1)}, kind="numerical", spans_intercept=f.spans_intercept, drop_field=0
        )
        for text, f in factors.items()
    }
    structure = _materialize(_create_specification(terms), placeholders, 1).model_spec.structure
    products = tuple(
        TermProduct(
            ":".join(factor.expr for factor in term.factors),
            scoped.scale,
            tuple(create_encoder(part.factor.expr, part.reduced) for part in scoped.factors),
        )
        for term, scoped_terms, _ in structure
        for scoped in scoped_terms
        if scoped.factors
    )
    categorical_width = sum(product.width for product in products if product.is_categorical)
    return Expansion(products, categorical_width > get_tuning().densified_columns)


def _create_specification(terms: Sequence[Term]) -> formulaic.ModelSpec:
    """Each factor is looked up by its text, since it has already been evaluated."""

    def as_lookup(factor: Factor) -> Factor:
        is_literal = factor.eval_method is Factor.EvalMethod.LITERAL
        return factor if is_literal else Factor(factor.expr, eval_method="lookup")

    lookups = formulaic.SimpleFormula([Term(map(as_lookup, term.factors)) for term in terms])
    return formulaic.ModelSpec(lookups, output="numpy", na_action="ignore")


def create_factor_specification(text: str, is_reduced: bool) -> formulaic.ModelSpec:
    """Beside an intercept, formulaic drops a column of a factor that spans it."""
    terms = [Term([Factor("1", eval_method="literal")])] * is_reduced + [Term([Factor(text)])]
    return _create_specification(terms)


def _materialize(
    specification: formulaic.ModelSpec, context: Mapping[str, object], row_count: int
) -> formulaic.ModelMatrix:
    with np.errstate(all="ignore"):
        return specification.get_model_matrix(pd.DataFrame(index=range(row_count)), context)


def _create_numeric_encoder(
    text: str, values: object, is_reduced: bool, row_count: int
) -> NumericEncoder:
    if type(values) is np.ndarray and values.ndim == 1:
        return NumericEncoder(text, (text,))
    specification = create_factor_specification(text, is_reduced)
    specification = _materialize(specification, {text: values}, row_count).model_spec
    return NumericEncoder(
        text, tuple(map(str, specification.column_names[is_reduced:])), specification
    )


def _read_contrasts(contrasts: Any) -> Contrasts:
    if contrasts is None:
        return TreatmentContrasts()
    if isinstance(contrasts, type) and issubclass(contrasts, Contrasts):
        return contrasts()
    return contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)


def _create_level_encoder(text: str, factor: CategoricalFactor, is_reduced: bool) -> LevelEncoder:
    levels, contrasts = list(factor.levels), _read_contrasts(factor.contrasts)
    if len(levels) <= is_reduced:
        return LevelEncoder(text, (), sparse.csr_array((1, 0)))
    coding = contrasts.get_coding_matrix(levels, is_reduced, sparse=True)
    if coding.shape[0] != len(levels):
        raise ValueError(
            f"The contrasts of {text} have {coding.shape[0]:,} rows, but it has "
            f"{len(levels):,} levels."
        )
    template = contrasts.get_factor_format(levels, is_reduced)
    fields = contrasts.get_coding_column_names(levels, is_reduced)
    names = tuple(template.format(name=text, field=field) for field in fields)
    return LevelEncoder(text, names, sparse.csr_array(coding, dtype=float))
