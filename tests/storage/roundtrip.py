"""Saving to memory, and comparing a loaded result with the original."""

import io
import json
import zipfile

import jax
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef


def save_bytes(result, **options):
    ef.save(stream := io.BytesIO(), result, **options)
    return stream.getvalue()


def load_bytes(data, **arguments):
    return ef.load(io.BytesIO(data), **arguments)


def save_and_load(result, **arguments):
    """Save and load `result`, and check that the copy prints and saves like the original."""
    loaded = load_bytes(data := save_bytes(result), **arguments)
    assert repr(loaded) == repr(result)
    assert read_members(save_bytes(loaded)) == read_members(data)
    return loaded


def read_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return stream.getvalue()


def edit_document(data, edit):
    """Return the file `data`, after `edit` has modified its parsed JSON document."""
    members = read_members(data)
    edit(document := json.loads(members["document.json"]))
    return write_members(members | {"document.json": json.dumps(document)})


def assert_same(function, original, loaded):
    """`function` gives the same structure, dtypes and values for both results."""
    expected, actual = function(original), function(loaded)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for first, second in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        first, second = np.asarray(first), np.asarray(second)
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        if first.dtype.kind in "fc":
            assert_allclose(first, second, 100 * np.finfo(first.dtype).eps)
        else:
            assert np.array_equal(first, second)
