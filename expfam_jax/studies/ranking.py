"""Candidate families, ranked by an information criterion."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backend.host import jit_unless_small
from ..backend.readback import is_readable
from ..backend.threads import call_concurrently
from ..backend.trees import Tree, pytree, static_field, sum_terms
from ..data.dataset import read_dataset
from ..distributions.product import FamilyLike, get_factor_labels, get_factors
from ..estimation.fitting import fit, fit_dataset
from ..estimation.formatting import (
    DataFrame,
    FrameContents,
    build_long_frame,
    format_table,
    is_printable,
)
from ..estimation.results import Fit, ProductFit
from ..estimation.summarizing import check_family, consume_stream
from ..inputs.conversion import DataLike
from ..solver.search import SolverOptions
from ..solver.status import Status, emit_fit_warning, is_usable_status, read_failures


def rank(
    families: Sequence[FamilyLike] | Mapping[str, FamilyLike],
    x: DataLike | Mapping[str, DataLike],
    criterion: str = "aic",
    **data: Any,
) -> Ranking:
    """Fit each family by maximum likelihood, and rank the fits by an information criterion.

    A family comes last for a data set to which it has no fit. If the cause is invalid data, such
    as a value outside its support, an eager call gives a `FitWarning` that names the observation.

    >>> import expfam_jax as ef
    >>> str(ef.rank([ef.Normal, ef.Exponential], [0.1, 0.3, 0.2, 1.4, 0.6, 3.5]).best)
    'Exponential'

    Args:
        families: the candidates, as a list or as a dict by name.
        x: the observations, of shape `(n, *batch, *event_shape)` if `axis` is 0.
        criterion: "aic" or "bic".
        data: `axis`, `weights`, `where`, `groups` and `num_groups`, as for `fit`.

    Returns:
        A `Ranking`, with the score of each family for each data set.
    """
    if criterion not in ("aic", "bic"):
        raise ValueError(f'criterion must be "aic" or "bic", not {criterion!r}.')
    if unknown := data.keys() - {"axis", "weights", "where", "groups", "num_groups"}:
        raise TypeError(f"rank takes no argument {min(unknown)!r}.")
    if isinstance(x, Iterator):
        raise TypeError("x cannot be a stream, since each family reads the data in turn.")
    named = dict(families) if isinstance(families, Mapping) else {repr(f): f for f in families}
    if not named or len(named) < len(families):
        raise ValueError(
            "families must hold at least one family, and their names must differ. Pass a dict to "
            "name them."
        )
    if len({_get_base_measure(family) for family in named.values()}) > 1:
        raise ValueError(
            "The families must all be of counts or all of real numbers, and of observations of "
            "one shape. If a continuous one has a point mass at 0, call hurdle() on the others."
        )
    datasets = {name: read_dataset(family, x, **data) for name, family in named.items()}
    if len({frozenset(dataset.column_names or ()) for dataset in datasets.values()}) > 1:
        raise ValueError(
            "The families take different columns of x, so their likelihoods are not comparable. "
            "Pass only the columns that they share."
        )

    def fit_candidate(name: str, strict: bool = False) -> Fit | ProductFit:
        dataset = consume_stream(named[name], datasets[name])
        return fit_dataset(named[name], dataset, None, SolverOptions(), strict=strict)

    # Families that iterate over the rows take longest to compile, so they start first.
    order = sorted(named, key=lambda name: not _needs_rows(named[name]))
    results = call_concurrently((functools.partial(fit_candidate, n) for n in order), (x, data))
    fits = [results[order.index(name)] for name in named]
    statuses = [result.status for result in fits]
    if all(map(is_readable, statuses)) and not any(
        is_usable_status(np.asarray(status)).any() for status in statuses
    ):
        fit(next(iter(named.values())), x, **data)  # Raises or warns, with the cause.
    _warn_about_invalid_data(dict(zip(named, statuses, strict=True)), fit_candidate)
    terms = [(f._get_log_likelihood_terms(), f.degrees_of_freedom, f.count) for f in fits]
    scores, differences, weights = _compute_scores(terms, statuses, is_bic=criterion == "bic")
    return Ranking(tuple(fits), scores, differences, weights, tuple(named), criterion)


def _warn_about_invalid_data(
    statuses: dict[str, Array], fit_candidate: Callable[[str, bool], object]
) -> None:
    """Give one warning, with the cause that each affected family's strict fit raises."""
    parts = []
    for name, status in statuses.items():
        if failure := read_failures(status).get(Status.INVALID_DATA):
            try:
                fit_candidate(name, True)
            except ValueError as error:
                scope = f" for {failure.fit_count:,} of {failure.batch_size:,} data sets"
                parts.append(f"rank leaves out {name}{scope * bool(status.ndim)}. {error}")
    if parts:
        emit_fit_warning("\n".join(parts))


def _needs_rows(family: FamilyLike) -> bool:
    return any(factor._bound.needs_rows for factor in get_factors(family))


@jit_unless_small
def _compute_scores(
    terms: list[Tree], statuses: list[Array], *, is_bic: bool
) -> tuple[Array, Array, Array]:
    """Compute the scores, their differences from the best and the weights, before rounding any."""
    values = [
        jnp.where(
            is_usable_status(status),
            df * (jnp.log(count) if is_bic else 2) - 2 * sum_terms(parts),
            np.inf,
        )
        for (parts, df, count), status in zip(terms, statuses, strict=True)
    ]
    scores = jnp.stack(jnp.broadcast_arrays(*values))
    differences = scores - scores.min(0)
    likelihoods = jnp.exp(-differences / 2)
    return scores, differences, likelihoods / likelihoods.sum(0)


def _get_base_measure(family: FamilyLike) -> tuple[object, ...]:
    """Describe the measure with respect to which the density of `family` is defined."""
    check_family(family)
    supports = [factor.spec.static_support for factor in get_factors(family)]
    measures = tuple((s.is_discrete, s.has_atom, s.ndim) for s in supports)
    if get_factor_labels(family) is None:
        return measures[0]
    # A product whose factors are all discrete, or all continuous, is a family of vectors.
    kinds = {measure[:2] for measure in measures}
    return (*min(kinds), 1) if len(kinds) == 1 else measures


@pytree
class Ranking:
    """Families ranked by an information criterion. This is the result of `rank`.

    Each array has a first axis of families, in the order given, and then the batch axes.

    Attributes:
        scores: the criterion, for which lower is better; infinite where a family has no fit.
        differences: each score minus the best.
        weights: the Akaike or Schwarz weights, which sum to 1 over the families.
        names: the names of the families.
        criterion: "aic" or "bic".
    """

    _fits: tuple[Fit | ProductFit, ...]
    scores: Array
    differences: Array
    weights: Array
    names: tuple[str, ...] = static_field()
    criterion: str = static_field()

    @property
    def fits(self) -> dict[str, Fit | ProductFit]:
        """Each family's fit, by name."""
        return dict(zip(self.names, self._fits, strict=True))

    @property
    def best(self) -> str | np.ndarray | None:
        """The name of the best family, or an array of names for a batch; None where none fits."""
        scores = np.asarray(self.differences)
        index = np.where(scores.min(0) < np.inf, scores.argmin(0), -1)
        return np.array([*self.names, None], object)[index]

    def to_frame(self) -> DataFrame:
        """Tabulate the ranking.

        Returns:
            A pandas frame with a row for each family and data set, with the families in the order
            given. The first columns identify the data set, and the last is the fit's status.
        """
        first, shape = self._fits[0], self.scores.shape[1:]
        arrays = {self.criterion: self.scores, "difference": self.differences}
        arrays["weight"] = self.weights
        columns = {name: np.moveaxis(np.asarray(array), 0, -1) for name, array in arrays.items()}
        labels = first.groups, first._get_column_names()
        contents = FrameContents({"family": self.names}, columns, *labels)
        statuses = np.stack([np.broadcast_to(result.status, shape) for result in self._fits], -1)
        frame = build_long_frame(statuses[..., 0], contents)
        return frame.assign(status=[Status(code).name for code in statuses.ravel().tolist()])

    def __repr__(self) -> str:
        if not is_printable(self, self.scores):
            return f"Ranking({', '.join(self.names)})"
        label, scores = self.criterion.upper(), np.asarray(self.scores)
        if scores.ndim > 1:
            win_counts = np.array([np.sum(self.best == name) for name in self.names])
            rows = [
                [str(self.names[i]), f"{win_counts[i]:,}", f"{np.isinf(scores[i]).sum():,}"]
                for i in np.argsort(-win_counts, stable=True)
            ]
            return "\n".join(format_table(["", f"best by {label}", "no fit"], rows, 0))
        differences, weights = np.asarray(self.differences), np.asarray(self.weights)
        rows = [
            [
                str(self.names[i]),
                f"{scores[i]:.6g}",
                f"{differences[i]:.4g}",
                f"{weights[i]:.3f}",
                Status(int(self._fits[i].status)).name,
            ]
            for i in np.argsort(scores, stable=True)
        ]
        return "\n".join(format_table(["", label, "difference", "weight", "status"], rows, 0))
