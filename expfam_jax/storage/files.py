"""`save` and `load`."""

import io
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax import Array

from ..distributions.product import FamilyLike
from ..models.regression.links import Link, read_link
from . import containers, distributions, fits, glms, mixtures, posteriors
from .archive import Archive, File, describe_file, read_archive, write_archive
from .codec import Codec, LoadError, Reader, Writer
from .distributional import DistributionalRegressionCodec
from .families import FamilyCodec
from .linear_posteriors import LinearPosteriorCodec
from .markov import HiddenMarkovFitCodec, HiddenMarkovModelCodec
from .state_space import LinearGaussianModelCodec, StateSpaceFitCodec
from .summaries import SummaryCodec

type _LinkLike = Link | Callable[[Array], Array]

CODECS: tuple[Codec, ...] = (
    FamilyCodec(),
    containers.ProductFamilyCodec(),
    distributions.DistributionCodec(),
    containers.ProductDistributionCodec(),
    distributions.IndependentCodec(),
    distributions.SiteCodec(),
    distributions.ConjugatePriorCodec(),
    SummaryCodec(),
    containers.ProductSummaryCodec(),
    fits.FitCodec(),
    fits.ProductFitCodec(),
    posteriors.PosteriorCodec(),
    posteriors.NaturalPosteriorCodec(),
    posteriors.DiagonalPosteriorCodec(),
    posteriors.LaplacePosteriorCodec(),
    posteriors.ProductPosteriorCodec(),
    LinearPosteriorCodec(),
    glms.GlmCodec(),
    glms.ShrunkGlmCodec(),
    DistributionalRegressionCodec(),
    mixtures.MixtureCodec(),
    mixtures.MixtureFitCodec(),
    mixtures.ClassifierCodec(),
    HiddenMarkovModelCodec(),
    HiddenMarkovFitCodec(),
    LinearGaussianModelCodec(),
    StateSpaceFitCodec(),
    containers.ListCodec(),
    containers.DictCodec(),
)
# What decoding raises for a document that does not follow the format.
_SCHEMA_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def save(path: File, result: object, *, precompute: bool = True) -> None:
    """Write a result to a file of plain arrays and JSON, with no code and no training rows.

    The file replaces any existing one atomically, and every later release can load it.

    >>> import io, expfam_jax as ef
    >>> ef.save(file := io.BytesIO(), ef.Gamma(2.0, [1.0, 4.0]))
    >>> ef.load(io.BytesIO(file.getvalue()))
    Gamma(concentration=2., rate=[1., 4.])

    Args:
        path: the file's path, or a binary stream.
        result: a family, distribution, summary, fit, posterior, regression, mixture,
            classifier or sequence model, of any batch shape; or a list, tuple or dict of them.
        precompute: whether to compute and store the results that would later need the rows: a
            mixture's `stderr`, and without sufficient statistics a fit's `covariance` and a
            posterior's predictive moments. Each takes a pass over the rows, or another fit.

    Raises:
        TypeError: if `result` is traced, or it or one of its labels is of an unsupported type.
        ValueError: if a term of a formula has code that cannot be stored, such as a lambda.
    """
    _check_path(path, "write")
    if result is None:
        raise TypeError("ef.save needs a result to store, but result is None.")
    writer = Writer(CODECS, precompute)
    write_archive(path, Archive(writer.write_result(result), writer.arrays))


def load(
    path: File,
    *,
    families: FamilyLike | Iterable[FamilyLike] = (),
    links: _LinkLike | Iterable[_LinkLike] = (),
    functions: Mapping[str, object] | None = None,
) -> Any:
    """Read a result that `save` wrote. Nothing in the file is executed or imported.

    A file cannot hold your own functions, so pass them. Each is compared with values that it gave
    when it was saved.

    >>> import io, expfam_jax as ef
    >>> Trials = ef.Geometric.transformed(lambda y: y + 1, lambda x: x - 1, name="Trials")
    >>> ef.save(file := io.BytesIO(), Trials(0.25))
    >>> ef.load(io.BytesIO(file.getvalue()), families=[Trials])
    Trials(probs=0.25)

    Args:
        path: the file's path, or a binary stream.
        families: any families from `ef.Family` or `transformed` that the result uses.
        links: any links that a regression was given as a function or an `ef.Link`.
        functions: any functions of yours that a formula calls, by their names in the formula.

    Returns:
        The result, with its saved shapes, dtypes, labels and statuses. Without x64, a float64 array
        is rounded to float32. A method that needs the training rows raises a `ValueError`.

    Raises:
        ValueError: if the file is truncated, corrupt, of another format or from a newer release; or
            if one of your families, links or functions is missing or differs from the saved one.
    """
    _check_path(path, "read")
    if not isinstance(functions, Mapping | None):
        raise TypeError(f'functions must be a dict such as {{"f": f}}, not {functions!r}.')
    family_list = _list_argument(families, "families", lambda f: isinstance(f, FamilyLike))
    link_list = _list_argument(links, "links", lambda f: isinstance(f, Link) or callable(f))
    archive = read_archive(path)
    reader = Reader(
        CODECS, archive.arrays, family_list, [*map(read_link, link_list)], functions or {}
    )
    try:
        return reader.read_result(archive.content or {})
    except LoadError as error:
        raise ValueError(str(error)) from None
    except _SCHEMA_ERRORS as error:
        cause = f"a field {error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{describe_file(path)} has invalid contents: {cause}.") from error


def _check_path(path: object, stream_method: str) -> None:
    is_stream = hasattr(path, stream_method) and not isinstance(path, io.TextIOBase)
    if not (is_stream or isinstance(path, str | os.PathLike)):
        raise TypeError(
            f"The first argument must be a path or a binary stream, not a {type(path).__name__}."
        )


def _list_argument(argument: Any, name: str, is_entry: Callable[[object], bool]) -> list[Any]:
    """Accept one entry, or a collection of them."""
    entries = argument.values() if isinstance(argument, Mapping) else argument
    entries = [*entries] if isinstance(entries, Iterable) else [entries]
    for entry in entries:
        if not is_entry(entry):
            raise TypeError(f"{name} must be a list of {name}, but it holds {entry!r}.")
    return entries
