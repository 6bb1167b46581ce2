"""Samplers for particular distributions. Continuous draws have gradients; counts are floats."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...backend.batching import broadcast_map
from ...backend.branches import compute_if_any, unvmap_any
from ...backend.reductions import find_maximum, reduce_last_axis
from ...backend.trees import Tree
from ..elementary import log, log1p
from ..implicit import attach_root_jvp, evaluate_with_slope
from ..quadrature import compute_log_odds, find_decay_distance
from ..tail_probabilities import (
    Tail,
    compute_inverse_gaussian_tails,
    compute_log_beta_kernel,
    compute_log_gamma_kernel,
    compute_normal_log_density,
    integrate_gamma_tails,
)
from .rejection import batch_unless_differentiated, draw_batch, draw_until_accepted
from .streams import draw_bits, draw_cosine, draw_exponential, draw_normal, draw_uniform

# From (offset, *parameters) to the log-density at that offset from the mode, minus that at the
# mode. It is elementwise, and −inf outside the support.
type Profile = Callable[..., Array]

# The exponential of this, times a ratio of Gamma draws, stays inside float64's range.
_MAX_LOG_ODDS = 690.0
# Only a smaller concentration can make every Gamma draw of a Dirichlet underflow.
_MIN_SAFE_CONCENTRATION = 0.06
# A log-density that is this far below its mode carries negligible mass.
_NEGLIGIBLE_DECAY = 45.0
# Below this mean, counts are drawn by inversion. Less than 1e-16 of the mass is beyond these terms.
_MAX_INVERSION_MEAN, _INVERSION_TERM_COUNT = 10.0, 48
# A Poisson draw with a larger rate equals that rate, to rounding.
_MAX_RATE = 1e30


def _attach_cdf_jvp(
    tail: Callable[[Array, Array], Tail],
    log_density: Callable[[Array, Array], Array],
    draws: Array,
    shape: Array,
) -> Array:
    """`draws`, with the derivatives in `shape` that keep their cdf constant."""

    @jax.custom_jvp
    def get_draws(x: Array, shape: Array) -> Array:
        return x

    @get_draws.defjvp
    def compute_jvp(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        x, shape = get_draws(*primals), primals[1]
        # In forward mode, a gradient need not run the tail's integral backwards.
        value, change = evaluate_with_slope(lambda a: tail(a, x), shape)
        slope = jnp.where(value.is_upper, change.log_value, -change.log_value)
        return x, tangents[1] * (slope * jnp.exp(value.log_value - log_density(shape, x)))

    return get_draws(draws, shape)


def _attach_odds_jvp(log_odds: Callable[..., Array], draws: Array, *parameters: Array) -> Array:
    """`draws`, with the derivatives that keep the scalar `log_odds(draw, *parameters)` constant."""
    return attach_root_jvp(
        lambda *args: broadcast_map(log_odds, args, [0] * len(args)), draws, *parameters
    )


def _try_gamma(seeds: Array, shape: Array) -> Array:
    """Marsaglia and Tsang's method (2000), with its test expanded so that it does not cancel."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    w = draw_normal(seeds) / jnp.sqrt(9 * d)
    log_acceptance = 3 * d * (log1p(w) - w * (1 - w * (0.5 - w / 3)))
    return jnp.where(draw_uniform(seeds, 2) < jnp.exp(log_acceptance), d * (1 + w) ** 3, jnp.nan)


def _draw_raised_gamma(seeds: Array, shape: Array) -> Array:
    """Gamma draws, where a `shape` below 1 is raised by 1."""

    def compute_log_density(shape: Array, x: Array) -> Array:
        return compute_log_gamma_kernel(shape, x) - log(x)

    draws = draw_until_accepted(_try_gamma, seeds, shape)
    return _attach_cdf_jvp(integrate_gamma_tails, compute_log_density, draws, shape + (shape < 1))


def _draw_log_factor(seeds: Array, shape: Array) -> Array:
    """The log of the factor that converts a draw at the raised shape to one at `shape`."""
    return jnp.where(shape < 1, -draw_exponential(seeds, 3) / shape, 0.0)


@batch_unless_differentiated
def draw_gamma(seeds: Array, shape: Array) -> Array:
    draws = _draw_raised_gamma(seeds, shape)

    def lower_shape() -> Array:
        return draws * jnp.exp(_draw_log_factor(seeds, shape))

    # A shared shape of at least 1 needs no factor. Testing a batch would cost a GPU another pass.
    return lower_shape() if jnp.ndim(shape) else compute_if_any(shape < 1, lower_shape, draws)


@batch_unless_differentiated
def draw_log_gamma(seeds: Array, shape: Array) -> Array:
    """log x for the draw x of `draw_gamma`, even where x underflows."""
    return log(_draw_raised_gamma(seeds, shape)) + _draw_log_factor(seeds, shape)


@batch_unless_differentiated
def draw_gamma_rsqrt(seeds: Array, shape: Array) -> Array:
    """1/√x for a Gamma draw x, even where x underflows."""
    return lax.rsqrt(_draw_raised_gamma(seeds, shape)) * jnp.exp(
        -_draw_log_factor(seeds, shape) / 2
    )


@batch_unless_differentiated
def draw_beta_odds(seeds: Array, a: Array, b: Array) -> Array:
    """x/(1 − x) for a Beta draw x."""
    b_seeds = draw_bits(seeds, 4)
    exponent = jnp.minimum(_draw_log_factor(seeds, a) - _draw_log_factor(b_seeds, b), _MAX_LOG_ODDS)
    return _draw_raised_gamma(seeds, a) / _draw_raised_gamma(b_seeds, b) * jnp.exp(exponent)


def draw_beta_log_odds(seeds: Array, a: Array, b: Array) -> Array:
    """The log of the draw of `draw_beta_odds`, even where that is out of range."""
    return draw_log_gamma(seeds, a) - draw_log_gamma(draw_bits(seeds, 4), b)


def draw_dirichlet(seeds: Array, concentration: Array) -> Array:
    def draw_rescaled() -> Array:
        exponent = _draw_log_factor(seeds, concentration)
        draws = _draw_raised_gamma(seeds, concentration)
        return draws * jnp.exp(exponent - find_maximum(exponent)[..., None])

    may_underflow = unvmap_any(concentration < _MIN_SAFE_CONCENTRATION)
    parts = lax.cond(may_underflow, draw_rescaled, lambda: draw_gamma(seeds, concentration))
    return parts / reduce_last_axis(jnp.add, parts, jnp.sum)[..., None]


def draw_inverse_gaussian(seeds: Array, shape: Array) -> Array:
    """For mean 1, by Michael, Schucany and Haas (1976), from the root that does not cancel."""

    def compute_log_density(shape: Array, x: Array) -> Array:
        z = jnp.sqrt(shape / x) * (x - 1)
        return compute_normal_log_density(z) + log(shape / x) / 2 - log(x)

    y = draw_normal(seeds) ** 2 / (2 * shape)
    root = 1 + y + jnp.sqrt(y) * jnp.sqrt(2 + y)
    # The choice of root is discontinuous in `shape`, so the gradient must come from the cdf.
    draws = lax.stop_gradient(jnp.where(draw_uniform(seeds, 2) * (1 + root) < 1, root, 1 / root))
    return _attach_cdf_jvp(compute_inverse_gaussian_tails, compute_log_density, draws, shape)


def _try_angle(seeds: Array, b: Array, *, dimension: int) -> Array:
    """Wood's method (1994) for tan²(θ/2), which moves a uniform direction towards the pole."""
    height = draw_cosine(seeds, 0)
    if dimension > 1:
        height *= jnp.sqrt(-jnp.expm1(-2 * draw_exponential(seeds, 1) / (dimension - 1)))
    ratio = (1 + b) / ((1 + height) + b * (1 - height))
    is_accepted = draw_uniform(seeds, 2) < jnp.exp(dimension * (log(ratio) - ratio + 1))
    return jnp.where(is_accepted & (height**2 < 1), b * (1 - height) / (1 + height), jnp.nan)


def draw_polar_angle(seeds: Array, concentration: Array, size: int) -> Array:
    """tan(θ/2), for the angle θ between a von Mises-Fisher draw and its mean direction."""
    dimension = size - 1
    b = dimension / (2 * concentration + jnp.hypot(2 * concentration, dimension))
    squares = draw_until_accepted(functools.partial(_try_angle, dimension=dimension), seeds, b)

    def compute_odds(tangent: Array, concentration: Array) -> Array:
        def compute_log_density(t: Array) -> Array:
            return (dimension - 1) * log(jnp.sin(t)) - 2 * concentration * jnp.sin(t / 2) ** 2

        angle, width = 2 * jnp.arctan(tangent), 16 / jnp.sqrt(concentration + dimension)
        ends = jnp.maximum(angle - width, 0.0), jnp.minimum(angle + width, jnp.pi)
        return compute_log_odds(compute_log_density, angle, *lax.stop_gradient(ends))

    return _attach_odds_jvp(compute_odds, jnp.sqrt(squares), concentration)


def _try_log_concave(seeds: Array, *inputs: Array, profile: Profile, is_integer: bool) -> Array:
    """The envelope is flat up to a width on each side, and then follows the chord from the mode.

    For integers it is wider by ½, which covers the steps that rounding creates.
    """
    left, left_decay, right, right_decay, *parameters = inputs
    left_mass = jnp.exp(-left_decay) * left / left_decay
    right_mass = jnp.exp(-right_decay) * right / right_decay
    low, high = -left - 0.5 * is_integer, right + 0.5 * is_integer
    offset = low - left_mass + draw_uniform(seeds) * (high - low + left_mass + right_mass)
    is_left, is_in_tail = offset < low, (offset < low) | (offset > high)
    width, decay = jnp.where(is_left, -left, right), jnp.where(is_left, left_decay, right_decay)
    depth = draw_exponential(seeds, 1)
    offset = jnp.where(is_in_tail, jnp.where(is_left, low, high) + depth * width / decay, offset)
    offset = jnp.round(offset) if is_integer else offset
    log_acceptance = profile(offset, *parameters) + jnp.where(is_in_tail, decay + depth, 0.0)
    return jnp.where(draw_uniform(seeds, 2) < jnp.exp(log_acceptance), offset, jnp.nan)


def _find_width(profile: Profile, parameters: Sequence[Array], sign: int, decay: float) -> Array:
    return find_decay_distance(lambda d: profile(sign * d, *parameters), decay, parameters[0])


def _draw_offsets(
    seeds: Array, profile: Profile, parameters: Sequence[Array], is_integer: bool
) -> Array:
    frozen, envelope = jnp.broadcast_arrays(*lax.stop_gradient(parameters)), []
    for sign in (-1, 1):
        width = _find_width(profile, frozen, sign, 1.0)
        width = jnp.ceil(width) if is_integer else width
        envelope += [width, -profile(sign * width, *frozen)]
    attempt = functools.partial(_try_log_concave, profile=profile, is_integer=is_integer)
    return draw_until_accepted(attempt, seeds, *envelope, *frozen)


def draw_log_concave(seeds: Array, profile: Profile, *parameters: Array) -> Array:
    """Offsets from the mode of any log-concave distribution on the real line."""

    def compute_odds(offset: Array, *parameters: Array) -> Array:
        frozen = lax.stop_gradient(parameters)
        low, high = (s * _find_width(profile, frozen, s, _NEGLIGIBLE_DECAY) for s in (-1, 1))
        return compute_log_odds(lambda d: profile(d, *parameters), offset, low, high)

    draws = _draw_offsets(seeds, profile, parameters, is_integer=False)
    return _attach_odds_jvp(compute_odds, draws, *parameters)


def draw_log_concave_integer(seeds: Array, profile: Profile, *parameters: Array) -> Array:
    """Offsets from the mode of any log-concave distribution on the integers."""
    return _draw_offsets(seeds, profile, parameters, is_integer=True)


def draw_categorical(seeds: Array, probs: Array) -> Array:
    """By inversion, which needs no array of size draws × categories."""

    def invert_cdf(probs: Array, u: Array) -> Array:
        cumulative = jnp.cumsum(probs)
        method = "compare_all" if len(probs) <= 16 else "scan"
        return jnp.searchsorted(cumulative, u * cumulative[-1], side="right", method=method)

    return broadcast_map(invert_cdf, (probs, draw_uniform(seeds)), (1, 0))


def _draw_by_inversion(seeds: Array, mass: Array, ratio: Callable[[int], Array]) -> Array:
    """From the `mass` at 0, and the `ratio` of the mass at k to that at k − 1."""
    # The margin keeps a uniform draw below a total mass that was rounded down.
    remaining, count = draw_uniform(seeds) * (1 - 2.0**-48), jnp.zeros(seeds.shape)
    for k in range(1, _INVERSION_TERM_COUNT):
        remaining -= mass
        count += remaining > 0
        mass *= ratio(k)
    return count


def _propose_count(seeds: Array, a: Array, b: Array, center: Array) -> tuple[Array, Array]:
    """A count from Hörmann's transformed envelope (1993), and a uniform height under it."""
    u = draw_uniform(seeds, 1) - 0.5
    inverse = 1 / (0.5 - jnp.abs(u))
    k = jnp.floor((2 * a * inverse + b) * u + center)
    return k, draw_uniform(seeds, 2) / (a * inverse**2 + b)


def _draw_counts(
    seeds: Array, mean: Array, by_inversion: Callable[[], Array], by_rejection: Callable[[], Array]
) -> Array:
    draws = compute_if_any(mean < _MAX_INVERSION_MEAN, by_inversion, jnp.zeros(seeds.shape))
    return compute_if_any(mean >= _MAX_INVERSION_MEAN, by_rejection, draws)


def _try_poisson(seeds: Array, rate: Array) -> Array:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    k, height = _propose_count(seeds, -0.059 + 0.02483 * b, b, rate + 0.43)
    mass = jnp.exp(compute_log_gamma_kernel(k + 1, rate, is_integer=True)) / rate
    return jnp.where((k >= 0) & (height * (1.1239 + 1.1328 / (b - 3.4)) <= mass), k, jnp.nan)


def _draw_poisson_chunk(seeds: Array, rate: Array) -> Array:
    # Draws that do not use rejection get a rate at which it accepts quickly.
    safe = jnp.where((rate >= _MAX_INVERSION_MEAN) & (rate < _MAX_RATE), rate, 1e4)
    return _draw_counts(
        seeds,
        rate,
        lambda: _draw_by_inversion(seeds, jnp.exp(-rate), lambda k: rate * (1 / k)),
        lambda: jnp.where(rate < _MAX_RATE, draw_until_accepted(_try_poisson, seeds, safe), rate),
    )


def draw_poisson(seeds: Array, rate: Array) -> Array:
    return draw_batch(_draw_poisson_chunk, seeds, rate)


def _compute_binomial_kernel(n: Array, p: Array, k: Array) -> Array:
    """The log-probability of k, up to a term that does not depend on k."""
    return compute_log_beta_kernel(k + 1, n - k + 1, p, 1 - p, is_integer=True)


def _try_binomial(seeds: Array, n: Array, p: Array, at_mode: Array) -> Array:
    scale = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * scale
    k, height = _propose_count(seeds, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5)
    mass = jnp.exp(_compute_binomial_kernel(n, p, k) - at_mode)
    return jnp.where((k >= 0) & (k <= n) & (height * (2.83 + 5.1 / b) * scale <= mass), k, jnp.nan)


def _draw_binomial_chunk(seeds: Array, n: Array, p: Array) -> Array:
    odds = p / (1 - p)

    def draw_by_inversion() -> Array:
        mass = jnp.exp(n * log1p(-p))
        return _draw_by_inversion(seeds, mass, lambda k: (n - (k - 1)) * odds * (1 / k))

    def draw_by_rejection() -> Array:
        is_unused = n * p < _MAX_INVERSION_MEAN
        safe_n, safe_p = jnp.where(is_unused, 1e5, n), jnp.where(is_unused, 0.5, p)
        at_mode = _compute_binomial_kernel(safe_n, safe_p, jnp.floor((safe_n + 1) * safe_p))
        return draw_until_accepted(_try_binomial, seeds, safe_n, safe_p, at_mode)

    return _draw_counts(seeds, n * p, draw_by_inversion, draw_by_rejection)


def draw_binomial(seeds: Array, n: Array, probs: Array, complement: Array) -> Array:
    """`complement` is 1 − `probs`, to full relative accuracy."""
    draws = draw_batch(_draw_binomial_chunk, seeds, n, jnp.minimum(probs, complement))
    return jnp.where(probs > complement, n - draws, draws)


def draw_multinomial(seeds: Array, n: Array, probs: Array) -> Array:
    """Each class's count is a binomial draw from the trials that the earlier classes left."""
    probs = jnp.moveaxis(probs, -1, 0)
    later = jnp.concatenate([lax.cumsum(probs, 0, reverse=True)[1:], jnp.zeros_like(probs[:1])])

    def draw_class(remaining: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        index, prob, rest = row
        total = jnp.where(prob + rest > 0, prob + rest, 1.0)
        count = draw_binomial(draw_bits(seeds, index), remaining, prob / total, rest / total)
        return remaining - count, count

    trials, rows = jnp.broadcast_to(n.astype(float), seeds.shape), jnp.arange(len(probs))
    return jnp.moveaxis(lax.scan(draw_class, trials, (rows, probs, later))[1], 0, -1)
