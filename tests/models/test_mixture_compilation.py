"""How many programs a mixture compiles, and how large they are."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.backend.jaxprs import remove_dead_code, walk_equations
from expfam_jax.models.latent.maximization import Maximizer
from expfam_jax.models.latent.model import LatentModel
from tests.models.test_glm_compilation import record_compilations

KEY, X = jax.random.key(0), np.random.default_rng(0).gamma(3.0, 20.0, 230).round()
pytestmark = pytest.mark.skipif("config.getoption('--platform') not in (None, 'cpu')")


def trace_fit(family, **options):
    return jax.make_jaxpr(lambda x: ef.fit_mixture(KEY, family, x, 2, **options).params)(X)


@pytest.mark.parametrize(("family", "limit"), [(ef.Normal, 3100), (ef.Weibull, 5000)], ids=repr)
def test_main_program_has_a_bounded_size(family, limit):
    assert sum(1 for _ in walk_equations(remove_dead_code(trace_fit(family)))) <= limit


def test_e_step_and_solver_are_traced_once(monkeypatch):
    calls = []

    def record_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or method(*a, **k))

    record_calls(LatentModel, "_run_pass")
    record_calls(Maximizer, "estimate_values")
    trace_fit(ef.Normal, max_steps=997)  # No other test has traced this signature.
    assert calls == ["_run_pass", "estimate_values"]


@pytest.mark.slow
def test_other_dtypes_share_the_program():
    expected = ef.fit_mixture(KEY, ef.Normal, X, 2)
    with record_compilations() as names:
        fits = [ef.fit_mixture(KEY, ef.Normal, X.astype(t), 2) for t in (np.int32, np.float32)]
    assert set(names) <= {"jit(reduce_precision)"}  # One operation, which NumPy lacks.
    for fit, dtype in zip(fits, (np.float64, np.float32), strict=True):
        assert fit.params["loc"].dtype == dtype
        assert_allclose(fit.params["loc"], expected.params["loc"], 1e-7)


@pytest.mark.slow
def test_printing_a_classifier_compiles_nothing():
    classifier = ef.fit_classifier(ef.Normal, X, X > 50)
    with record_compilations() as names:
        assert "Classifier" in str(classifier)
    assert names == []
