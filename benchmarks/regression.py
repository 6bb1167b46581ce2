"""Time regressions against statsmodels, glmax, glum and scikit-learn, with standard errors."""

import functools
import warnings

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import expit

import expfam_jax as ef
from benchmarks.external_peers import prepare_glum, time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    import_optional,
    measure_added_memory,
    print_comparison,
    print_header,
    print_measurement,
    run_in_fresh_process,
    time_once,
    time_warm,
)

rng = np.random.default_rng(0)
# A loop over responses is timed on `LOOP_COUNT` of them, and scaled to `FIT_COUNT`.
FIT_COUNT, LOOP_COUNT = 10_000, 200


def run_glm(family, x, y, **options):
    fit = ef.glm(family, x, y, **options)
    return fit.coef, fit.stderr


def build_glmax_fit(family_name):
    """Return glmax's fit of `(design, responses)` for a row of responses each, or None."""
    glmax = import_optional("glmax")
    if not glmax or family_name == "NegativeBinomial":
        return None
    family = glmax.Poisson() if family_name == "Poisson" else glmax.Binomial()

    def fit_response(design, y):
        fit = glmax.fit(family, design, y)
        return fit.params.beta, glmax.infer(fit).se

    return jax.vmap(fit_response, (None, 0))


def build_statsmodels_fits(family_name, x):
    """Return statsmodels' functions that fit one response, by class name."""
    import statsmodels.api as sm  # The GPU benchmark imports this module without statsmodels.

    design = sm.add_constant(x)
    model, glm_family = {
        "Poisson": (sm.Poisson, sm.families.Poisson()),
        "Bernoulli": (sm.Logit, sm.families.Binomial()),
        "NegativeBinomial": (sm.NegativeBinomial, None),
    }[family_name]
    fits = {model.__name__: lambda y: model(y, design).fit(disp=0)}
    if glm_family:
        fits["GLM"] = lambda y: sm.GLM(y, design, glm_family).fit()
    return fits


def simulate_small_problems():
    x = rng.normal(size=(200, 6))
    z = rng.normal(0.5, 0.5, FIT_COUNT) + x @ rng.normal(0, 0.3, (6, FIT_COUNT))
    size = rng.uniform(1, 10, FIT_COUNT)
    return x, {
        "Poisson": 1.0 * rng.poisson(np.exp(z)),
        "Bernoulli": 1.0 * (rng.random(z.shape) < expit(z)),
        "NegativeBinomial": 1.0 * rng.negative_binomial(size, size / (size + np.exp(z + 1))),
    }


def simulate_correlated_design(n, p):
    x = rng.standard_normal((n, p))
    x += rng.normal(size=(n, 1))
    return x


def simulate_tall_problem(n):
    x = simulate_correlated_design(n, 50)
    return x, 1.0 * (rng.random(n) < expit(x @ rng.normal(0, 0.15, 50)))


def measure_tall_memory():
    """Return the peak memory that a first call adds, as a multiple of the size of X."""
    run_glm(ef.Bernoulli, *simulate_tall_problem(10_000))  # This excludes the compiler's memory.
    x, y = simulate_tall_problem(500_000)
    return measure_added_memory(lambda: run_glm(ef.Bernoulli, x, y)) / x.nbytes


def time_tall_problems():
    from sklearn.linear_model import LogisticRegression

    memory = run_in_fresh_process(measure_tall_memory)
    x, y = simulate_tall_problem(500_000)
    seconds, peers = time_warm(lambda: run_glm(ef.Bernoulli, x, y)), {}
    coef, _ = run_glm(ef.Bernoulli, x, y)
    for solver in ("newton-cholesky", "lbfgs"):
        model = LogisticRegression(alpha=0, solver=solver, tol=1e-9, max_iter=999)
        peers[f"scikit-learn {solver}"] = time_warm(lambda: model.fit(x, y).coef_)
        assert_allclose(coef[1:], model.coef_.ravel(), 0, 1e-5)
    options = {"family": "binomial", "alpha": 0, "gradient_tol": 1e-8}
    peers["glum"], expected = time_external(prepare_glum, x, y, options)
    if peers["glum"]:
        assert_allclose(coef[1:], expected, 0, 1e-5)
    print_comparison("One logistic regression, 500,000 × 50", seconds, peers)
    print_measurement("… peak memory added by the first call", f"{memory:.2f}× the size of X")
    x, y = simulate_tall_problem(5_000_000)
    print_comparison("… with 5,000,000 rows", time_warm(lambda: run_glm(ef.Bernoulli, x, y)))


def time_single_regression():
    x, responses = simulate_small_problems()
    y, peer_fit = responses["Poisson"][:, 0].copy(), build_statsmodels_fits("Poisson", x)["Poisson"]
    first_seconds = time_once(lambda: run_glm(ef.Poisson, x, y))
    peers = {"statsmodels": time_warm(lambda: peer_fit(y).bse)}
    seconds = time_warm(lambda: run_glm(ef.Poisson, x, y))
    print_comparison("One Poisson regression, 200 × 6", seconds, peers)
    print_comparison("… first call", first_seconds)


def measure_first_printout(family_name, uses_peer):
    """Return the seconds that a process takes to print its first regression, and the estimate."""
    x, responses = simulate_small_problems()
    y = responses[family_name][:, 0]
    if uses_peer:
        peer_fit = build_statsmodels_fits(family_name, x)[family_name]
        return time_once(lambda: str(peer_fit(y).summary())), peer_fit(y).params[:7]
    jax.config.update("jax_enable_x64", True)
    jax.devices()  # Like the peer's imports, the backend's start is not timed.
    fit_response = functools.partial(ef.glm, getattr(ef, family_name), x, y)
    return time_once(lambda: str(fit_response())), np.asarray(fit_response().coef)


def time_first_printouts():
    for name in ("Poisson", "NegativeBinomial"):
        seconds, coef = run_in_fresh_process(measure_first_printout, name, False)
        peer_seconds, expected = run_in_fresh_process(measure_first_printout, name, True)
        assert_allclose(coef, expected, 0, 1e-4)
        workload = f"Printing a first {name} regression, 200 × 6"
        print_comparison(workload, seconds, {"statsmodels": peer_seconds})


def time_batches():
    x, responses = simulate_small_problems()
    design = np.c_[np.ones(len(x)), x]
    for name, y in responses.items():
        family, peers = getattr(ef, name), {}
        seconds, (coef, stderr) = time_warm(lambda: run_glm(family, x, y)), run_glm(family, x, y)
        for class_name, peer_fit in build_statsmodels_fits(name, x).items():
            assert_allclose(coef[0], peer_fit(y[:, 0]).params[:7], 0, 1e-4)
            loop_seconds = time_warm(lambda: [peer_fit(column).bse for column in y.T[:LOOP_COUNT]])
            peers[f"statsmodels `{class_name}` loop"] = loop_seconds * FIT_COUNT / LOOP_COUNT
        if glmax_fit := build_glmax_fit(name):
            compiled, rows = jax.jit(lambda y: glmax_fit(design, y)), jax.numpy.asarray(y.T)
            assert_allclose((coef, stderr), compiled(rows), 0, 1e-2)
            peers["glmax under `vmap`"] = time_warm(lambda: compiled(rows))
        print_comparison(f"{FIT_COUNT:,} {name} regressions, 200 × 6", seconds, peers)


def time_lasso():
    x = simulate_correlated_design(20_000, 500)
    z = x @ (rng.normal(0, 0.3, 500) * (rng.random(500) < 0.05))
    cases = [
        # glum's penalty assumes a dispersion of 1.
        ("Normal", ef.Normal.given(scale=1.0), "normal", z + rng.normal(size=len(z))),
        ("Bernoulli", ef.Bernoulli, "binomial", 1.0 * (rng.random(len(z)) < expit(z))),
    ]
    for name, family, glum_family, y in cases:
        for alpha in (0.02, 0.003):
            prior = ef.Laplace(0.0, 1 / (alpha * len(y)))
            glum_seconds, expected = time_external(
                prepare_glum,
                x,
                y,
                {"family": glum_family, "alpha": alpha, "l1_ratio": 1, "gradient_tol": 1e-6},
            )
            coef, _ = run_glm(family, x, y, prior=prior)
            if glum_seconds:
                assert_allclose(coef[1:], expected, 0, 1e-4)
            workload = f"{name} lasso, 20,000 × 500, {np.count_nonzero(coef[1:])} non-zero"
            seconds = time_warm(lambda: run_glm(family, x, y, prior=prior))
            print_comparison(workload, seconds, {"glum": glum_seconds})


def time_call_modes():
    x, responses = simulate_small_problems()
    y = responses["Poisson"]
    mapped = jax.jit(jax.vmap(lambda y: run_glm(ef.Poisson, x, y), 1))
    gradient = jax.jit(jax.grad(lambda x, y: ef.glm(ef.Poisson, x, y).coef.sum(), (0, 1)))
    device_x, device_y = jax.device_put((x, y))
    designs = rng.normal(size=(200, FIT_COUNT, 6))
    for variant, call in {
        "under `vmap`": lambda: mapped(device_y),
        "and their gradient with respect to X and y": lambda: gradient(device_x, device_y),
        "with a design matrix for each": lambda: run_glm(ef.Poisson, designs, y),
    }.items():
        print_comparison(f"{FIT_COUNT:,} Poisson regressions {variant}", time_warm(call))


def time_regressions():
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *_: None  # statsmodels enables its own warnings again.
    print_header(*COMPARISON_HEADER)
    time_tall_problems()
    time_single_regression()
    time_first_printouts()
    time_batches()
    time_lasso()
    time_call_modes()
