"""Group and class labels, encoded as integers from 0."""

import abc
import collections
import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from decimal import Decimal
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..backend.placement import AnyArray, put_on_same_devices
from ..backend.readback import find_first_false, read_reduction
from ..backend.trees import is_traced
from ..inputs import dataframes
from ..inputs.conversion import MAX_LABEL_COUNT, contains_masked_array
from ..inputs.labels import Names
from ..inputs.messages import describe_index

# Ratings and doses have fractional labels, but few distinct ones.
_MAX_FRACTIONAL_CLASSES = 256
# More classes than this need `_MIN_CLASS_SIZE` rows each on average.
_MAX_SMALL_CLASSES = 2048
_MIN_CLASS_SIZE = 10
# Integer labels below this multiple of the row count are counted, which is faster than sorting.
_MAX_COUNTED_RANGE_RATIO = 4
# This many labels are converted to Python objects at once, which keeps them in the cache.
_HASHED_CHUNK_SIZE = 2**13


class GroupLabels(Names):
    """The label of each group, as a NumPy array."""

    def __init__(self, values: ArrayLike) -> None:
        self.values: np.ndarray = np.asarray(values)

    def merge_with(self, other: GroupLabels) -> GroupLabels:
        """The sorted union of the labels."""
        kinds = {_describe_type(labels.values) for labels in (self, other)}
        if len(kinds) > 1:
            raise ValueError(
                f"Groups must be labelled alike, but one has {' and one '.join(sorted(kinds))}."
            )
        return GroupLabels(np.union1d(self.values, other.values))

    def index_groups(self, index: Any) -> GroupLabels | None:
        """The labels of an indexed batch, or None if its first axis is no longer the groups."""
        first, *others = index if isinstance(index, tuple) and index else (index,)
        # One vector after a slice leaves the axes in order.
        is_ordered = isinstance(first, slice) and len(others) == 1
        if is_traced(index) or first is None or (any(map(np.ndim, others)) and not is_ordered):
            return None
        values = self.values[first]
        return GroupLabels(values) if isinstance(values, np.ndarray) and values.ndim == 1 else None


def find_group_index(label: Any, groups: np.ndarray | None) -> Any:
    """The index of the entry of `groups` that equals `label`."""
    if groups is None:
        raise KeyError(f"No group has the label {label!r}, since this result has no groups.")
    if is_traced(label):
        if not GroupLabels(groups).is_default:
            raise TypeError("A traced label needs groups numbered from 0, as num_groups gives.")
        return label
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if groups.dtype.kind in "Mm" and not isinstance(label, float | int):
            # A pandas scalar keeps its nanoseconds only through its own conversion.
            value = label.to_numpy() if hasattr(label, "to_numpy") else label
            return (groups == groups.dtype.type(value)).tolist().index(True)
        value = label.item() if isinstance(label, np.ndarray | jax.Array) else label
        # A float32 label equals the float64 that it was rounded from.
        is_rounded = groups.dtype.kind == "f" and isinstance(value, float)
        return groups.tolist().index(float(groups.dtype.type(value)) if is_rounded else value)
    raise KeyError(f"No group has the label {label!r}. The labels are {GroupLabels(groups)}.")


class GroupedBatch(abc.ABC):
    """A batch whose first axis may be groups."""

    @property
    @abc.abstractmethod
    def groups(self) -> np.ndarray | None: ...

    @abc.abstractmethod
    def __getitem__(self, index: object) -> Any: ...

    def get_group(self, label: Hashable) -> Self:
        """Select one group by its label. In brackets, a number is a position and not a label.

        >>> import expfam_jax as ef
        >>> fit = ef.fit(ef.Poisson, [3, 1, 4, 1], groups=[2020, 1, 2020, 1])
        >>> float(fit.get_group(1).params["rate"]), float(fit[1].params["rate"])
        (1.0, 3.5)

        Args:
            label: an entry of `groups`: a string, a number, a date or any other label.

        Returns:
            The same kind of result, without the axis of groups.

        Raises:
            KeyError: if no group has that label.
        """
        return self[find_group_index(label, self.groups)]


def _describe_type(values: np.ndarray) -> str:
    first = values[0]
    if isinstance(first, str):
        return "text"
    return "numbers" if isinstance(first, numbers.Real | np.bool_) else type(first).__name__


class Grouping(NamedTuple):
    """`codes` has each observation's index in `labels`, or −1 if its label is missing."""

    codes: Any
    labels: GroupLabels

    def select_labels(self, indices: np.ndarray) -> Grouping:
        """Keep the labels at `indices`, in that order. Any other label becomes missing."""
        new_codes = np.full(len(self.labels) + 1, -1, np.int32)
        new_codes[indices] = np.arange(len(indices))
        return Grouping(new_codes[self.codes], GroupLabels(self.labels.values[indices]))

    def drop_unused_labels(self) -> Grouping:
        return self.select_labels(np.flatnonzero(np.bincount(self.codes[self.codes >= 0])))


def read_groups(
    groups: object,
    count: int | None,
    name: str = "groups",
    count_name: str = "num_groups",
    check_labels: Callable[[Grouping], None] = lambda _: None,
) -> Grouping | None:
    """Encode `groups`. `name` and `count_name` name the first two arguments in error messages.

    Without a `count`, `check_labels` is called before the labels are sorted, which can be slow.
    """
    if groups is None:
        if count is not None:
            raise ValueError(f"{count_name} needs {name}, with a label for each observation.")
        return None
    if count is None:
        if is_traced(groups[:1] if isinstance(groups, list | tuple) else groups):
            raise ValueError(f"Traced {name} must be integers from 0, and come with {count_name}.")
        (codes, labels), is_ordered = _encode_labels(groups, name)
        check_labels(grouping := Grouping(put_on_same_devices(codes, groups), GroupLabels(labels)))
        return grouping if is_ordered else grouping.select_labels(_order_labels(labels, name))
    values = _read_label_vector(groups, name)
    if count > (limit := max(MAX_LABEL_COUNT, len(values))):
        raise ValueError(
            f"{count_name} must be at most {limit:,}, but is {count:,.0f}. Leave it out, or number "
            f"the {name} from 0 with numpy.unique(..., return_inverse=True)."
        )
    if values.dtype.kind == "O" and all(map(_is_code, values)):
        values = np.array([-1 if dataframes.is_missing(code) else code for code in values], int)
    if values.dtype.kind not in "biu" or operator.index(count) < 1:
        raise ValueError(
            f"With {count_name}, at least 1, {name} must hold integers, not {values.dtype}."
        )
    return Grouping(values, GroupLabels(np.arange(count)))


def cross_groupings(groupings: Sequence[Grouping]) -> Grouping:
    """A group for each combination of labels that occurs, with a tuple as its label.

    A row that lacks any of its labels is in no group.
    """
    if len(groupings) == 1:
        return groupings[0]
    if len(lengths := {len(grouping.codes) for grouping in groupings}) != 1:
        raise ValueError(f"groups needs columns of one length, not of lengths {sorted(lengths)}.")
    codes = np.stack([np.asarray(grouping.codes) for grouping in groupings])
    is_labelled = (codes >= 0).all(0)
    present = codes[:, is_labelled]
    ranks = np.zeros(present.shape[1], np.int64)
    # Ranking after each column keeps the combined code below the square of the row count.
    for column, grouping in zip(present, groupings, strict=True):
        keys = ranks * len(grouping.labels) + column
        _, first_rows, ranks = np.unique(keys, return_index=True, return_inverse=True)
    joint_codes = np.full(len(is_labelled), -1, np.int32)
    joint_codes[is_labelled] = ranks
    columns = (
        map(_unbox_label, grouping.labels.values[column])
        for column, grouping in zip(present[:, first_rows], groupings, strict=True)
    )
    return Grouping(joint_codes, GroupLabels(np.fromiter(zip(*columns, strict=True), object)))


def _unbox_label(label: object) -> object:
    """A date stays a NumPy scalar, since `item` would make an integer of one in nanoseconds."""
    return label.item() if isinstance(label, np.generic) and label.dtype.kind not in "mM" else label


def read_class_labels(labels: object, count: int | None = None) -> Grouping:
    """`read_groups` for classes: unused categories are dropped, and continuous labels raise."""
    if (grouping := read_groups(labels, count, "labels", "num_classes", _check_classes)) is None:
        raise ValueError("labels needs one label for each observation, but is None.")
    return grouping.drop_unused_labels() if count is None else grouping


def _check_classes(grouping: Grouping) -> None:
    """Raise if the distinct labels are measurements or identifiers, and not classes."""
    classes = grouping.drop_unused_labels().labels.values
    class_count, row_count = len(classes), len(grouping.codes)
    if class_count > max(row_count // _MIN_CLASS_SIZE, _MAX_SMALL_CLASSES) or (
        class_count > min(max(row_count // 2, 2), _MAX_FRACTIONAL_CLASSES)
        and any(isinstance(c, float | np.floating | Decimal) and c % 1 for c in classes)
    ):
        raise ValueError(
            f"labels has {class_count:,} distinct values in {row_count:,} rows, so it holds "
            "continuous values or identifiers, and not class labels. Bin the values, or use a "
            "regression with a continuous family."
        )


def _is_code(entry: object) -> bool:
    return isinstance(entry, numbers.Integral) or dataframes.is_missing(entry)


def _read_label_vector(labels: object, name: str) -> AnyArray:
    if (values := _read_label_values(labels)).ndim != 1:
        raise ValueError(
            f"{name} needs one label for each observation, but has shape {values.shape}."
        )
    return values


def _read_label_values(labels: Any) -> AnyArray:
    """An array in which each label keeps its value, and a masked one is missing."""
    if isinstance(labels, jax.Array):
        return labels
    if isinstance(labels, list | tuple):
        if is_traced(labels[:1]):
            return jnp.asarray(labels)
        if set(map(type, labels)) == {str}:
            return np.fromiter(labels, object, len(labels))
        if contains_masked_array(labels):
            return np.array([None if np.ma.is_masked(item) else item for item in labels], object)
        values = np.asarray(labels)
        # NumPy makes text of a mixed list, and floats of integers among which some are NaN.
        return np.array(labels, object) if values.dtype.kind in "Uf" else values
    if np.ma.is_masked(labels):
        entries = np.fromiter(labels.data.flat, object).reshape(labels.shape)
        entries[labels.mask] = None
        return entries
    if dataframes.is_series(labels):
        return dataframes.read_label_series(labels)
    values = np.asarray(labels)
    is_rounded = values.dtype.kind == "f" and getattr(labels, "dtype", values.dtype).kind in "iu"
    return np.array(list(labels), object) if is_rounded else values


def _encode_labels(groups: object, name: str) -> tuple[tuple[np.ndarray, np.ndarray], bool]:
    """Compute the codes and the labels, and whether those are already in their final order."""
    if encoded := dataframes.read_categories(groups) or dataframes.encode_text(groups):
        return encoded, True
    values = np.asarray(_read_label_vector(groups, name))
    if values.dtype.kind in "OSTU":
        return _hash_labels(values, name), False
    has_integers = values.dtype.kind in "iu" and len(values)
    if has_integers and values.min() >= 0 and values.max() < _MAX_COUNTED_RANGE_RATIO * len(values):
        is_used = np.bincount(values.astype(np.intp, copy=False)) > 0
        codes = values if is_used.all() else (np.cumsum(is_used) - 1)[values]
        return (codes, np.flatnonzero(is_used)), True
    labels, codes = np.unique(values, return_inverse=True)
    is_present = labels == labels
    return (np.where(is_present[codes], codes, -1), labels[is_present]), True


def _hash_labels(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Number the labels in order of appearance, in one pass over `values`."""
    starts = range(0, len(values), _HASHED_CHUNK_SIZE)
    chunks = (values[start : start + _HASHED_CHUNK_SIZE].tolist() for start in starts)
    indices: dict[object, int] = collections.defaultdict(itertools.count().__next__)
    with _explain_type_error(name):
        lookups = map(indices.__getitem__, itertools.chain.from_iterable(chunks))
        codes = np.fromiter(lookups, np.int32, len(values))
    labels = np.fromiter(indices, values.dtype, len(indices))
    is_present = [type(label) is str or not dataframes.is_missing(label) for label in indices]
    if all(is_present):
        return codes, labels
    present = Grouping(codes, GroupLabels(labels)).select_labels(np.flatnonzero(is_present))
    return present.codes, present.labels.values


def _order_labels(labels: np.ndarray, name: str) -> np.ndarray:
    """The indices that sort `labels`. Python compares strings several times faster than NumPy."""
    with _explain_type_error(name):
        return np.array(sorted(range(len(labels)), key=labels.tolist().__getitem__), np.intp)


@contextlib.contextmanager
def _explain_type_error(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise ValueError(f"The labels in {name} must be of one type that sorts: {error}.") from None


def _is_in_range(module: ModuleType, codes: AnyArray, count: int) -> AnyArray:
    return (module.min(codes) >= 0) & (module.max(codes) < count)


def find_invalid_code(codes: Any, count: int, weights: AnyArray | None) -> tuple[int, ...] | None:
    """The index of the first code outside `range(count)` whose weight, if any, is not zero."""
    if is_traced((codes, weights)) or not np.size(codes):
        return None
    if read_reduction(_is_in_range, codes, count):
        return None
    codes = np.asarray(codes)
    is_unused = weights is not None and np.asarray(weights) == 0
    return find_first_false((codes >= 0) & (codes < count) | is_unused)


def check_codes(codes: AnyArray, count: int, mask: AnyArray | None) -> None:
    """Raise unless each unmasked observation is in a group."""
    if (index := find_invalid_code(codes, count, mask)) is not None:
        raise ValueError(
            f"The label in groups{describe_index(index)} is missing, or is not one of the {count} "
            "groups. Correct a null or masked label, or leave the observation out with where=."
        )
