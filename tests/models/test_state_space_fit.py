"""`fit_state_space`, against statsmodels and a dense Gaussian. Tests share their programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3
from statsmodels.tsa.statespace.initialization import Initialization

import expfam_jax as ef
from expfam_jax.models.state_space.mle import blocks
from tests.compilations import record_compilations
from tests.storage.roundtrip import assert_same, save_and_load

VARIANCES = ["transition_covariance", "observation_covariance"]
NILE = sm.datasets.nile.load().data["volume"].to_numpy()


def create_local_level(level=1.0, noise=1.0, scale=1.0):
    return ef.LinearGaussianModel(ef.Normal(1120 * scale, 3e3 * scale), 1.0, level, 1.0, noise)


def fit_local_level(y, *args, **options):
    return ef.fit_state_space(create_local_level(*args), y, VARIANCES, **options)


def flatten_values(values):
    return np.concatenate([np.ravel(value) for value in values.values()])


def compute_dense_log_likelihood(variances, y):
    steps = np.flatnonzero(~np.isnan(y))
    covariance = 9e6 + variances[0] * np.minimum.outer(steps, steps)
    factor = linalg.cholesky(covariance + variances[1] * np.eye(len(steps)), lower=True)
    errors = linalg.solve_triangular(factor, y[steps] - 1120, lower=True)
    return stats.norm.logpdf(errors).sum() - np.log(np.diag(factor)).sum()


def assert_maximum(log_likelihood, estimates, fit):
    """`estimates` maximise the oracle, whose Hessian gives the fit's covariance."""
    errors = np.sqrt(np.diag(fit.covariance))

    def compute_standardized(z):
        return log_likelihood(estimates + errors * z)

    origin = np.zeros(len(errors))
    assert_allclose(fit.log_likelihood, log_likelihood(estimates), 1e-10)
    assert_allclose(approx_fprime(origin, compute_standardized, 1e-3, centered=True), 0, atol=1e-5)
    correlation = np.linalg.inv(-approx_hess3(origin, compute_standardized, 3e-3))
    assert_allclose(fit.covariance / np.outer(errors, errors), correlation, atol=2e-3)


@pytest.mark.slow
class TestLocalLevel:
    def test_estimates_match_statsmodels(self):
        fit, model = fit_local_level(NILE), sm.tsa.UnobservedComponents(NILE, "llevel")
        model.ssm.initialize_known(np.array([1120.0]), np.array([[9e6]]))
        model.loglikelihood_burn = model.ssm.tolerance = 0
        estimates = flatten_values(fit.params)
        expected = model.smooth(estimates[::-1], cov_type="approx")
        assert fit.status == ef.Status.CONVERGED
        assert_maximum(lambda variances: model.loglike(variances[::-1]), estimates, fit)
        assert_allclose(flatten_values(fit.stderr), expected.bse[::-1], 1e-5)
        assert_allclose([fit.aic, fit.bic], [expected.aic, expected.bic], 1e-10)
        assert_allclose(fit.dist.transition_covariance, fit.params["transition_covariance"])

    @pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
    @pytest.mark.parametrize("start", [(0.0, 0.0), (1.0, 1.0), (1e12, 1e-12), (1e-12, 1e12)])
    def test_one_search_converges_from_any_start_at_any_scale(self, start, scale):
        fit = fit_local_level(scale * NILE, *start, scale, multistart=False)
        expected = fit_local_level(NILE)
        assert fit.status == ef.Status.CONVERGED
        assert_allclose(
            flatten_values(fit.params), scale**2 * flatten_values(expected.params), 1e-9
        )
        assert_allclose(
            flatten_values(fit.stderr), scale**2 * flatten_values(expected.stderr), 1e-8
        )

    def test_missing_steps_match_a_dense_gaussian_and_compile_nothing(self):
        fit_local_level(NILE)
        is_observed = np.arange(90) % 7 > 1
        y = np.where(is_observed, NILE[:90], np.nan)
        with record_compilations() as compilations:
            fit = fit_local_level(pd.Series(y).astype("Int64"))
            masked = fit_local_level(np.where(is_observed, y, 1e9).astype(int), where=is_observed)
        assert not compilations
        assert fit.count == is_observed.sum()
        assert_maximum(
            lambda v: compute_dense_log_likelihood(v, y), flatten_values(fit.params), fit
        )
        assert repr(masked) == repr(fit)

    def test_variance_of_zero_is_on_the_boundary(self):
        y = 1120 + np.tile([1.0, -1.0], 50)
        fit = fit_local_level(y)
        assert fit.status == ef.Status.BOUNDARY
        assert flatten_values(fit.params)[0] == flatten_values(fit.stderr)[0] == 0
        # The mean is nearly free, so this is the unbiased estimate of the variance.
        assert_allclose(flatten_values(fit.params)[1], y.var(ddof=1), 1e-8)
        assert_allclose(flatten_values(fit.stderr)[1], y.var(ddof=1) * np.sqrt(2 / 99), 1e-8)

    def test_further_starts_find_the_higher_of_two_maxima(self):
        y = 1120 + np.random.default_rng(45).normal(size=100) + np.sin(np.arange(100) / 2) * 0.7
        single, several = (fit_local_level(y, multistart=flag) for flag in (False, True))
        grid = np.stack(np.meshgrid([0, *np.geomspace(1e-3, 1, 8)], np.linspace(0.7, 1.5, 5)), -1)
        best = max(compute_dense_log_likelihood(v, y) for v in grid.reshape(-1, 2))
        assert single.log_likelihood < best <= several.log_likelihood

    @pytest.mark.parametrize(("value", "scale"), [(0, 1), (0.1, 1), (1e12, 1e9), (np.nan, 1)])
    def test_constant_or_missing_data_have_no_estimate(self, value, scale):
        with pytest.warns(ef.FitWarning, match="NO_MLE"):
            fit = fit_local_level(np.full(100, value), 1.0, 1.0, float(scale))
        assert np.isnan([*flatten_values(fit.params), fit.log_likelihood]).all()

    def test_step_limit_gives_the_last_iterate(self):
        with pytest.warns(ef.FitWarning, match="NOT_CONVERGED"):
            fit = fit_local_level(NILE, max_steps=2)
        expected = compute_dense_log_likelihood(flatten_values(fit.params), NILE)
        assert_allclose(fit.log_likelihood, expected, 1e-9)
        assert np.isnan(flatten_values(fit.stderr)).all()

    def test_unobserved_state_is_not_identified(self):
        model = create_local_level().replace(observation_matrix=0.0)
        with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
            fit = ef.fit_state_space(model, NILE, VARIANCES)
        variance = np.mean(NILE**2)
        assert_allclose(flatten_values(fit.params), [np.nan, variance])
        assert_allclose(flatten_values(fit.stderr), [np.inf, variance * np.sqrt(2 / 100)])
        assert fit.degrees_of_freedom == 1

    def test_variances_that_only_add_are_not_identified(self):
        y = np.append(np.nan, NILE)
        with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
            fit = ef.fit_state_space(
                create_local_level().replace(transition_matrix=0.0), y, VARIANCES
            )
        assert np.isinf(flatten_values(fit.stderr)).all()
        total = fit.dist.transition_covariance + fit.dist.observation_covariance
        assert_allclose(total, np.mean(NILE**2), 1e-9)

    @pytest.mark.parametrize("y", [NILE, 1120 + np.tile([1.0, -1.0], 50)], ids=["interior", "zero"])
    def test_profile_intervals_invert_the_likelihood_ratio_test(self, y):
        fit = fit_local_level(y)
        low, high = np.ravel(fit.confint(0.9, method="profile")["transition_covariance"])
        noise = fit.params["observation_covariance"].item()
        for end in [high] if fit.status == ef.Status.BOUNDARY else [low, high]:
            loss = optimize.minimize_scalar(
                lambda r, end=end: -compute_dense_log_likelihood([end, r * noise], y),
                bounds=(0.3, 3),
            ).fun
            assert_allclose(2 * (fit.log_likelihood + loss), stats.chi2.ppf(0.9, 1), 1e-5)
        assert (low == 0) == (fit.status == ef.Status.BOUNDARY)

    def test_result_keeps_labels_and_intervals_when_saved(self):
        fit = fit_local_level(pd.DataFrame({"$flow$": NILE}))
        frame = fit.to_frame().set_index("parameter")
        assert [*frame.index] == [*fit.to_covariance_frame()]
        row = frame.loc["observation_covariance[$flow$, $flow$]"]
        ratio = np.exp(stats.norm.ppf(0.975) * row["stderr"] / row["estimate"])
        assert_allclose([row["low"], row["high"]], row["estimate"] * ratio ** np.array([-1, 1]))
        loaded = save_and_load(profiled := fit.with_interval_method("profile"))
        assert_same(lambda f: (f.confint(), f.confint(0.5, "wald"), f.dist), profiled, loaded)
        with pytest.raises(ValueError, match="needs the training rows"):
            loaded.confint(0.5)


@pytest.mark.slow
def test_batch_has_separate_statuses_and_gradients():
    y = np.stack([NILE, np.full(100, 5.0), np.where(NILE > 1300, np.inf, NILE), NILE[::-1]], 1)

    def compute_estimate(y, initial_loc):
        model = create_local_level().replace(initial_loc=initial_loc)
        fit = ef.fit_state_space(model, y[..., None], VARIANCES)
        return fit.params["transition_covariance"][0, 0, 0], fit

    compute_gradients = jax.jit(jax.grad(compute_estimate, (0, 1), has_aux=True))
    (gradient, loc_gradient), fit = compute_gradients(y, np.array([1120.0]))
    assert fit.status.tolist() == [0, ef.Status.NO_MLE, ef.Status.INVALID_DATA, 0]
    assert repr(fit[3]) == repr(save_and_load(fit)[3]) == repr(fit_local_level(NILE[::-1]))
    direction = np.cos(np.arange(100.0)) / 100
    above, below = (fit_local_level(NILE + sign * direction).params for sign in (1, -1))
    expected = (flatten_values(above) - flatten_values(below))[0] / 2
    assert_allclose(gradient[:, 0] @ direction, expected, 1e-6)
    assert not gradient[:, 1:].any()
    # Shifting the data and the initial mean together changes nothing.
    assert_allclose(loc_gradient, -gradient.sum(), 1e-6)


def build_arma(params):
    ar, ma, variance = params["ar"], params["ma"], params["variance"]
    covariance = variance * jnp.outer(*[jnp.array([1, ma])] * 2)
    stationary = covariance.at[0, 0].set(variance * (1 + 2 * ar * ma + ma**2) / (1 - ar**2))
    initial = ef.DiagonalNormal(np.zeros(2), np.ones(2))
    model = ef.LinearGaussianModel(
        initial, [[ar, 1], [0, 0]], covariance, [[1, 0]], 0, observation_offset=params["mean"]
    )
    return model.replace(initial_covariance=stationary)


@pytest.mark.slow
@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (1e6, 1e3), (-1e-6, 1e-9)])
def test_function_of_arma_parameters_matches_sarimax(rng, loc, scale):
    y = sm.tsa.arma_generate_sample([1, -0.6], [1, 0.4], 120, distrvs=rng.standard_normal)
    unit, init = ef.support.interval(-1, 1), {"mean": 0, "ar": 0, "ma": 0.1, "variance": 1}
    domains = {"ar": unit, "ma": unit, "variance": ef.support.positive}
    fit = ef.fit_state_space(build_arma, loc + scale * y, init=init, domains=domains)
    model = sm.tsa.SARIMAX(y, np.ones(120), (1, 0, 1), tolerance=0)

    def compute_log_likelihood(values):
        standardized = (values - [loc, 0, 0, 0]) / [scale, 1, 1, scale**2]
        return model.loglike(standardized) - len(y) * np.log(scale)

    assert fit.status == ef.Status.CONVERGED
    assert_maximum(compute_log_likelihood, flatten_values(fit.params), fit)


@pytest.mark.slow
@pytest.mark.parametrize("initial_variance", [1.0, 1e14])
def test_sequences_share_masked_entries_and_inputs(rng, initial_variance):
    inputs = rng.normal(0, 1e3, (40, 3, 1))
    y = rng.normal(size=(40, 3, 2)).cumsum(0) + rng.normal(size=(40, 3, 2)) + inputs / 500 + [0, 50]
    y[rng.random(y.shape) < 0.1] = np.nan
    is_included = np.arange(40)[:, None] < [40, 25, 31]
    identity = np.eye(2)
    start = ef.LinearGaussianModel(
        ef.MultivariateNormal(np.zeros(2), np.diag([initial_variance, 1])),
        *[identity] * 4,
        observation_input_matrix=np.zeros((2, 1)),
    )
    free = {
        "initial_loc": [False, True],
        "transition_matrix": [[1, 0], [0, 0]],
        "transition_covariance": "diagonal",
        "observation_covariance": True,
        "observation_input_matrix": True,
    }
    fit = ef.fit_state_space(start, y, free, inputs=inputs, where=is_included, sequence_axis=1)

    def compute_log_likelihood(values):
        total = 0
        for i, length in enumerate(is_included.sum(0)):
            model = sm.tsa.statespace.MLEModel(y[:length, i] - inputs[:length, i] * values[7:], 2)
            model["design"] = model["selection"] = identity
            model["transition"], model["state_cov"] = np.diag([values[1], 1]), np.diag(values[2:4])
            model["obs_cov"] = values[[[4, 5], [5, 6]]]
            model.ssm.initialize_known(np.array([0, values[0]]), identity)
            if initial_variance > 1:
                initialization = Initialization(2)
                initialization.set(0, "diffuse")
                initialization.set(1, "known", constant=values[:1], stationary_cov=np.eye(1))
                model.ssm.initialize(initialization)
            total += model.ssm.loglike(tolerance=0) - np.log(initial_variance) / 2
        return total

    assert fit.status == ef.Status.CONVERGED
    assert fit.count == (is_included & ~np.isnan(y).all(-1)).sum()
    assert_maximum(compute_log_likelihood, fit.to_frame()["estimate"].to_numpy(), fit)
    assert fit.params["transition_matrix"][1].tolist() == [0, 1]
    assert fit.stderr["transition_matrix"][1].tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("initial_variance", "scale"), [(1.0, 1.0), (1e7, 1.0), (1.0, 1e-3)])
def test_free_basis_reaches_the_supremum_and_is_not_identified(rng, initial_variance, scale):
    transition, loadings = np.array([[0.8, 0.3], [-0.3, 0.7]]), rng.normal(size=(3, 2))
    states = [np.array([4.0, -3.0])]
    for _ in range(79):
        states.append(transition @ states[-1] + rng.normal(size=2))
    y = states @ loadings.T + rng.normal(0, 0.5, (80, 3))
    initial = ef.MultivariateNormal(np.zeros(2), initial_variance * np.eye(2))
    noise, matrix = 0.25 * np.eye(3), rng.normal(size=(3, 2))
    start = ef.LinearGaussianModel(initial, np.eye(2) / 2, np.eye(2), matrix, scale**2 * noise)
    free = ["transition_matrix", "observation_matrix", "transition_covariance"]
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        fit = ef.fit_state_space(start, scale * y, free, multistart=False)

    def compute_log_likelihood(transition, loadings, state_noise, initial_covariance):
        model = sm.tsa.statespace.MLEModel(y, 2)
        model["transition"], model["design"], model["selection"] = transition, loadings, np.eye(2)
        model["state_cov"], model["obs_cov"] = state_noise, noise
        model.ssm.initialize_known(np.zeros(2), initial_covariance)
        return model.ssm.loglike(tolerance=0) - y.size * np.log(scale)

    def compute_loss(values):
        """In the basis where Q is the identity, the best initial covariance has rank 1."""
        matrices, root = values[:10].reshape(5, 2), values[10:]
        return -compute_log_likelihood(matrices[:2], matrices[2:], np.eye(2), np.outer(root, root))

    truth = np.concatenate([transition, loadings, states[:1]]).ravel()
    supremum = -optimize.minimize(compute_loss, truth, tol=1e-3).fun
    assert supremum - 1.1e-3 < fit.log_likelihood < supremum
    values = [np.asarray(fit.dist.params[name]) for name in (*free, "initial_covariance")]
    expected = compute_log_likelihood(values[0], values[1] / scale, *values[2:])
    assert_allclose(fit.log_likelihood, expected, 1e-9)
    assert_allclose(fit.dist.initial_covariance, initial_variance * np.eye(2))
    assert np.isinf(flatten_values(fit.stderr)).all()
    assert fit.covariance.shape == (13, 13)
    # With an initial mean of 0, only a rotation of the states changes nothing.
    assert fit.degrees_of_freedom == 13 - 1


@pytest.mark.slow
@pytest.mark.parametrize("level", [500.0, 3000.0])
def test_free_basis_reaches_the_supremum_far_from_the_origin(rng, level):
    loadings, noise = rng.normal(size=(3, 2)), 0.25 * np.eye(3)
    states = np.stack([level + rng.normal(size=80).cumsum(), rng.normal(size=80)], 1)
    y = states @ loadings.T + rng.normal(0, 0.5, (80, 3))
    initial = ef.MultivariateNormal(np.zeros(2), np.eye(2))
    start = ef.LinearGaussianModel(initial, np.eye(2) / 2, np.eye(2), np.tri(3, 2), noise)
    free = ["transition_matrix", "observation_matrix", "transition_covariance"]
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        fit = ef.fit_state_space(start, y, free, multistart=False)
    model = sm.tsa.statespace.MLEModel(
        y, 2, selection=np.eye(2), state_cov=np.eye(2), obs_cov=noise
    )
    truth = np.concatenate([np.diag([1.0, 0.0]), loadings, states[:1]])
    units = np.vstack([[[1 / level, 1]] * 2, np.ones((3, 2)), [[level, 1]]]) / 10

    def compute_loss(change):
        values = truth + units * change.reshape(6, 2)
        # The first column of H and the first state are tied, so that the search need not follow
        # the narrow ridge between them.
        values[2:5, 0] = loadings[:, 0] * (1 + change[4] / 10) + change[4:10:2] / level
        model["transition"], model["design"] = values[:2], values[2:5]
        model.ssm.initialize_known(np.zeros(2), np.outer(values[5], values[5]))
        return -model.ssm.loglike(tolerance=0)

    # The first state's large variance makes the oracle too noisy for a shorter step.
    def compute_gradient(change):
        return approx_fprime(change, compute_loss, 3e-3, centered=True)

    supremum = -optimize.minimize(compute_loss, np.zeros(12), jac=compute_gradient, tol=1e-3).fun
    assert_allclose(fit.log_likelihood, supremum, atol=5e-3)


@pytest.mark.slow
def test_function_may_close_over_float32_arrays_under_vmap():
    with jax.enable_x64(False):
        model = create_local_level()

        def fit_noise(y):
            return ef.fit_state_space(
                lambda params: model.replace(observation_covariance=params["noise"]),
                y,
                init={"noise": np.eye(1)},
                domains={"noise": ef.support.positive_definite},
            ).stderr["noise"]

        stderr = jax.eval_shape(jax.vmap(fit_noise), jnp.zeros((3, 20)))
    assert (stderr.shape, stderr.dtype) == ((3, 1, 1), np.float32)


@pytest.mark.parametrize("seed", range(6))
def test_covariance_coordinates_keep_fixed_entries_and_definiteness(seed):
    rng = np.random.default_rng(seed)
    is_free, root = rng.random((4, 4)) < 0.4, rng.normal(size=(4, 9))
    block, matrix = blocks.create_covariance_block("", is_free | is_free.T), root @ root.T
    coordinates = block.to_coordinates(matrix)
    assert_allclose(block.to_entries(coordinates, matrix), block.get_entries(matrix), 1e-10)
    # On a bound of any coordinate, the matrix is singular.
    bounds = blocks.find_nearest_bounds(coordinates, block.get_kinds())
    last = np.lexsort(block._locate_coordinates())[-1]
    moved = block.to_entries(coordinates.at[last].set(bounds[last]), matrix)
    assert np.linalg.eigvalsh(block.set_entries(matrix, moved))[0] < 1e-10


INIT = {"variance": 1.0}


def build_level(params):
    return create_local_level(params["variance"])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (create_local_level(), {}, "free must name the parameters"),
        (create_local_level(), {"free": []}, "from 1 to 256 entries"),
        (create_local_level(), {"free": ["Q"]}, "the names are initial_loc"),
        (create_local_level(), {"free": "observation_offset"}, "which the model lacks"),
        (create_local_level(), {"free": {"initial_loc": "diagonal"}}, "True or a mask"),
        (create_local_level(), {"free": {"initial_loc": [2]}}, "Boolean mask"),
        (create_local_level(), {"free": {"initial_loc": [1, 0]}}, r"shape \(1,\), not \(2,\)"),
        (create_local_level(), {"free": VARIANCES, "init": INIT}, "apply only to a function"),
        (create_local_level(), {"free": VARIANCES, "sequence_axis": 0}, "must be a batch axis"),
        (
            create_local_level().replace(
                transition_matrix=np.ones(100), time_varying="transition_matrix"
            ),
            {"free": "transition_matrix"},
            "varies with time",
        ),
        (ef.Normal(0.0, 1.0), {"free": VARIANCES}, "must be an ef.LinearGaussianModel"),
        (build_level, {}, "needs the starting value"),
        (build_level, {"init": INIT, "free": VARIANCES}, "free applies only to a model"),
        (build_level, {"init": INIT, "domains": {"q": ef.support.real}}, "domains has 'q'"),
        (build_level, {"init": INIT, "domains": {"variance": ef.support.counts}}, "or an interval"),
        (build_level, {"init": {"variance": np.nan}}, "must be finite"),
        (
            build_level,
            {"init": INIT, "domains": {"variance": ef.support.interval(2, 3)}},
            r"in \[2, 3\]",
        ),
        (lambda p: create_local_level(float(p["variance"])), {"init": INIT}, "Write it with jax"),
        (lambda p: p, {"init": INIT}, "must return an ef.LinearGaussianModel"),
    ],
)
def test_invalid_argument_names_its_cause(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ef.fit_state_space(model, NILE, **options)
