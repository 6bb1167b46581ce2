"""Formulas: dtypes, the rows that count, new rows and errors.

Most tests compare the design matrix with one built by NumPy, which compiles nothing.
"""

import datetime
import math
import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import expfam_jax as ef
from expfam_jax.models.regression.reading import RowArguments, read_formula

RNG = np.random.default_rng(0)
ROW_COUNT = 24
FRAME = pd.DataFrame(
    {
        "y": RNG.poisson(4, ROW_COUNT),
        "x": RNG.uniform(1, 5, ROW_COUNT),
        "p": RNG.integers(30, 120, ROW_COUNT),
        "q": RNG.integers(30, 120, ROW_COUNT),
        "k": np.tile([3, 1, 2], 8),
        "site": np.repeat(["b", "a", "c"], 8),
        "flag": np.tile([True, False], 12),
        "other_flag": np.tile([True, True, False], 8),
    }
)
MASK = np.arange(ROW_COUNT) % 5 != 0


def parse_formula(text, frame=FRAME, family=ef.Poisson, scope=None, **options):
    arguments = RowArguments(*map(options.get, ("offset", "weights", "where")), 0)
    intercept = options.get("intercept", True)
    return read_formula(family, text, frame, intercept, arguments, scope or {})


def get_design(inputs):
    return inputs.data.x[: inputs.row_count]


def read_new_rows(inputs, frame):
    return inputs.columns.read_rows(frame, None, {})[0]


def convert_frame(frame, library):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return {
        "pandas": lambda: frame,
        "nullable": frame.convert_dtypes,
        "arrow-backed": lambda: table.to_pandas(types_mapper=pd.ArrowDtype),
        "pyarrow": lambda: table,
        "polars": lambda: pl.from_arrow(table),
        "dict": table.to_pydict,
    }[library]()


LIBRARIES = ["pandas", "nullable", "arrow-backed", "pyarrow", "polars", "dict"]


@pytest.mark.parametrize(
    "terms",
    [
        "site * x + C(k):flag",
        "0 + site:C(k) + 2:x",
        "(x + site + p) ** 2 - x:p",
        "site / x",
        "C(site, Treatment('c')) + C(k, contr.sum) + C(k, levels=[3, 2, 1]):x",
        "bs(x, df=5) + poly(p, 2) + scale(q) + cr(x, df=3)",
        "C(p // 50) + hashed(site, levels=2)",
        "np.log(x) + {x + 1} + Q('p') + I(site == 'a')",
    ],
)
def test_design_matches_formulaic(terms):
    inputs, expected = parse_formula(f"y ~ {terms}"), formulaic.model_matrix(terms, FRAME)
    expected = expected.drop(columns="Intercept", errors="ignore")
    assert inputs.columns.names == tuple(expected.columns)
    assert_allclose(get_design(inputs), expected.to_numpy(float), 1e-13)
    assert_allclose(read_new_rows(inputs, FRAME[5:7]), expected.to_numpy(float)[5:7], 1e-13)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int8", "int8[pyarrow]", "float16", "float32"])
def test_narrow_columns_neither_overflow_nor_lose_digits(dtype):
    text = "y ~ I(p * q) + I(p**11) + I(p - q) + I(-p) + np.log(p) + I(p.pow(12)) + cube(p) + p:q"
    frame = FRAME.astype({"p": dtype, "q": dtype})
    inputs = parse_formula(text, frame, scope={"cube": lambda v: v * v * v})
    p, q = FRAME.p.to_numpy(float), FRAME.q.to_numpy(float)
    expected = np.c_[p * q, p**11, p - q, -p, np.log(p), p**12, p**3, p * q]
    assert_allclose(get_design(inputs), expected, 1e-14)
    assert_allclose(read_new_rows(inputs, frame), expected, 1e-14)


@pytest.mark.parametrize("library", LIBRARIES)
def test_booleans_add_as_numbers_and_negate_as_booleans(library):
    text = "y ~ I(flag + other_flag) + I(flag - other_flag) + I(~flag & other_flag) + exp(flag)"
    frame = FRAME.assign(flag=FRAME.flag.astype(object).where(MASK, None))
    inputs = parse_formula(text, convert_frame(frame, library), where=MASK)
    a, b = 1.0 * FRAME.flag, 1.0 * FRAME.other_flag
    expected = np.c_[a + b, a - b, (1 - a) * b, np.exp(a)]
    assert_allclose(get_design(inputs)[MASK], expected[MASK], 1e-15)
    assert_allclose(read_new_rows(inputs, FRAME.astype({"flag": int})), expected, 1e-15)


def test_integers_stay_exact_in_differences_indices_and_bits():
    frame = FRAME.assign(time=1_700_000_000_000_000_000 + FRAME.p)
    text = "y ~ I(time - 1700000000000000000) + I(table[k]) + I(p & 1) + exp10(k)"
    table = np.arange(ROW_COUNT) ** 2
    design = get_design(parse_formula(text, frame, scope={"table": table}, where=MASK))
    assert_array_equal(design, np.c_[FRAME.p, FRAME.k**2, FRAME.p % 2, 10.0**FRAME.k])


@pytest.mark.parametrize("library", LIBRARIES)
def test_integer_levels_keep_their_names_beside_nulls(library):
    frame = FRAME.assign(k=FRAME.k.astype("Int8").where(MASK))
    inputs = parse_formula("y ~ C(k) + site", convert_frame(frame, library), where=MASK)
    assert inputs.columns.names == ("C(k)[T.2]", "C(k)[T.3]", "site[T.b]", "site[T.c]")
    expected = np.c_[FRAME.k == 2, FRAME.k == 3, FRAME.site == "b", FRAME.site == "c"]
    assert_array_equal(get_design(inputs), np.where(MASK[:, None], expected, np.nan))


@pytest.mark.parametrize(
    "column",
    [
        [3, 2],
        np.array([3, 2], np.float32),
        pd.array([3, 2], "UInt8"),
        ["3", "2"],
        [Decimal(3), Decimal(2)],
        pd.Categorical([3, 2], [3, 7, 2]),
        pl.Series(["3", "2"], dtype=pl.Enum(["3", "2"])),
        pa.array([3, 2]).dictionary_encode(),
    ],
)
@pytest.mark.parametrize(
    ("term", "dtype"), [("k", "category"), ("k", "str"), ("C(k)", int), ("C(k)", float)]
)
def test_new_rows_are_read_as_the_fitted_factor(term, dtype, column):
    inputs = parse_formula(f"y ~ {term}", FRAME.astype({"k": dtype}))
    assert_array_equal(read_new_rows(inputs, {"k": column}), [[0, 1], [1, 0]])


def test_ordered_categorical_keeps_the_order_of_the_fit():
    frame = FRAME.assign(site=pd.Categorical(FRAME.site, ["c", "a", "b"], ordered=True))
    inputs = parse_formula("y ~ site + I(site > 'a')", frame)
    assert_array_equal(read_new_rows(inputs, {"site": ["b", "c"]}), [[0, 1, 1], [0, 0, 0]])


def test_float32_levels_match_their_decimals():
    inputs = parse_formula("y ~ C(dose)", FRAME.assign(dose=np.float32(FRAME.k / 10)))
    assert inputs.columns.names == ("C(dose)[T.0.2]", "C(dose)[T.0.3]")
    assert_array_equal(read_new_rows(inputs, {"dose": 0.3}), [[0, 1]])


def test_numeric_column_is_never_read_as_a_factor():
    inputs = parse_formula("y ~ x")
    for column in (pd.Categorical([5, 2]), np.array([5, 2.0], object), [Decimal(5), Decimal(2)]):
        assert_array_equal(read_new_rows(inputs, {"x": column}), [[5], [2]])
    with pytest.raises(ValueError, match=r"Column 'x' has 'low' at index 1.*numbers"):
        read_new_rows(inputs, {"x": [2.0, "low"]})


def test_new_rows_with_a_null_are_nan_and_a_new_level_is_rejected():
    inputs = parse_formula("y ~ site + I(x > 2)")
    design = read_new_rows(inputs, {"site": ["c", None, "c"], "x": [3.0, 3.0, None]})
    assert_array_equal(design, [[0, 1, 1], [np.nan] * 3, [np.nan] * 3])
    with pytest.raises(ValueError, match="site has the level 'east'"):
        read_new_rows(inputs, {"site": "east", "x": 1.0})
    with pytest.raises(ValueError, match="no column 'x'"):
        read_new_rows(inputs, FRAME[["site"]])


@pytest.mark.parametrize(
    "response",
    [
        "`body mass`",
        "np.log(`body mass`)",
        "center(`body mass`)",
        "Q('body mass')",
        "{np.log(`body mass`).clip(0)}",
        "{scale}",
        "log(`a.b`)",
    ],
)
def test_dot_excludes_the_response(response):
    name = next(name for name in ("body mass", "scale", "a.b") if name in response)
    frame = pd.DataFrame({name: FRAME.x, "body": FRAME.p, "log": FRAME.q, 7: FRAME.k})
    assert parse_formula(f"{response} ~ .", frame, ef.Normal).columns.names == ("body", "log", "7")


def test_dot_excludes_named_weights_and_where():
    inputs = parse_formula(
        "y ~ . - q", FRAME[["y", "x", "p", "q", "flag"]], weights="p", where="flag"
    )
    assert inputs.columns.names == ("x",)


def test_column_and_level_names_are_only_text():
    names = ["a` + np.nothing() + `b", "{0}", "Intercept"]
    levels = np.repeat(["%s", "__other__", "{name}"], 8)
    frame = pd.DataFrame({"y": FRAME.y, **dict.fromkeys(names, FRAME.x), "g": levels})
    inputs = parse_formula("y ~ .", frame)
    assert inputs.columns.names == (*names, "g[T.__other__]", "g[T.{name}]")
    assert {type(name) for name in inputs.columns.names} == {str}
    assert_array_equal(read_new_rows(inputs, frame)[:, 3], levels == "__other__")


STATEFUL = "center(x) + scale(p) + poly(q, 2) + bs(x, df=4) + site + C(k) + I(x - x.mean())"


@pytest.mark.parametrize("argument", ["where", "weights", "trials"])
@pytest.mark.parametrize("invalid_value", [None, 1e6, "n/a"])
def test_transforms_and_levels_see_only_the_rows_that_count(argument, invalid_value):
    frame = FRAME.astype(object)
    frame.loc[~MASK, ["x", "k"]] = invalid_value
    frame.loc[~MASK, "site"] = "0"
    frame.loc[0, "y"] = None
    options = {argument: MASK}
    if argument == "trials":
        options = {"family": ef.Binomial.given(total_count=20 * MASK)}
    inputs = parse_formula(f"y ~ {STATEFUL}", frame, **options)
    expected = formulaic.model_matrix(STATEFUL, FRAME[MASK]).drop(columns="Intercept")
    assert inputs.columns.names == tuple(expected.columns)
    assert_allclose(get_design(inputs)[MASK], expected.to_numpy(float), 1e-12, 1e-14)


def test_transformed_response_sees_only_the_rows_that_count():
    inputs = parse_formula("center(x) ~ p", family=ef.Normal, where=MASK)
    assert_allclose(inputs.data.y[:ROW_COUNT], FRAME.x - FRAME.x[MASK].mean())


def test_null_in_one_response_leaves_the_other():
    frame = FRAME.assign(y=FRAME.y.where(MASK))
    inputs = parse_formula("y + p ~ center(x)", frame, where=np.c_[MASK, np.ones(ROW_COUNT, bool)])
    assert_array_equal(inputs.data.y[:, :ROW_COUNT], [frame.y, FRAME.p])
    assert_allclose(get_design(inputs)[:, 0], FRAME.x - FRAME.x.mean())


def test_rows_that_do_not_count_get_the_transforms_of_the_fit():
    is_counted = FRAME.x < 4
    design = get_design(parse_formula("y ~ center(x) + bs(x, df=3)", where=is_counted))
    assert_allclose(design[:, 0], FRAME.x - FRAME.x[is_counted].mean())
    assert_array_equal(np.isnan(design[:, 1]), ~is_counted)


def test_unused_categories_are_not_levels():
    frame = FRAME.assign(site=pd.Categorical(FRAME.site, ["z", "c", "b", "a"]))
    assert parse_formula("y ~ site", frame).columns.names == ("site[T.b]", "site[T.a]")


def test_new_rows_reuse_repeated_transforms_and_reductions():
    frame = FRAME.assign(**{"x x": FRAME.x, "x_x": FRAME.p})
    inputs = parse_formula("y ~ I(center(x) * center(x)) + I(x / x.max()) + center(`x x`)", frame)
    centred = FRAME.x - FRAME.x.mean()
    expected = np.c_[centred**2, FRAME.x / FRAME.x.max(), centred]
    assert_allclose(read_new_rows(inputs, frame[:2]), expected[:2])


def test_lags_read_rows_that_do_not_count():
    design = get_design(parse_formula("y ~ lag(x) + center(x.diff())", where=MASK))
    differences = FRAME.x.diff()[MASK]
    assert_allclose(design[MASK], np.c_[FRAME.x.shift()[MASK], differences - differences.mean()])


def test_traced_where_is_rejected_only_with_a_stateful_transform():
    def compute_design(text, where):
        return get_design(parse_formula(text, where=where))

    assert jax.eval_shape(lambda w: compute_design("y ~ log(x)", w), MASK).shape == (ROW_COUNT, 1)
    with pytest.raises(ValueError, match=r"center\(x\).*where is traced"):
        jax.eval_shape(lambda w: compute_design("y ~ center(x)", w), MASK)


def test_concrete_device_weights_select_rows_under_jit():
    weights = jnp.asarray(1.0 * MASK)
    design = jax.jit(lambda: get_design(parse_formula("y ~ center(x)", weights=weights)))()
    assert_allclose(design[:, 0], FRAME.x - FRAME.x[MASK].mean())


def test_zero_weights_are_seen_under_an_eager_gradient():
    def compute_total(weights):
        return jnp.sum(get_design(parse_formula("y ~ center(x)", weights=weights))[:, 0] * weights)

    assert_allclose(jax.grad(compute_total)(1.0 * MASK), FRAME.x - FRAME.x[MASK].mean())


@pytest.mark.parametrize(
    ("term", "z"),
    [
        ("center(z)", FRAME.p.to_numpy(np.int8)),
        ("center(z)", FRAME.p.tolist()),
        ("center(z)", FRAME.p.sort_values()),
        ("center(z)", pl.Series(FRAME.p.tolist())),
        ("center(z['p'])", {"p": FRAME.p.to_numpy()}),
        ("center(z.p)", FRAME[::-1]),
        ("center(z[::-1])", FRAME.p.to_numpy()[::-1]),
        ("center(z[:, 0])", FRAME[["p", "q"]].to_numpy()),
        ("I(z - z.mean())", FRAME.p.to_numpy()),
    ],
)
def test_vectors_from_the_scope_are_aligned_with_the_rows(term, z):
    inputs = parse_formula(f"y ~ {term}", scope={"z": z}, where=MASK)
    assert_allclose(get_design(inputs)[:, 0], FRAME.p - FRAME.p[MASK].mean())


def test_new_rows_need_their_own_vector_and_keep_the_constants_of_the_fit():
    scope = {"z": FRAME.p.to_numpy(), "rate": 2.0, "math": math}
    inputs = parse_formula("y ~ I(z * rate) + I(x.map(lambda v: math.log(v)))", scope=scope)
    columns = pickle.loads(pickle.dumps(inputs.columns))
    design = columns.read_rows({"z": [1, 2], "x": [1.0, np.e], "rate": 9}, None, {})[0]
    assert_allclose(design, [[2, 0], [4, 1]])
    with pytest.raises(ValueError, match="no column 'z'"):
        read_new_rows(inputs, FRAME)


def test_polars_decimals_dates_and_enums_are_read_exactly():
    start = datetime.date(2020, 1, 1)
    frame = pl.DataFrame(
        {
            "y": [Decimal(1), Decimal(2), Decimal(4), None],
            "price": [Decimal("1.50"), Decimal("2.25"), Decimal("1.50"), None],
            "day": [start + datetime.timedelta(days) for days in (0, 31, 60, 61)],
            "size": pl.Series(["s", "l", "m", None], dtype=pl.Enum(["s", "m", "l", "xl"])),
            "colour": pl.Series(["red", "blue", "red", None], dtype=pl.Categorical),
        }
    )
    text = "y ~ price + size + colour + I((day - day.min()).dt.days)"
    inputs = parse_formula(text, frame, where=frame["y"].is_not_null())
    assert inputs.columns.names[:4] == ("price", "size[T.m]", "size[T.l]", "colour[T.red]")
    expected = [[1.5, 0, 0, 1, 0], [2.25, 0, 1, 0, 31], [1.5, 1, 0, 1, 60]]
    assert_array_equal(get_design(inputs)[:3], expected)
    assert_array_equal(read_new_rows(inputs, frame[1:3]), expected[1:])
    assert_array_equal(inputs.data.y[:3], [1, 2, 4])


@pytest.mark.parametrize("library", ["pandas", "arrow-backed", "pyarrow", "polars", "dict"])
@pytest.mark.parametrize(
    "value", [datetime.date(2020, 1, 1), datetime.timedelta(1), datetime.time(1), {"a": 1}]
)
def test_columns_of_other_types_are_rejected_by_name(library, value):
    frame = convert_frame(FRAME.assign(when=[value] * ROW_COUNT), library)
    assert parse_formula("y ~ x", frame).columns.names == ("x",)
    with pytest.raises(ValueError, match="Column 'when'"):
        parse_formula("y ~ x + when", frame)


@pytest.mark.parametrize("library", LIBRARIES)
def test_labels_in_rows_that_do_not_count_are_not_classes(library):
    frame = convert_frame(FRAME.assign(site=FRAME.site.where(FRAME.index != 23)), library)
    for family in (ef.Bernoulli, ef.Categorical):
        inputs = parse_formula("site ~ x", frame, family, where=FRAME.index < 16)
        assert inputs.class_labels.values.tolist() == ["a", "b"]
        assert_array_equal(inputs.data.y[:16], FRAME.site[:16] == "b")


LARGE_COUNT = 20_000
LARGE = pd.DataFrame(
    {
        "y": RNG.poisson(4, LARGE_COUNT),
        "x": RNG.normal(size=LARGE_COUNT),
        "id": np.arange(LARGE_COUNT),
        "name": np.arange(LARGE_COUNT).astype(str),
        "town": np.arange(LARGE_COUNT) % 5000,
        "shop": np.arange(LARGE_COUNT) % 4999,
        **{f"v{i}": np.arange(LARGE_COUNT) % 2 for i in range(30)},
    }
)


@pytest.mark.parametrize(
    ("family", "text", "message"),
    [
        (ef.Poisson, "y ~ x + name", "'name' has 20,000 levels"),
        (ef.Poisson, "y ~ .", "'name' has 20,000 levels"),
        (ef.Poisson, "y ~ C(id)", r"'C\(id\)' has 20,000 levels"),
        (ef.Poisson, "y ~ C(town):C(shop)", r"widest term is C\(town\):C\(shop\)"),
        (ef.Poisson, "y ~ C(town) + C(shop)", r"9,998 columns.*C\(town\)"),
        (ef.Poisson, "y ~ poly(x, 10**9)", "degree asks for 1,000,000,000 columns"),
        (ef.Poisson, "y ~ bs(x, df=10**6)", "df asks for"),
        (ef.Poisson, "y ~ hashed(name, levels=10**9)", "levels asks for"),
        (ef.Poisson, "y ~ .**9", "more than 8,192 terms"),
        (ef.Poisson, "y ~ " + "*".join(f"v{i}" for i in range(30)), "more than 8,192 terms"),
        (ef.Poisson, "y ~ " + ":".join(f"C(v{i})" for i in range(30)), "widest term"),
        (ef.Categorical, "y ~ C(town)", r"'C\(town\)' has 5,000 levels"),
        (ef.Categorical, "x ~ y", "y has the value .* class labels"),
        (ef.Categorical, "id ~ y", "y has 20,000 distinct values"),
        (ef.Categorical, "name ~ y", "'name' has 20,000 levels"),
    ],
)
def test_wide_terms_are_rejected_before_they_are_expanded(family, text, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            ef.glm(family, text, LARGE)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "frame", "message"),
    [
        ("y ~ name", LARGE[:2000], "'name' has 2,000 levels in 2,000 rows"),
        ("y ~ x", FRAME.assign(x=FRAME.x.where(FRAME.index != 4)), "'x' is NaN.*index 4.*where="),
        ("y ~ x", FRAME.assign(x=[1.0, "n/a"] * 12), "Column 'x' must hold real numbers or text"),
        ("y ~ x", FRAME.assign(x=FRAME.x + 1j), "Column 'x' must hold real numbers"),
        ("y ~ x", FRAME[["y", "x", "x"]], "more than one column named 'x'"),
        ("y ~ x", {"y": [1, 2], "x": [1, 2, 3]}, "same number of rows"),
        ("y ~ x", pl.LazyFrame({"x": [1]}), "collect"),
        ("y ~ id", FRAME, "no column 'id'"),
        ("y ~ x + offset(p)", FRAME, "offset="),
        ("y ~ np.arange(3)", FRAME, "one value for each row"),
        ("y ~ log(site)", FRAME, r"log\(site\) raised TypeError"),
        ("~ x", FRAME, "needs a response"),
        ("y ~ x | site", FRAME, "cannot be evaluated"),
        ("y ~ log(x +)", FRAME, "cannot be evaluated"),
    ],
)
def test_invalid_formulas_and_columns_are_rejected(text, frame, message):
    with pytest.raises(ValueError, match=message):
        ef.glm(ef.Poisson, text, frame)


@pytest.mark.slow
def test_predictions_are_the_group_means_in_any_encoding(dtype):
    frame = pd.DataFrame({"site": pd.Categorical([1, 1, 2, 2, 3, 3]), "y": [10, 10, 2, 2, 30, 30]})
    result = ef.glm(ef.Poisson, "y ~ site", frame)
    for site in ([1, 2, 3], pd.Categorical([1, 2, 3], [3, 2, 1])):
        assert_allclose(result.predict(pd.DataFrame({"site": site})), [10, 2, 30], 1e-5)


@pytest.mark.slow
def test_importing_the_package_imports_no_optional_dependency():
    script = "import sys, expfam_jax; print({'pandas', 'formulaic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
