"""Files of each format version load, and give the values of the results that were saved."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.storage.files import CODECS
from tests.storage.cases import CASES, FIXTURES, USER_CODE, get_fixture_path, list_values
from tests.storage.roundtrip import read_members, save_bytes

PATHS = sorted(FIXTURES.glob("*.zip"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_fixture_gives_the_values_of_the_original(path):
    actual_values = list_values(path.stem.rpartition("-")[0], ef.load(path, **USER_CODE))
    expected_values = json.loads(path.with_suffix(".json").read_text())
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert np.shape(actual) == np.shape(expected)
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(actual, expected, 1e-9, 1e-12)
        else:
            assert actual == expected


@pytest.mark.parametrize("name", CASES)
def test_saving_a_loaded_fixture_gives_the_same_document(name):
    path = get_fixture_path(name)
    actual, expected = map(
        read_members, (save_bytes(ef.load(path, **USER_CODE)), path.read_bytes())
    )
    assert json.loads(actual["document.json"]) == json.loads(expected["document.json"])


def test_every_kind_has_a_fixture_and_a_section_in_the_specification():
    documents = b"".join(
        read_members(path.read_bytes())["document.json"] for path in PATHS
    ).decode()
    specification = (FIXTURES.parents[2] / "docs" / "file-format.md").read_text(encoding="utf-8")
    for codec in CODECS:
        assert f'"kind": "{codec.kind}"' in documents
        assert f"`{codec.kind}`" in specification
