"""The container: a zip file of one JSON document and numbered .npy members."""

import contextlib
import io
import json
import math
import os
import shutil
import struct
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

# Raise this with any change that an older release would misread, and keep reading older versions.
VERSION = 1
_FORMAT, _DOCUMENT = "expfam_jax", "document.json"
_ZIP_SIGNATURE, _PICKLE_SIGNATURE = b"PK\x03\x04", b"\x80"
# Booleans, numbers, times and text of a fixed width.
PLAIN_KINDS = "biufcmMSU"
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# What zipfile, json and NumPy raise for damaged bytes.
_DECODING_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    tokenize.TokenError,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)

type Node = Any  # A JSON value.
type File = str | os.PathLike[str] | BinaryIO


class Archive(NamedTuple):
    """A file's contents. `content` refers to `arrays` by index."""

    content: Node
    arrays: list[np.ndarray]


def describe_file(file: File) -> str:
    return repr(os.fspath(file)) if isinstance(file, str | os.PathLike) else "The file"


def _get_member_name(index: int) -> str:
    return f"arrays/{index}.npy"


def write_archive(file: File, archive: Archive) -> None:
    header = {"format": _FORMAT, "version": VERSION, "array_count": len(archive.arrays)}
    document = json.dumps(header | {"content": archive.content}, allow_nan=False)
    with _open_atomically(file) as stream, zipfile.ZipFile(stream, "w") as output:
        # A `ZipInfo` has a constant timestamp, so equal results give equal bytes.
        output.writestr(zipfile.ZipInfo(_DOCUMENT), document)
        for index, array in enumerate(archive.arrays):
            info = zipfile.ZipInfo(_get_member_name(index))
            info.file_size = array.nbytes  # This selects ZIP64 for a large member.
            with output.open(info, "w") as member:
                npy.write_array(member, array, allow_pickle=False)


@contextlib.contextmanager
def _open_atomically(file: File) -> Iterator[BinaryIO]:
    """Yield a stream whose bytes replace a path only after all of them are on disk."""
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = Path(os.path.realpath(file))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The directory of {describe_file(file)} does not exist.")
    if path.exists() and not path.is_file():
        raise OSError(f"{describe_file(file)} exists and is not a regular file.")
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_archive(file: File) -> Archive:
    data = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else file.read()
    name = describe_file(file)
    foreign = f"{name} was not written by ef.save"
    if not _ZIP_SIGNATURE.startswith(data[: len(_ZIP_SIGNATURE)]):
        hint = " It looks like a pickle, which ef.load never reads."
        raise ValueError(
            f"{foreign}: it is not a zip file.{hint * (data[:1] == _PICKLE_SIGNATURE)}"
        )
    with _report_damage(name):
        source = zipfile.ZipFile(io.BytesIO(data))
        document = json.loads(source.read(_DOCUMENT)) if _DOCUMENT in source.namelist() else None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{foreign}: it has no {_DOCUMENT} whose format is {_FORMAT!r}.")
    if type(version := document.get("version")) is not int or version < 1:
        raise ValueError(f"{name} is corrupt: its format version is {version!r}.")
    if version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, from a newer release of expfam_jax. This "
            f"release reads versions up to {VERSION}, so upgrade to load it."
        )
    with _report_damage(name):
        if type(count := document["array_count"]) is not int:
            raise ValueError(f"array_count is {count!r}")
        members = (source.read(_get_member_name(index)) for index in range(count))
        return Archive(document["content"], [*map(_parse_array, members)])


@contextlib.contextmanager
def _report_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        raise ValueError(f"{name} is truncated or corrupt ({error}).") from error


def _parse_array(data: bytes) -> np.ndarray:
    """Read a .npy member, whose header is checked before any memory is allocated."""
    stream = io.BytesIO(data)
    shape, _, dtype = _HEADER_READERS[npy.read_magic(stream)](stream)
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"an array has the dtype {dtype}, which the format does not allow")
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"an array of shape {shape} has {len(data) - stream.tell():,} bytes")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
