"""Time hidden Markov models against hmmlearn and dynamax."""

import warnings

import jax
import numpy as np
from numpy.testing import assert_allclose

import expfam_jax as ef
from benchmarks.external_peers import time_external
from benchmarks.timing import (
    COMPARISON_HEADER,
    measure_added_memory,
    print_comparison,
    print_header,
    print_measurement,
    run_in_fresh_process,
    time_once,
    time_warm,
)

KEY, STEP_COUNT = jax.random.key(0), 20


def create_parameters(state_count, persistence, rate_step):
    matrix = persistence * np.eye(state_count) + (1 - persistence) / state_count
    return np.full(state_count, 1 / state_count), matrix, 1 + rate_step * np.arange(state_count)


def create_model(initial, matrix, rates):
    return ef.HiddenMarkovModel(initial, matrix, ef.Poisson(rates))


def simulate_counts(state_count, length, sequence_count):
    truth = create_model(*create_parameters(state_count, 0.9, 4.0))
    return np.asarray(truth.sample(KEY, length, sequence_count)[1])


def prepare_hmmlearn(x, start, step_count):
    import numpy as np
    from hmmlearn.hmm import PoissonHMM

    def run_em():
        options = {"n_iter": step_count, "tol": -np.inf, "init_params": ""}
        model = PoissonHMM(len(start[0]), implementation="scaling", **options)
        model.startprob_, model.transmat_, model.lambdas_ = *start[:2], start[2][:, None]
        return model.fit(x.T.reshape(-1, 1), [len(x)] * x.shape[1]).lambdas_[:, 0]

    return run_em


def prepare_dynamax(x, start, step_count):
    import jax
    import numpy as np

    jax.config.update("jax_enable_x64", True)
    from dynamax.hidden_markov_model import PoissonHMM

    flat_priors = {
        "initial_probs_concentration": 1.0,
        "transition_matrix_concentration": 1.0,
        "emission_prior_concentration": 1.0,
        "emission_prior_rate": 1e-12,
    }
    model = PoissonHMM(len(start[0]), 1, **flat_priors)
    params, properties = model.initialize(
        initial_probs=start[0], transition_matrix=start[1], emission_rates=start[2][:, None]
    )

    @jax.jit
    def run_em(params, emissions):
        def run_step(params, _):
            statistics, _ = jax.vmap(lambda y: model.e_step(params, y))(emissions)
            state = model.initialize_m_step_state(params, properties)
            return model.m_step(params, properties, statistics, state)[0], None

        return jax.lax.scan(run_step, params, length=step_count)[0].emissions.rates[:, 0]

    emissions = jax.numpy.asarray(x.T[..., None], float)
    run_em(params, emissions).block_until_ready()
    return lambda: np.asarray(run_em(params, emissions))


def run_em(x, start):
    options = {"init": create_model(*start), "max_steps": STEP_COUNT, "accelerate": False}
    with warnings.catch_warnings(action="ignore", category=ef.FitWarning):
        return ef.fit_hmm(KEY, ef.Poisson, x, sequence_axis=1, **options).params["rate"]


def time_em_steps(state_count, length, sequence_count):
    x, start = (
        simulate_counts(state_count, length, sequence_count),
        create_parameters(state_count, 0.5, 3.0),
    )
    seconds, peer_seconds = time_warm(lambda: run_em(x, start)), {}
    for name, prepare in (("hmmlearn", prepare_hmmlearn), ("dynamax", prepare_dynamax)):
        peer_time, rates = time_external(prepare, x, start, STEP_COUNT, repeat=2)
        has_failed = rates is not None and np.isnan(rates).any()
        peer_seconds[name + ", whose result is NaN" * bool(has_failed)] = peer_time
        if rates is not None and not has_failed:
            assert_allclose(run_em(x, start), rates, 1e-6)
    workload = (
        f"{STEP_COUNT} EM steps, {state_count} Poisson states, {sequence_count:,} × {length:,}"
    )
    print_comparison(workload, seconds, peer_seconds)


def time_first_fit(name):
    x = np.random.default_rng(0).poisson(np.repeat([2, 9, 4, 9], 50))
    jax.numpy.zeros(1).block_until_ready()  # This excludes the initialisation of JAX's backend.
    return time_once(lambda: getattr(ef, name)(KEY, ef.Poisson, x, 2).params)


def measure_long_fit(length):
    x, start = simulate_counts(5, length, 1), create_parameters(5, 0.5, 3.0)
    byte_count = measure_added_memory(lambda: run_em(x, start))
    return time_once(lambda: run_em(x, start)), byte_count


def prepare_hmmlearn_method(name, x, parameters):
    from hmmlearn.hmm import PoissonHMM

    model = PoissonHMM(len(parameters[0]), implementation="scaling")
    model.startprob_, model.transmat_, model.lambdas_ = *parameters[:2], parameters[2][:, None]
    return lambda: getattr(model, name)(x[:, None])


def time_methods():
    x, dense = simulate_counts(5, 200_000, 1)[:, 0], create_parameters(5, 0.9, 4.0)
    banded = np.where(abs(np.arange(5) - np.arange(5)[:, None]) < 2, dense[1], 0)
    cases = {"": dense, ", banded": (dense[0], banded / banded.sum(1, keepdims=True), dense[2])}
    names = {"log_prob": "score", "smooth_states": "predict_proba", "decode_states": "predict"}
    for suffix, parameters in cases.items():
        for name, peer_name in names.items():
            method = getattr(create_model(*parameters), name)
            peer_time, expected = time_external(prepare_hmmlearn_method, peer_name, x, parameters)
            if expected is not None:
                assert_allclose(method(x), expected, 1e-9, 1e-9)
            workload = f"`{name}`, 5 states{suffix}, 200,000 steps"
            print_comparison(workload, time_warm(lambda: method(x), 0.3), {"hmmlearn": peer_time})


def time_scaling():
    first_seconds = [run_in_fresh_process(time_first_fit, f) for f in ("fit_hmm", "fit_mixture")]
    print_comparison("A first `fit_hmm`", first_seconds[0], {"a first mixture": first_seconds[1]})
    for length in (200_000, 2_000_000):
        seconds, byte_count = run_in_fresh_process(measure_long_fit, length)
        text = f"{seconds:.2f} s, {byte_count / 1e6:.0f} MB with compilation"
        print_measurement(f"{STEP_COUNT} EM steps, 5 states, 1 × {length:,}", text)


SECTIONS = {
    "scaling": time_scaling,
    "many": lambda: time_em_steps(5, 1000, 200),
    "long": lambda: time_em_steps(5, 200_000, 1),
    "wide": lambda: time_em_steps(20, 500, 40),
    "methods": time_methods,
}


def time_hidden_markov(*names):
    """Run the named entries of `SECTIONS`, or all of them."""
    print_header(*COMPARISON_HEADER)
    for name in names or SECTIONS:
        SECTIONS[name]()
