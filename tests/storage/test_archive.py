"""The container: atomic writes, and errors for files that are damaged, foreign or newer."""

import io
import json
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import expfam_jax as ef
from tests.storage.cases import get_fixture_path
from tests.storage.roundtrip import (
    edit_document,
    load_bytes,
    read_members,
    save_bytes,
    write_members,
)


@pytest.fixture
def data():
    return save_bytes(ef.Gamma(2.0, [1.0, 4.0]))


def test_numpy_and_json_alone_read_a_file(data):
    content = json.loads(read_members(data)["document.json"])["content"]
    arrays = np.load(io.BytesIO(data), allow_pickle=False)
    assert (content["kind"], content["family"]["name"]) == ("distribution", "Gamma")
    assert arrays[f"arrays/{content['params']['rate']['array']}"].tolist() == [1.0, 4.0]


def test_every_truncation_is_reported(data):
    for length in range(len(data)):
        with pytest.raises(ValueError, match="truncated or corrupt"):
            load_bytes(data[:length])


def test_a_changed_byte_is_reported_or_has_no_effect(data):
    expected, error_count = repr(load_bytes(data)), 0
    for index in range(len(data)):
        changed = bytearray(data)
        changed[index] ^= 0x55
        try:
            assert repr(load_bytes(bytes(changed))) == expected
        except ValueError as error:
            assert "corrupt" in str(error) or "not written by ef.save" in str(error)
            error_count += 1
    assert error_count > len(data) / 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (pickle.dumps([1.0]), "looks like a pickle"),
        (b"a,b\n1,2\n", "not a zip file"),
        (write_members({"x.npy": b""}), "no document.json"),
        (write_members({"document.json": "[]"}), "no document.json whose format"),
    ],
    ids=["pickle", "text", "zip", "json"],
)
def test_a_foreign_file_is_reported(contents, message):
    with pytest.raises(ValueError, match=f"not written by ef.save.*{message}"):
        load_bytes(contents)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=2), "version 2, from a newer release.*upgrade"),
        (lambda d: d.update(version="1"), "corrupt"),
        (lambda d: d.update(array_count=3), "corrupt"),
        (lambda d: d.update(content=None), "invalid contents"),
        (lambda d: d["content"].update(kind="spline"), "'spline'.*upgrade"),
        (lambda d: d["content"]["family"].update(name="os.path"), "family 'os.path'.*upgrade"),
        (lambda d: d["content"].pop("params"), "invalid contents: a field 'params' is missing"),
        (lambda d: d["content"]["params"].pop("rate"), "has the parameters"),
        (lambda d: d["content"]["params"].update(rate={"array": 9}), "invalid contents"),
    ],
)
def test_an_unknown_or_invalid_document_is_reported(data, edit, message):
    with pytest.raises(ValueError, match=message):
        load_bytes(edit_document(data, edit))


def test_an_array_of_objects_or_of_the_wrong_size_is_refused(data):
    np.save(stream := io.BytesIO(), np.array([None]), allow_pickle=True)
    members = read_members(data)
    for member in (stream.getvalue(), members["arrays/1.npy"].replace(b"(2,)", b"(9,)")):
        with pytest.raises(ValueError, match=r"corrupt \(an array"):
            load_bytes(write_members(members | {"arrays/1.npy": member}))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    ef.save(path := tmp_path / "model.zip", ef.Poisson(1.0))

    def fail_write(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", fail_write)
    with pytest.raises(OSError, match="No space"):
        ef.save(path, ef.Poisson(2.0))
    assert ef.load(path).rate == 1.0
    assert os.listdir(tmp_path) == ["model.zip"]


def test_saving_over_a_file_keeps_its_permissions_and_links(tmp_path):
    ef.save(path := tmp_path / "model.zip", ef.Poisson(1.0))
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    ef.save(str(link), ef.Poisson(2.0))
    assert link.is_symlink()
    assert (ef.load(path).rate, path.stat().st_mode & 0o777) == (2.0, 0o600)


def test_bad_arguments_are_reported(tmp_path):
    dist, path = ef.Poisson(1.0), tmp_path / "model.zip"
    with pytest.raises(TypeError, match="first argument must be a path"):
        ef.save(dist, path)
    with pytest.raises(TypeError, match="cannot store a ndarray"):
        ef.save(path, {"x": np.zeros(2)})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda dist: ef.save(path, dist))(dist)
    with pytest.raises(FileNotFoundError, match="directory"):
        ef.save(tmp_path / "absent" / "model.zip", dist)
    with pytest.raises(OSError, match="not a regular file"):
        ef.save(tmp_path, dist)
    with pytest.raises(FileNotFoundError):
        ef.load(path)
    with pytest.raises(TypeError, match="families must be a list"):
        ef.load(path, families=[dist])
    with pytest.raises(TypeError, match="functions must be a dict"):
        ef.load(path, functions=[abs])
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_fresh_process_loads_without_unpickling_or_optional_packages():
    script = (
        "import sys, expfam_jax as ef\n"
        "sys.addaudithook(lambda event, _: event.startswith('pickle') and sys.exit(event))\n"
        "print(ef.load(sys.argv[1]).groups, {'pandas', 'formulaic'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, get_fixture_path("fit_with_prior")]
    assert subprocess.check_output(command, text=True).strip() == "['x' 'y' 'z'] set()"
