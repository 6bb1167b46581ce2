"""The fast path for a smooth integrand: one long panel, on a window that holds all the mass.

A search with no derivative finds the window. It starts from the whole interval, or from a scan of
every order of magnitude if an end is infinite, and trims the ends that have no mass.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from ...backend.branches import run_fallback, unvmap_any
from ...backend.platforms import get_tuning, prevent_recompute
from ...backend.precision import EPSILON
from ...backend.reductions import is_true_for_all
from ...backend.trees import Tree, fill_nan_unless, select_tree
from ..quadrature import LogDensity
from . import totals
from .panels import (
    NEGLIGIBLE_DECAY,
    TOLERANCE,
    LobattoRule,
    detect_unresolved_modes,
    estimate_error,
)
from .totals import PureIntegrand, Term, Total

_NODE_COUNT = 96
_RULE = LobattoRule(_NODE_COUNT)
# The rule's diagnostics, followed by the weights of the first two moments of its variable v.
_COLUMNS = np.column_stack([_RULE.diagnostics, *(_RULE.nodes**k * _RULE.weights for k in (1, 2))])
_INDICES = np.arange(_NODE_COUNT, dtype=np.int32)
# The rounding error of x may be at most this fraction of the window's length.
_MAX_NODE_ERROR = 1e-10
# An inaccurate panel is worth trimming if its mass spans less than this fraction of its nodes.
_MAX_TRIMMED_FRACTION = 0.75
# Mass on fewer nodes than the first number may have a second mode beside it, so a window keeps
# the second number of nodes on each side.
_MIN_RESOLVED_COUNT, _UNRESOLVED_MARGIN = 12, 4
# A trimmed window is probed for a spike at these values of v, and at these distances beyond each
# end, in units of its length.
_PROBE_NODES, _PROBE_DISTANCES = (np.arange(192) + 0.5) / 192, np.arange(32) / 32
_TO_PROBES = (legendre.legvander(2 * _PROBE_NODES - 1, _NODE_COUNT - 1) @ _RULE.to_legendre).T
# A spike makes a height differ from the interpolant by the first number, plus the second number
# times the last Legendre coefficients.
_MIN_SPIKE_HEIGHT, _INTERPOLATION_ERROR_FACTOR = 1e-11, 100
# Beyond the window, a spike makes the log-value increase by this much between adjacent probes.
_MIN_SPIKE_INCREASE = 0.1
# A scan reaches magnitudes from 1e-100 to 1e100. It is densest where |log x| is below the second.
_MAX_SCAN_EXPONENT, _DENSE_SCAN_EXPONENT = 230.0, 2.5
# Where the lower end has no mass, the grading may be this fraction of log(high/low), but at most
# the second number below it. That leaves more nodes for the upper end.
_MIN_GRADING_FRACTION, _MAX_GRADING_DEFICIT = 0.7, 20.0


def _build_scan(is_positive: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes, the logs of their weights, and their spacings in log |x|.

    The first and the last node stand for the bounds.
    """
    count = _NODE_COUNT - 2 if is_positive else _NODE_COUNT // 2 - 1
    w = np.linspace(-1, 1, count) * (1 - _DENSE_SCAN_EXPONENT / _MAX_SCAN_EXPONENT)
    exponents = 2 * _DENSE_SCAN_EXPONENT * w / (1 - w**2)
    nodes, logs = np.exp(exponents), exponents + np.log(np.gradient(exponents))
    spacings = np.diff(exponents)
    if not is_positive:
        nodes, logs = np.append(-nodes[::-1], nodes), np.append(logs[::-1], logs)
        spacings = np.concatenate([spacings, spacings[:1], spacings])
    logs = np.pad(logs, 1, constant_values=-np.inf)
    return np.pad(nodes, 1, "edge"), logs, np.pad(spacings, 1, "edge")


class _Window(NamedTuple):
    low: Array
    high: Array
    grading: Array  # Near log(high/low), it resolves a singularity at 0 as a rule in log x would.
    is_scan: Array  # Whether the nodes of the scan replace those of the panel.
    fractions: Array  # `_compute_fraction` at each node.


def _compute_fraction(v: Array | np.ndarray, grading: Array) -> Array:
    """The fraction of a window's length at which the node v of a rule on [0, 1] lies."""
    return v * jnp.exp(grading * (v - 1))


class _Panel(NamedTuple):
    heights: Array  # The integrand in v, for a window of length 1, in units of exp(shift).
    shift: Array
    reference: Array  # A value of v within the mass.
    is_accurate: Array


class _SearchState(NamedTuple):
    window: _Window
    panel: _Panel
    is_running: Array
    pass_count: Array | int


def _measure_panel(window: _Window, values: Array) -> _Panel:
    """Exponentiate the log-`values`, and check that the rule resolves them."""
    maximum = values.max()
    heights = prevent_recompute(jnp.exp(values - maximum) * (1 + window.grading * _RULE.nodes))
    diagnostics, moments = jnp.split(jnp.abs(heights @ _COLUMNS), [-2])
    has_small_error = estimate_error(diagnostics)[1] <= TOLERANCE * diagnostics[-1]
    # A large second difference could hide a peak between two nodes. It is infinite beside a zero.
    curvatures = 2 * values[1:-1] - values[2:] - values[:-2]
    ceiling = jnp.where(curvatures > 4, values[1:-1] + curvatures, -jnp.inf).max()
    is_smooth = ceiling <= maximum - NEGLIGIBLE_DECAY
    low, high = window.low, window.high
    is_resolved = EPSILON * jnp.maximum(abs(low), abs(high)) < _MAX_NODE_ERROR * (high - low)
    is_accurate = prevent_recompute(has_small_error & is_smooth & is_resolved & ~window.is_scan)
    # The mean itself is the centre of a symmetric integrand, where T may be singular.
    return _Panel(heights, maximum, moments[1] / moments[0], is_accurate)


def _find_span(values: Array, spacings: Array) -> tuple[Array, Array]:
    """The indices of the two nodes that enclose the mass. They may lie outside the array.

    A local maximum counts however low it is, since it may lie beside a narrow peak or a pole.
    """
    maximum = jnp.where(values < jnp.inf, values, -jnp.inf).max()
    before, after = jnp.append(values[0], values[:-1]), jnp.append(values[1:], values[-1])
    is_peak = (values >= jnp.maximum(before, after)) & (values > jnp.minimum(before, after))
    has_mass = ~(values < maximum - NEGLIGIBLE_DECAY)
    margin = jnp.where(has_mass.sum(dtype=np.int32) < _MIN_RESOLVED_COUNT, _UNRESOLVED_MARGIN, 1)
    margins = jnp.where(is_peak | has_mass, margin, 1)
    is_kept = is_peak | has_mass | detect_unresolved_modes(values, maximum, spacings)
    first = jnp.where(is_kept, _INDICES - margins, _NODE_COUNT).min()
    return first, jnp.where(is_kept, _INDICES + margins, 0).max()


def _trim_window(
    old: _Window, x: Array, values: Array, bound: Array, is_positive: bool
) -> tuple[_Window, Array]:
    """The next window, and whether it is worth a pass. `bound` is the integral's lower bound."""
    spacings = jnp.where(old.is_scan, _build_scan(is_positive)[2], np.diff(_RULE.nodes))
    first, last = _find_span(values, spacings)
    # An integrand may be smooth at 0, so a panel tries that end before a scan trims it.
    keeps_low = (first <= 0) | (old.low == 0) & (old.high == jnp.inf)
    low = jnp.where(keeps_low, old.low, jnp.take(x, first, mode="clip"))
    high = jnp.where(last >= len(x) - 1, old.high, jnp.take(x, last, mode="clip"))
    has_shrunk = ~old.is_scan & (last - first < _MAX_TRIMMED_FRACTION * len(x))
    has_changed = has_shrunk | old.is_scan & (jnp.isinf(old.high - old.low) | (low > 0))
    grading, needs_scan = old.grading, jnp.array(False)
    if is_positive:
        log_ratio = jnp.where(low > 0, jnp.log(high / low), 0.0)
        reduced = jnp.maximum(_MIN_GRADING_FRACTION * log_ratio, log_ratio - _MAX_GRADING_DEFICIT)
        grading = jnp.where(low == bound, log_ratio - jnp.log1p(log_ratio), reduced)
        needs_scan = (low == 0) & ~old.is_scan & ~has_shrunk
        has_changed |= needs_scan | (old.grading == 0) & (grading > 0)
    window = _Window(low, high, grading, needs_scan, _compute_fraction(_RULE.nodes, grading))
    return window, has_changed & jnp.isfinite(high - low)


def _search_window(
    log_density: LogDensity, low: Array, high: Array, is_positive: bool
) -> _SearchState:
    """Try windows until a panel is accurate, or until trimming cannot help."""
    scan_nodes, scan_logs, _ = _build_scan(is_positive)

    def run_pass(state: _SearchState) -> _SearchState:
        window = state.window
        x = window.low + (window.high - window.low) * window.fractions
        x = jnp.where(window.is_scan, jnp.clip(scan_nodes, window.low, window.high), x)
        values = jax.vmap(log_density)(x) + window.grading * (_RULE.nodes - 1)
        panel = _measure_panel(window, values)

        def choose_window() -> tuple[_Window, Array]:
            # Far from the mass, terms that overflow with opposite signs give NaN.
            logs = values + scan_logs
            logs = jnp.where((x == scan_nodes) & ~jnp.isnan(logs), logs, -jnp.inf)
            logs = jnp.where(window.is_scan, logs, values)
            trimmed, has_changed = _trim_window(window, x, logs, low, is_positive)
            # An element that has finished repeats its last pass, so its results need no select.
            is_running = prevent_recompute(has_changed & ~panel.is_accurate)
            return select_tree(is_running, trimmed, window), is_running

        next_window, is_running = lax.cond(
            unvmap_any(~panel.is_accurate), choose_window, lambda: (window, jnp.array(False))
        )
        return _SearchState(next_window, panel, is_running, state.pass_count + 1)

    zero = jnp.zeros(())
    window = _Window(low, high, zero, jnp.isinf(high - low), jnp.asarray(_RULE.nodes))
    placeholder = _Panel(window.fractions, zero, zero, jnp.array(False))
    initial = _SearchState(window, placeholder, jnp.array(True), 0)
    if (max_count := get_tuning().window_passes) == 1:
        return run_pass(initial)._replace(window=window)
    return lax.while_loop(
        lambda state: unvmap_any(state.is_running) & (state.pass_count < max_count),
        run_pass,
        initial,
    )


def _find_spike(log_density: LogDensity, search: _SearchState, low: Array, high: Array) -> Array:
    """An x at which a probe contradicts the panel, or +inf if there is none."""
    window, panel = search.window, search.panel
    length, grading = window.high - window.low, window.grading
    inner = window.low + length * _compute_fraction(_PROBE_NODES, grading)
    distances = length * _PROBE_DISTANCES
    x = jnp.concatenate([inner, window.low - distances, window.high + distances])
    values = jnp.where(
        (x > low) & (x < high), jax.vmap(log_density)(jnp.clip(x, low, high)), -jnp.inf
    )
    logs = values[: len(inner)] + grading * (_PROBE_NODES - 1) - panel.shift
    residuals = jnp.exp(logs) * (1 + grading * _PROBE_NODES) - panel.heights @ _TO_PROBES
    last_coefficients = jnp.abs(panel.heights @ _RULE.diagnostics[:, :2]).sum()
    tolerance = _MIN_SPIKE_HEIGHT + _INTERPOLATION_ERROR_FACTOR * last_coefficients
    # An inaccurate panel may have a node on a spike, which the fallback must not lose.
    tolerance = jnp.where(panel.is_accurate, tolerance, 0.0)
    outer_values = values[len(inner) :].reshape(2, -1)
    increases = jnp.diff(outer_values, prepend=outer_values[:, :1])
    excesses = jnp.append(jnp.abs(residuals) - tolerance, increases - _MIN_SPIKE_INCREASE)
    excesses = jnp.where(excesses > 0, excesses, 0.0)
    return jnp.where((excesses > 0) & (excesses == excesses.max()), x, jnp.inf).min()


def integrate_single_panel(
    pure: PureIntegrand,
    captured: Tree,
    low: Array,
    high: Array,
    is_positive: bool,
    fallback: Callable[[Array | None], Total],
) -> Total:
    """∫ exp f from `low` to `high`. `fallback` runs only if some element's panel is inaccurate.

    `is_positive` says that the support has no negative x, and so that f may be singular at 0.
    `fallback` receives the result of `_find_spike`, on a platform that trims windows.
    """
    frozen, bounds = lax.stop_gradient((captured, (low, high)))

    def log_density(x: Array) -> Array:
        return pure(frozen, x).log_value

    search, spike = _search_window(log_density, *bounds, is_positive), None
    window, panel = search.window, search.panel
    is_accurate = panel.is_accurate
    if get_tuning().window_passes > 1:
        # On the steep side of an unresolved mode, a split would cost the fallback many panels.
        mass_count = (panel.heights > np.exp(-NEGLIGIBLE_DECAY)).sum(dtype=np.int32)
        is_trimmed = (window.low > low) | (window.high < high)
        needs_probes = is_trimmed & (mass_count >= _MIN_RESOLVED_COUNT)
        spike = lax.cond(
            unvmap_any(needs_probes),
            lambda: jnp.where(needs_probes, _find_spike(log_density, search, *bounds), jnp.inf),
            lambda: jnp.full((), jnp.inf, float),
        )
        is_accurate &= spike == jnp.inf
    # An end that was not trimmed keeps the derivative of its bound.
    start = jnp.where(window.low == low, low, window.low)
    end = jnp.where(window.high == high, high, window.high)

    def evaluate_term(parameters: Tree, fraction: Array) -> Term:
        captured, (start, end) = parameters
        term = pure(captured, start + (end - start) * fraction)
        return term._replace(log_value=term.log_value + jnp.log(end - start))

    def sum_panel(parameters: Tree, search: _SearchState) -> Tree:
        window, panel = search.window, search.panel
        masses = jnp.where(panel.is_accurate, panel.heights * _RULE.weights, 0.0)
        reference = _compute_fraction(panel.reference, window.grading)
        center = jnp.where(panel.is_accurate, evaluate_term(parameters, reference).log_value, 0.0)
        return center, summand(parameters, window.fractions, masses, reference)

    summand = totals.create_summand(evaluate_term)
    center, sums = totals.call_in_forward_mode(sum_panel, (captured, (start, end)), search)
    total = totals.finalize_total(center, panel.shift + jnp.log(window.high - window.low), sums)
    # A failed search leaves NaN parameters, for which the fallback would also give NaN.
    is_defined = is_true_for_all(lambda leaf: ~jnp.isnan(leaf), (captured, low, high))
    total = total._replace(log_value=fill_nan_unless(is_defined, total.log_value))
    return run_fallback(~is_accurate & is_defined, lambda: fallback(spike), total)
