"""Families, distributions and their labels."""

import datetime
import decimal
import enum
import uuid
import zoneinfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import expfam_jax as ef
from expfam_jax.storage.codec import Reader, Writer
from expfam_jax.storage.values import read_value, write_value
from tests.catalogue import CASES
from tests.storage.cases import Gaussian, Trials
from tests.storage.roundtrip import assert_same, load_bytes, save_and_load, save_bytes

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
DAYS = pd.date_range("2024-03-30", periods=2)


def test_each_public_family_is_stored_by_its_public_name():
    for name in ef.__all__:
        if isinstance(family := getattr(ef, name), ef.Family):
            assert f'"name": "{name}", "check": null'.encode() in save_bytes(family)
            assert save_and_load(family) == family


def test_each_catalogue_distribution_keeps_its_structure_and_leaves():
    for case in CASES.values():
        original = case.family(**case.params)
        assert_same(lambda dist: dist, original, save_and_load(original))


@pytest.mark.parametrize(
    "create",
    [
        lambda: ef.Gamma(2.0, np.float32([1.0, 4.0])),
        lambda: ef.Binomial(np.array([2**24 + 1, 3]), logits=0.5),
        lambda: ef.Normal.given(scale=2.0)(np.zeros((0, 2))),
        lambda: ef.MultivariateNormal(pd.Series([0.0, 1.0], ["a", "b"]), scale_tril=np.eye(2)),
        lambda: ef.product(ef.Poisson(1.0), b=ef.Gamma.hurdle()(1.0, 2.0, 0.5)),
        lambda: ef.Mixture([0.25, 0.75], ef.Poisson([1.0, 5.0])),
        lambda: ef.conjugate_prior(ef.Normal, (0.5, 2.0), 1.0),
    ],
)
def test_a_distribution_keeps_its_dtypes_and_forms(create, dtype):
    loaded = save_and_load(original := create())
    assert_same(lambda dist: dist, original, loaded)
    assert jax.tree.leaves(jax.tree.map(jax.typeof, loaded)) == jax.tree.leaves(
        jax.tree.map(jax.typeof, original)
    )


def test_a_loaded_distribution_matches_columns_by_label():
    loaded = save_and_load(ef.Poisson(pd.Series([1.0, 2.0], DAYS.tz_localize(PARIS))))
    x = pd.Series([0, 3], DAYS.tz_localize(PARIS))
    assert np.array_equal(loaded.log_prob(x[::-1]), loaded.log_prob(x.to_numpy()))


@pytest.mark.parametrize(
    "value",
    [
        (None, True, 2**70, "é\x00\ud800", -0.0, float("inf"), 1j, b"\xff", ((), [range(3)])),
        {1: frozenset("a"), "type": {2}},
        (decimal.Decimal("1.10"), uuid.UUID(int=7), datetime.timedelta(days=10**6, microseconds=1)),
        (datetime.date(2024, 2, 29), datetime.time(3), datetime.datetime(2024, 1, 2, 3)),
        datetime.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
        (np.uint8(3), np.float32(0.1), np.str_("a"), np.datetime64("2024-01", "M"), np.True_),
        (np.array(["a", "bc"]), np.array(["a"], "T"), np.array([1, "a"], object), DAYS.values),
        np.fromiter([(1, "a"), (2, "b")], object),
        (pd.Timestamp("2024-01-01 00:00:00.000000001", tz=PARIS), pd.Timestamp(0, tz="UTC")),
        (pd.Timedelta(1), pd.Period("2024Q1"), pd.Interval(0.0, 1.5), pd.NA, pd.NaT),
        (
            pd.Index(["a"], name="site"),
            pd.RangeIndex(1, 5, 2),
            pd.Index(np.int8([1])),
            DAYS[[1, 0]],
        ),
        (pd.Index([1, "a"]), pd.Index([(1, 2)], tupleize_cols=False), DAYS.to_period("D")),
        pd.MultiIndex.from_product([["a", "b"], DAYS], names=["site", None]),
        pd.CategoricalIndex(["b"], ["b", "a"], ordered=True),
        (pd.Series([1.0, 2.0], ["a", "b"]), pd.IntervalIndex.from_breaks([0, 1, 2])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_label_keeps_its_type(value):
    node = write_value(value, writer := Writer((), True))
    assert repr(read_value(node, Reader((), writer.arrays, [], [], {}))) == repr(value)


def test_a_label_of_another_type_is_refused():
    labels = [*enum.StrEnum("Site", ["north"]), 1]
    with pytest.raises(TypeError, match=r"cannot store the label.*of type Site"):
        save_bytes(ef.Poisson(pd.Series([1.0, 2.0], labels)))


def test_a_user_family_is_found_through_any_modifier():
    original = ef.product(Trials.truncated(2, 9)(0.5), Gaussian.from_natural((1.0, -0.5)))
    loaded = save_and_load(original, families=ef.product(Gaussian, Trials.hurdle()))
    assert_same(lambda dist: dist, original, loaded)


def define_scaled(multiplier=2.0, base=ef.Exponential):
    return base.transformed(lambda y: y * multiplier, lambda x: x / multiplier, name="Scaled")


def define_exponential(**changes):
    arguments = {
        "log_partition": lambda eta: -jnp.log(-eta),
        "sufficient_statistic": lambda x: x,
        "support": ef.support.positive,
        "parameters": {"theta": ef.support.positive},
        "to_natural": lambda theta: -theta,
        "to_parameters": lambda eta: -eta,
    }
    return ef.Family(**(arguments | changes))


@pytest.mark.parametrize(
    ("define", "changes", "message"),
    [
        (define_scaled, {"multiplier": 3.0}, "its transform"),
        (define_scaled, {"base": ef.Gamma}, "its parameters, which were rate"),
        (define_exponential, {"sufficient_statistic": jnp.square}, "its sufficient statistic"),
        (define_exponential, {"log_base_measure": jnp.log}, "its base measure"),
        (define_exponential, {"support": ef.support.real}, "its support"),
        (define_exponential, {"to_natural": lambda theta: -1 / theta}, "its map from the param"),
    ],
)
def test_a_missing_or_wrong_family_is_reported(define, changes, message):
    data, wrong, redefined = save_bytes(define()), define(**changes), define()
    with pytest.raises(ValueError, match=r"not in the catalogue.*families=\[family\]"):
        load_bytes(data)
    with pytest.raises(ValueError, match=f"differs from the saved one in {message}"):
        load_bytes(data, families=[wrong])
    assert load_bytes(data, families=[wrong, redefined]) == redefined


def test_a_user_family_with_a_catalogue_name_is_not_replaced():
    with pytest.raises(ValueError, match="families="):
        load_bytes(save_bytes(define_exponential(name="Exponential")))


def test_a_float64_file_is_rounded_without_x64_unless_that_changes_it():
    plain, narrow, huge = (
        save_bytes(ef.Normal(loc, scale))
        for loc, scale in [(0.1, 1.0), (1e9 + 1, 0.1), (1e60, 1.0)]
    )
    with jax.enable_x64(False):
        assert load_bytes(plain).loc == np.float32(0.1)
        with pytest.raises(ValueError, match=r"saved with x64 enabled.*changes the distribution"):
            load_bytes(narrow)
        with pytest.raises(ValueError, match="overflows float32"):
            load_bytes(huge)
