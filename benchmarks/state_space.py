"""Time Kalman likelihoods against dynamax and statsmodels, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    has_gpu,
    import_optional,
    print_comparison,
    print_header,
    time_once,
    time_warm,
)

BATCH_SIZE, BATCH_LENGTH, LONG_LENGTH = 2000, 300, 100_000
# dynamax adds 1e-9 to each matrix that it factorises, and statsmodels stops updating covariances.
TOLERANCE = 1e-7
MIN_SECONDS = 0.2


def draw_arrays(state_size, observation_size, batch_shape=()):
    """Return F, Q, H and R. F is 0.95 times a rotation, so that the filter converges slowly."""
    generator = np.random.default_rng(0)

    def draw_matrix(*shape):
        return generator.normal(size=(*batch_shape, *shape))

    def draw_covariance(size):
        root = draw_matrix(size, 2 * size)
        return root @ root.mT / (2 * size)

    return (
        0.95 * np.linalg.qr(draw_matrix(state_size, state_size)).Q,
        0.1 * draw_covariance(state_size),
        draw_matrix(observation_size, state_size),
        draw_covariance(observation_size),
    )


def draw_observations(*shape):
    return np.random.default_rng(1).normal(size=shape)


def create_model(arrays, **options):
    size = arrays[0].shape[-1]
    return ef.LinearGaussianModel(
        ef.MultivariateNormal(np.zeros(size), np.eye(size)), *arrays, **options
    )


def compute_log_prob(arrays, y):
    return create_model(arrays).log_prob(y)


def prepare_dynamax(arrays, y, axis):
    import jax
    import jax.numpy as jnp
    import numpy as np
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    jax.config.update("jax_enable_x64", True)

    def compute_log_prob(arrays, y):
        size = len(arrays[0])
        params = make_lgssm_params(jnp.zeros(size), jnp.eye(size), *arrays)
        return lgssm_filter(params, y).marginal_loglik

    compiled = jax.jit(jax.vmap(compute_log_prob, (axis, 0)))
    args = jax.device_put((arrays, y))
    return lambda: np.asarray(compiled(*args))


def compare_batch(observation_size, is_shared):
    arrays = draw_arrays(4, observation_size, () if is_shared else (BATCH_SIZE,))
    y, axis = (
        draw_observations(BATCH_SIZE, BATCH_LENGTH, observation_size),
        None if is_shared else 0,
    )
    compiled, args = jax.jit(jax.vmap(compute_log_prob, (axis, 0))), jax.device_put((arrays, y))
    seconds = time_warm(lambda: compiled(*args), MIN_SECONDS)
    peer_seconds, expected = time_external(prepare_dynamax, arrays, y, axis, repeat=3)
    if expected is not None:
        assert_allclose(compiled(*args), expected, rtol=TOLERANCE)
    workload = (
        f"{BATCH_SIZE:,} likelihoods of {BATCH_LENGTH} steps, 4 states, {observation_size} "
        f"observed, {'one model' if is_shared else 'distinct models'}"
    )
    print_comparison(workload, seconds, {"dynamax": peer_seconds})


def time_likelihood_batches(observation_size=2):
    """Both run under `jit` and `vmap`."""
    jax.config.update("jax_enable_x64", True)
    print_header(*COMPARISON_HEADER)
    for is_shared in (False, True):
        compare_batch(int(observation_size), is_shared)


def prepare_statsmodels(arrays, y):
    if (module := import_optional("statsmodels.tsa.statespace.kalman_filter")) is None:
        return None
    size = len(arrays[0])
    matrices = dict(zip(("transition", "state_cov", "design", "obs_cov"), arrays, strict=True))
    peer = module.KalmanFilter(y.shape[1], size, selection=np.eye(size))
    peer.bind(y)
    for name, matrix in matrices.items():
        peer[name] = np.moveaxis(matrix, 0, -1) if matrix.ndim > 2 else matrix
    peer.initialize_known(np.zeros(size), np.eye(size))
    return peer.loglike


def compare_long_sequence(state_size, observation_size, missing_fraction=0.0, is_varying=False):
    arrays, y = (
        draw_arrays(state_size, observation_size),
        draw_observations(LONG_LENGTH, observation_size),
    )
    y[np.random.default_rng(2).random(LONG_LENGTH) < missing_fraction] = np.nan
    if is_varying:
        loadings = np.random.default_rng(3).normal(size=(LONG_LENGTH, *arrays[2].shape))
        arrays = (*arrays[:2], loadings, arrays[3])
    model = create_model(arrays, time_varying=["observation_matrix"] * is_varying)
    peer_seconds = None
    seconds = time_warm(lambda: model.log_prob(y), MIN_SECONDS)
    if peer := prepare_statsmodels(arrays, y):
        assert_allclose(model.log_prob(y), peer(), rtol=TOLERANCE)
        peer_seconds = time_once(peer)
    workload = f"{LONG_LENGTH:,} steps, state size {state_size}, {observation_size} observed"
    workload += f", {missing_fraction:.0%} missing" if missing_fraction else ""
    workload += ", time-varying H" * is_varying
    print_comparison(workload, seconds, {"statsmodels": peer_seconds})


def time_long_likelihoods():
    """Without missing steps, both stop updating the covariances once those have converged."""
    jax.config.update("jax_enable_x64", True)
    print_header(*COMPARISON_HEADER)
    for sizes in ((1, 1), (4, 2), (10, 3), (20, 5), (30, 10)):
        compare_long_sequence(*sizes)
        compare_long_sequence(*sizes, missing_fraction=0.1)
    compare_long_sequence(10, 3, is_varying=True)


def time_gpu_sequences():
    """A section of the GPU benchmark. On a CPU the inputs are a hundredth of the size."""
    scale = 100 if has_gpu() else 1
    model = create_model(arrays := draw_arrays(4, 2))
    y = jnp.asarray(draw_observations(1000 * scale, 2))
    functions = {
        "likelihood": lambda model, y: model.log_prob(y),
        "gradient": jax.grad(lambda model, y: model.log_prob(y)),
        "smoother": lambda model, y: model.smooth_states(y),
    }
    for name, function in functions.items():
        compiled = jax.jit(function)
        first_seconds = time_once(lambda: compiled(model, y))
        seconds, peers = time_warm(lambda: compiled(model, y), MIN_SECONDS), {}
        if name == "likelihood" and (peer := prepare_statsmodels(arrays, np.array(y))):
            assert_allclose(compiled(model, y), peer(), rtol=TOLERANCE)
            peers["statsmodels"] = time_once(peer)
        print_comparison(f"Kalman {name}, {len(y):,} steps, 4 states", seconds, peers)
        print_comparison("… first call", first_seconds)
    arrays = draw_arrays(4, 2, (count := 200 * scale,))
    y, compiled = jnp.asarray(draw_observations(BATCH_LENGTH, count, 2)), jax.jit(compute_log_prob)
    arrays = jax.device_put(arrays)
    seconds = time_warm(lambda: compiled(arrays, y), MIN_SECONDS)
    print_comparison(f"{count:,} Kalman likelihoods of {BATCH_LENGTH} steps", seconds)
