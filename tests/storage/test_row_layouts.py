"""Round trips of fits whose rows are sparse, have precision weights, or lie in ragged groups."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import expfam_jax as ef
from expfam_jax.estimation.ragged import RaggedFit
from tests.storage.cases import read_fit, read_regression
from tests.storage.roundtrip import assert_same, save_and_load

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
CODES, WEIGHTS = np.arange(120) % 12, RNG.uniform(0.5, 2, 120)
DESIGN = sparse.hstack(
    [RNG.normal(size=(120, 1)), sparse.eye_array(12, format="csr")[CODES, 1:]], "csr"
)
Y = DESIGN @ RNG.normal(size=12) + RNG.normal(size=120)


def test_sparse_glm_with_precision_weights_predicts_sparse_and_dense_rows():
    model = ef.glm(ef.Normal, DESIGN, Y, precision_weights=WEIGHTS)
    loaded = save_and_load(model)
    for rows in (DESIGN[:3], DESIGN[:3].toarray()):
        assert_same(lambda m, rows=rows: read_regression(m, rows), model, loaded)
    assert_same(
        lambda m: m.distribution(DESIGN[:3], precision_weights=WEIGHTS[:3]).params, model, loaded
    )


def test_formula_with_a_large_factor_and_a_column_of_precision_weights():
    frame = pd.DataFrame({"y": Y, "shop": [f"s{i % 40}" for i in range(120)], "w": WEIGHTS})
    model = ef.glm(ef.Normal, "y ~ shop", frame, precision_weights="w")
    assert_same(
        lambda m: (
            read_regression(m, frame[:3]),
            m.distribution(frame[:3], precision_weights="w").params,
        ),
        model,
        save_and_load(model),
    )


def test_linear_posterior_of_a_sparse_design_with_precision_weights():
    posterior = ef.fit_linear_posterior(
        DESIGN, Y, ef.Normal(0.0, 2.0), noise_scale=1.0, precision_weights=WEIGHTS
    )
    assert_same(
        lambda p: (p.coef, p.predictive(DESIGN[:3], precision_weights=WEIGHTS[:3]).params),
        posterior,
        save_and_load(posterior),
    )


def test_sparse_distributional_regression():
    model = ef.fit_regression(ef.Normal, Y, {"loc": DESIGN})
    assert_same(
        lambda m: (m.coef, m.covariance, m.predict({"loc": DESIGN[:3]})),
        model,
        save_and_load(model),
    )


def test_ragged_groups_can_be_indexed_after_loading():
    groups = np.repeat([f"g{i}" for i in range(401)], [4000] + [6] * 400)
    fit = ef.fit(ef.Weibull, RNG.weibull(2, len(groups)), groups=groups)
    assert isinstance(fit, RaggedFit)
    assert_same(
        lambda f: (read_fit(f), f.covariance, f[3].params, f[:2].stderr), fit, save_and_load(fit)
    )
