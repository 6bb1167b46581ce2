"""The rows of the matrices in which a study scores its replicates. Each row is one scalar."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from .estimators import Estimator, Parameter

# With more estimators or tests than this, each is paired only with the first.
MAX_FULLY_PAIRED = 12


class Score(NamedTuple):
    """A quantity of one replicate, whose mean is the measure of this name."""

    measure: str
    estimator: str
    parameter: Parameter

    @property
    def key(self) -> tuple[str, str, str]:
        return self.measure, self.estimator, self.parameter.name


class Pair(NamedTuple):
    """The difference of two scores. `first` and `second` name estimators, or tests."""

    first: str
    second: str
    minuend: Score
    subtrahend: Score


class Layout(NamedTuple):
    """`errors` and `others` each fill one matrix, and the differences of `pairs` a third."""

    estimators: tuple[Estimator, ...]
    errors: tuple[Score, ...]
    others: tuple[Score, ...]
    pairs: tuple[Pair, ...]

    def count_rows(self) -> int:
        scores = [*self.errors, *self.others, *(pair.minuend for pair in self.pairs)]
        return count_rows(scores)

    def find_pair_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Index each difference's operands, in the errors, the other scores and the squares."""
        squares = (score._replace(measure="mse") for score in self.errors)
        slices = find_slices([*self.errors, *self.others, *squares])
        rows = {key: np.arange(part.start, part.stop) for key, part in slices.items()}
        empty = np.arange(0)
        minuends = np.concatenate([empty, *(rows[pair.minuend.key] for pair in self.pairs)])
        subtrahends = np.concatenate([empty, *(rows[pair.subtrahend.key] for pair in self.pairs)])
        return minuends, subtrahends


def count_rows(scores: Iterable[Score]) -> int:
    return sum(score.parameter.size for score in scores)


def list_slices(scores: Iterable[Score]) -> list[slice]:
    offsets = itertools.accumulate((score.parameter.size for score in scores), initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(offsets)]


def find_slices(scores: Iterable[Score]) -> dict[Hashable, slice]:
    """Map the key of each score to its rows."""
    scores = [*scores]
    return dict(zip((score.key for score in scores), list_slices(scores), strict=True))


def _list_pairs(scores_by_name: dict[str, dict[Hashable, Score]]) -> list[Pair]:
    """Pair the scores that have the same inner key and the same entries."""
    names = [name for name, scores in scores_by_name.items() if scores]
    combinations = itertools.combinations(names, 2)
    if len(names) > MAX_FULLY_PAIRED:
        combinations = itertools.islice(combinations, len(names) - 1)  # type: ignore[assignment]
    return [
        Pair(first, second, score, other)
        for first, second in combinations
        for key, score in scores_by_name[first].items()
        if (other := scores_by_name[second].get(key))
        if score.parameter.has_same_entries(other.parameter)
    ]


@functools.lru_cache(64)
def create_layout(estimators: tuple[Estimator, ...]) -> Layout:
    errors, others = [], []
    by_estimator: dict[str, dict[Hashable, Score]] = {}
    by_test: dict[str, dict[Hashable, Score]] = {}
    for name, parameters, tests, _ in estimators:
        biases = [Score("bias", name, parameter) for parameter in parameters]
        intervals = [
            Score(measure, name, parameter)
            for parameter in parameters
            for measure in ("coverage", "interval_width") * parameter.has_interval
        ]
        rejections = [Score("rejection_rate", name, test) for test in tests]
        errors += biases
        others += intervals + rejections
        paired = [*biases, *(score._replace(measure="mse") for score in biases), *intervals]
        by_estimator[name] = {(score.measure, score.parameter.name): score for score in paired}
        by_test |= {score.parameter.name: {score.measure: score} for score in rejections}
    pairs = _list_pairs(by_estimator) + _list_pairs(by_test)
    return Layout(estimators, tuple(errors), tuple(others), tuple(pairs))
