"""Time NUTS on models written with this library's distributions and with NumPyro's own."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpy.testing import assert_allclose
from numpyro import distributions, handlers
from numpyro.distributions import biject_to
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

import expfam_jax as ef
from benchmarks.timing import format_duration, print_header, print_row, time_once, time_warm

TREE_DEPTH, ROUND_COUNT = 5, 5
FAMILY_NAMES = ("Normal", "HalfNormal", "Gamma", "Dirichlet", "Poisson", "Bernoulli")


def adapt_family(family):
    return lambda *args, **kwargs: family(*args, **kwargs).to_numpyro()


ADAPTED = SimpleNamespace(
    **{name: adapt_family(getattr(ef, name)) for name in (*FAMILY_NAMES, "Categorical")},
    TruncatedNormal=lambda loc, scale, low: ef.Normal.truncated(low)(loc, scale).to_numpyro(),
    NegativeBinomial2=adapt_family(ef.NegativeBinomial),
)


def sample_schools(library, x, y):
    mean = numpyro.sample("mean", library.Normal(0.0, 5.0))
    scale = numpyro.sample("scale", library.HalfNormal(5.0))
    with numpyro.plate("groups", len(y)):
        effect = numpyro.sample("effect", library.Normal(mean, scale))
        numpyro.sample("y", library.Normal(effect, 2.0), obs=y)


def sample_predictor(library, x):
    return x @ numpyro.sample("coef", library.Normal(0.0, 1.0).expand(x.shape[1:]))


def sample_linear(library, x, y):
    scale = numpyro.sample("scale", library.HalfNormal(1.0))
    numpyro.sample("y", library.Normal(sample_predictor(library, x), scale), obs=y)


def sample_logistic(library, x, y):
    numpyro.sample("y", library.Bernoulli(logits=sample_predictor(library, x)), obs=y)


def sample_poisson(library, x, y):
    numpyro.sample("y", library.Poisson(jnp.exp(sample_predictor(library, x))), obs=y)


def sample_negative_binomial(library, x, y):
    concentration = numpyro.sample("concentration", library.Gamma(2.0, 0.5))
    mean = jnp.exp(sample_predictor(library, x))
    numpyro.sample("y", library.NegativeBinomial2(mean, concentration), obs=y)


def sample_gamma(library, x, y):
    concentration = numpyro.sample("concentration", library.Gamma(2.0, 0.5))
    rate = numpyro.sample("rate", library.Gamma(2.0, 0.5))
    numpyro.sample("y", library.Gamma(concentration, rate), obs=y)


def sample_categorical(library, x, y):
    probs = numpyro.sample("probs", library.Dirichlet(jnp.ones(10)))
    numpyro.sample("y", library.Categorical(probs), obs=y)


def sample_truncated(library, x, y):
    scale = numpyro.sample("scale", library.HalfNormal(1.0))
    loc = numpyro.sample("loc", library.Normal(0.0, 1.0))
    numpyro.sample("y", library.TruncatedNormal(loc, scale, low=0.0), obs=y)


# Each model, its number of rows, and a sampler of its response.
MODELS = {
    "schools": (sample_schools, 8, lambda rng, n: rng.normal(0, 3, n)),
    "linear": (sample_linear, 1000, lambda rng, n: rng.normal(size=n)),
    "logistic": (sample_logistic, 10_000, lambda rng, n: rng.integers(2, size=n)),
    "poisson": (sample_poisson, 1000, lambda rng, n: rng.poisson(1.0, n)),
    "negative-binomial": (sample_negative_binomial, 1000, lambda rng, n: rng.geometric(0.5, n) - 1),
    "gamma": (sample_gamma, 100, lambda rng, n: rng.gamma(2.0, size=n)),
    "truncated": (sample_truncated, 1000, lambda rng, n: rng.gamma(2.0, size=n)),
    "categorical": (sample_categorical, 1000, lambda rng, n: rng.integers(10, size=n)),
}


def create_arguments(name, row_count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, 0.1, (row_count, 10)), MODELS[name][2](rng, row_count)
    return jnp.asarray(x), jnp.asarray(y)


def create_position(model, args):
    """Return a point in the unconstrained space of the model's latent sites."""

    def draw_position():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(*args)
        latent = {name: site for name, site in trace.items() if not site.get("is_observed", True)}
        return {n: biject_to(site["fn"].support).inv(site["value"]) for n, site in latent.items()}

    return jax.tree.map(lambda u: np.full(u.shape, 0.1, u.dtype), jax.eval_shape(draw_position))


def build_transitions(model, args, position):
    """Return a function that makes `count` transitions of full depth."""

    @jax.jit
    def run_transitions(position, args, count):
        potential = functools.partial(potential_energy, model, args, {})
        # So short a step never turns back, so both libraries take as many leapfrog steps.
        kernel = NUTS(
            potential_fn=potential, step_size=1e-5, max_tree_depth=TREE_DEPTH, adapt_step_size=False
        )
        state = kernel.init(jax.random.key(0), 0, position)
        return jax.lax.fori_loop(0, count, lambda _, state: kernel.sample(state, (), {}), state)

    return functools.partial(run_transitions, position, args)


def compare_steps(name, row_count):
    """Return each library's seconds for a leapfrog step, for a call with none, and to compile."""
    models = [functools.partial(MODELS[name][0], library) for library in (ADAPTED, distributions)]
    args, count = create_arguments(name, row_count), max(400_000 // (row_count + 1000), 1)
    position = create_position(models[1], args)
    runs = [build_transitions(model, args, position) for model in models]
    calls, empty_calls = ([functools.partial(run, n) for run in runs] for n in (count, 0))
    first_times = [time_once(call) for call in empty_calls]
    fixed_times = [time_warm(call, 0.05) for call in empty_calls]
    ours, theirs = (call() for call in calls)
    assert ours.num_steps == theirs.num_steps == 2**TREE_DEPTH - 1
    assert_allclose(ours.potential_energy, theirs.potential_energy, 1e-4, err_msg=name)
    rounds = [[time_warm(call, 0.02) for call in calls] for _ in range(ROUND_COUNT)]
    step_times = (np.median(rounds, 0) - fixed_times) / (count * int(ours.num_steps))
    return step_times, fixed_times, first_times


def time_steps(dtype, names):
    """Print a row for each model. A name may end in a number of rows, as in `poisson:100000`."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    titles = (
        "Rows",
        "Time",
        "NumPyro's",
        "Ratio",
        "Each call",
        "NumPyro's",
        "First call",
        "NumPyro's",
    )
    print_header(f"One NUTS leapfrog step, {dtype}", *titles)
    for argument in names or ("schools", "logistic", "poisson"):
        name, _, rows = argument.partition(":")
        row_count = int(rows or MODELS[name][1])
        times, fixed_times, first_times = compare_steps(name, row_count)
        cells = *map(format_duration, times), f"{times[0] / times[1]:.2f}"
        print_row(name, f"{row_count:,}", *cells, *map(format_duration, fixed_times + first_times))


def time_float32_steps(*names):
    time_steps("float32", names)


def time_float64_steps(*names):
    time_steps("float64", names)
