"""Integration in Gauss-Lobatto panels, as many as accuracy requires."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from ...backend.platforms import prevent_recompute
from ...backend.precision import EPSILON
from ...backend.trees import Tree, select_tree
from ..elementary import LOG_ZERO, TINY
from ..quadrature import MAX_EXPONENT
from ..roots import Bracket, refine_root
from . import totals
from .totals import Summand

# From u to the log-value, the size of its terms, the error in u that rounding x may cause, and a
# vector of increasing coordinates for `detect_unresolved_modes`.
type Profile = Callable[[Array], tuple[Array, Array, Array, Array]]

# Log-values this far below the maximum carry negligible mass.
NEGLIGIBLE_DECAY = 44.0
# The relative error of a panel, and the error of panels that cannot be refined that gives NaN.
TOLERANCE, _MAX_ERROR = 1e-13, 1e-4
# The nodes of a shorter panel are not distinct.
_MIN_LENGTH = 1e-14
_MAX_STEP_COUNT = 4096
# A mode between two nodes gives the log of the depth a second difference of 2 log 3 or more, which
# an adjacent mode may reduce.
_MAX_DEPTH_CONVEXITY = 0.7
# Beyond this depth, the terms of a polynomial would cancel completely at another mode.
_MAX_DEPTH = 1 / EPSILON
# A range with an unresolved mode is searched again if it has shrunk to this fraction of its length.
_MAX_UNRESOLVED_FRACTION = 0.9


class LobattoRule:
    """A rule that includes its ends, so that no discontinuity can fall between two panels."""

    def __init__(self, size: int) -> None:
        basis = legendre.Legendre.basis(size - 1)
        inner = np.sort(basis.deriv().roots().real)
        inner -= basis.deriv()(inner) / basis.deriv(2)(inner)
        self.roots = np.concatenate([[-1.0], inner, [1.0]])
        self.nodes = (self.roots + 1) / 2
        self.weights = 1 / (size * (size - 1) * basis(self.roots) ** 2)
        self.to_legendre = np.linalg.inv(legendre.legvander(self.roots, size - 1))
        # The columns give the last two Legendre coefficients, two in the middle, and the mean.
        rows = self.to_legendre[[-1, -2, size // 2, size // 2 - 1]]
        self.diagnostics = np.vstack([rows, self.weights]).T


_RULE = LobattoRule(32)
_SPACINGS = np.diff(_RULE.nodes)
_TO_ANTIDERIVATIVE = legendre.legint(_RULE.to_legendre, lbnd=-1).T / 2


def estimate_error(diagnostics: Array) -> tuple[Array, Array]:
    """The size of the last Legendre coefficients, and the error that their decay implies."""
    last, middle = diagnostics[0] + diagnostics[1], diagnostics[2] + diagnostics[3]
    ratio = jnp.minimum(last / (middle + TINY), 1.0)
    return last, last * ratio * jnp.sqrt(ratio)


def detect_unresolved_modes(values: Array, maximum: Array, spacings: Array) -> Array:
    """For each node, whether a mode that the nodes do not resolve may lie next to it.

    The depth is the distance of the log-`values` below `maximum`. Its log is linear in the tail of
    a polynomial, if `spacings` are in log x, and is nearly singular at each mode of similar height.
    It is convex there even if the `values` are monotonic and concave.
    """
    padded, spacings = jnp.pad(values, 1, "edge"), jnp.pad(spacings, 1, "edge")
    depths = maximum + NEGLIGIBLE_DECAY - padded
    changes, left, right = jnp.diff(jnp.log(depths)), spacings[:-1], spacings[1:]
    convexities = 2 * (changes[1:] * left - changes[:-1] * right) / (left + right)
    is_finite = jnp.minimum(padded[:-2], padded[2:]) > LOG_ZERO
    return (convexities > _MAX_DEPTH_CONVEXITY) & (depths[1:-1] < _MAX_DEPTH) & is_finite


class _Evaluation(NamedTuple):
    """A profile at the nodes of one panel. A cell is the interval between adjacent nodes."""

    nodes: Array
    values: Array
    ceilings: Array  # For each cell, an upper bound on a concave log-value.
    maximum: Array
    noise: Array  # The rounding error of the significant values.
    node_errors: Array
    coordinates: Array
    is_undefined: Array  # For each cell, whether the integrand is NaN or infinite at an end.

    def find_span(self, is_significant: Array) -> Bracket:
        first = jnp.where(is_significant, self.nodes[:-1], self.nodes[-1]).min()
        return Bracket(first, jnp.where(is_significant, self.nodes[1:], first).max())

    def compute_threshold(self) -> Array:
        return self.maximum - NEGLIGIBLE_DECAY - jnp.nan_to_num(self.noise, posinf=0.0)

    def find_unresolved_cells(self, threshold: Array) -> Array:
        """The two cells on each side of an unresolved mode, which may mask a second one."""
        maximum = threshold + NEGLIGIBLE_DECAY + 4 * self.noise
        detect_modes = functools.partial(detect_unresolved_modes, self.values, maximum)
        flags = jnp.pad(jax.vmap(detect_modes)(jnp.diff(self.coordinates.T)).any(0), 1)
        return flags[:-3] | flags[1:-2] | flags[2:-1] | flags[3:]

    def find_peak(self) -> Array:
        return jnp.where(self.values == self.maximum, self.nodes, self.nodes[0]).max()


def _evaluate_panel(profile: Profile, start: Array, length: Array) -> _Evaluation:
    nodes = start + length * _RULE.nodes
    raw, sizes, node_errors, coordinates = jax.vmap(profile)(nodes)
    values = jnp.where(raw > LOG_ZERO, jnp.minimum(raw, -LOG_ZERO), LOG_ZERO)
    left, right, maximum = values[:-1], values[1:], values.max()
    slopes = (right - left) / _SPACINGS
    from_left = left + jnp.pad(slopes[:-1], (1, 0), constant_values=jnp.inf) * _SPACINGS
    from_right = right - jnp.pad(slopes[1:], (0, 1), constant_values=-jnp.inf) * _SPACINGS
    ceilings = jnp.maximum(jnp.maximum(left, right), jnp.minimum(from_left, from_right))
    size = jnp.where(values >= maximum - NEGLIGIBLE_DECAY, sizes + jnp.abs(values), 0.0).max()
    noise, is_defined = 8 * EPSILON * size, raw < jnp.inf
    is_undefined = ~(is_defined[:-1] & is_defined[1:])
    return _Evaluation(
        nodes, values, ceilings, maximum, noise, node_errors, coordinates, is_undefined
    )


class Bulk(NamedTuple):
    start: Array
    end: Array
    peak: Array
    threshold: Array  # Lower log-values are negligible.
    is_shrinking: Array


def find_bulk(profile: Profile, window: Array) -> Bulk:
    """Shrink `window` to the range that holds all the mass."""

    def refine_window(old: Bulk) -> Bulk:
        length = old.end - old.start
        panel = _evaluate_panel(profile, old.start, length)
        threshold = panel.compute_threshold()
        is_unresolved = panel.find_unresolved_cells(threshold)
        start, end = panel.find_span((panel.ceilings >= threshold) | is_unresolved)
        fraction = jnp.where(is_unresolved.any(), _MAX_UNRESOLVED_FRACTION, 0.5)
        is_shrinking = (end - start < fraction * length) & (end - start > _MIN_LENGTH)
        return Bulk(start, end, panel.find_peak(), threshold, is_shrinking)

    start, end = window
    initial = Bulk(start, end, start, end, jnp.array(True))
    return lax.while_loop(lambda bulk: bulk.is_shrinking, refine_window, initial)


class _Panel(NamedTuple):
    """One step of `_fold_panels`. A rejected panel has no mass."""

    start: Array
    length: Array
    nodes: Array
    masses: Array  # In units of exp(shift).
    shift: Array
    rescale: Array  # The factor that converts earlier masses to those units.
    reference: Array


class MassEstimate(NamedTuple):
    shift: Array
    mass: Array  # In units of exp(shift).
    reference: Array  # A node with a high value, which is constant once there is any mass.
    threshold: Array  # Lower log-values are negligible.
    error: Array  # Of the panels that could not be refined, or NaN if the integration failed.

    def mark_failure(self, log_value: Array) -> Array:
        """`log_value`, or +inf if the integrand overflowed, or NaN if the integration failed."""
        log_value = jnp.where(self.error <= _MAX_ERROR * self.mass, log_value, jnp.nan)
        return jnp.where(self.threshold >= -LOG_ZERO / 2, jnp.inf, log_value)


class _FoldState(NamedTuple):
    start: Array
    length: Array
    end: Array
    step_count: int
    result: Tree
    estimate: MassEstimate


def _fold_panels(
    profile: Profile,
    window: Array,
    accumulate: Callable[[Tree, _Panel], Tree],
    initial: Tree,
    split: Array | float = np.inf,
) -> tuple[Tree, MassEstimate]:
    """Fold `accumulate` over panels that cover `window`, each as long as its accuracy allows.

    No panel crosses `split`, so that it is a node.
    """

    def try_panel(state: _FoldState) -> _FoldState:
        start, end, old = state.start, state.end, state.estimate
        limit = jnp.where(split - start > _MIN_LENGTH, jnp.minimum(split, end), end)
        reaches_limit = limit - start < 1.25 * state.length
        length = jnp.where(reaches_limit, limit - start, state.length)
        is_last = reaches_limit & (limit == end)
        trial = _evaluate_panel(profile, start, length)
        threshold = jnp.maximum(old.threshold, trial.compute_threshold())
        is_significant = (trial.ceilings >= threshold) & (trial.ceilings > LOG_ZERO)
        heights, shift = (
            jnp.exp(trial.values - trial.maximum),
            jnp.maximum(old.shift, trial.maximum),
        )
        unit, rescale = length * jnp.exp(trial.maximum - shift), jnp.exp(old.shift - shift)
        diagnostics = unit * jnp.abs(heights @ _RULE.diagnostics)
        (last_coefficients, error), mass = estimate_error(diagnostics), diagnostics[-1]
        jitter = unit / length * jnp.sum(jnp.abs(jnp.diff(heights)) * trial.node_errors[1:])

        cell_maxima = jnp.maximum(trial.values[:-1], trial.values[1:])
        may_hide_peak = trial.ceilings > cell_maxima + 2 + trial.noise
        is_suspect = jnp.any(is_significant & (may_hide_peak | trial.is_undefined))
        peak = jnp.exp(jnp.minimum(threshold + NEGLIGIBLE_DECAY - shift, MAX_EXPONENT))
        tolerance = TOLERANCE * jnp.maximum(rescale * old.mass, peak * length / 20)
        tolerance += trial.noise * mass
        is_unresolved = trial.find_unresolved_cells(threshold)
        first, last = trial.find_span(is_significant | is_unresolved)
        is_accurate = ((error <= tolerance) & ~is_suspect) | ~is_significant.any()
        is_converged = is_accurate | (~is_suspect & (last_coefficients < 8 * jitter))
        is_accepted = prevent_recompute(
            is_converged & ~is_unresolved.any() | (length < _MIN_LENGTH)
        )

        # A rejected panel loses its empty ends, and is halved unless they were most of it.
        retry = first, jnp.where(last - first < length / 3, last - first, (last - first) / 2)
        advance = start + length, jnp.where(is_significant[-1], 1.5 * length, jnp.inf)
        next_start, next_length = select_tree(is_accepted, advance, retry)
        end = jnp.where(is_last, jnp.where(is_accepted, next_start, last), end)
        has_mass = is_accepted & is_significant.any()
        shift, rescale, unit = select_tree(has_mass, (shift, rescale, unit), (old.shift, 1.0, 0.0))
        has_new_peak = (old.mass == 0) & (threshold > old.threshold)
        reference = jnp.where(has_new_peak, trial.find_peak(), old.reference)
        error = jnp.where(has_mass & ~is_accurate, jnp.where(is_suspect, jnp.nan, error), 0.0)
        mass, error = rescale * old.mass + has_mass * mass, rescale * old.error + error
        estimate = MassEstimate(shift, mass, reference, threshold, error)
        masses, step_count = unit * heights * _RULE.weights, state.step_count + 1
        panel = _Panel(start, length, trial.nodes, masses, shift, rescale, reference)
        result = accumulate(state.result, panel)
        return _FoldState(next_start, next_length, end, step_count, result, estimate)

    def is_running(state: _FoldState) -> Array:
        has_work = (state.start < state.end) & (state.step_count < _MAX_STEP_COUNT)
        return has_work & (state.estimate.error >= 0) & (state.estimate.threshold < -LOG_ZERO / 2)

    zero = jnp.zeros(())
    empty = MassEstimate(zero + LOG_ZERO, zero, window.mean(), zero + LOG_ZERO, zero)
    state = _FoldState(window[0], zero + jnp.inf, window[1], 0, initial, empty)
    state = lax.while_loop(is_running, try_panel, state)
    error = jnp.where(state.start >= state.end, state.estimate.error, jnp.nan)
    return state.result, state.estimate._replace(error=error)


def integrate_panels(
    create_profile: Callable[[Tree], Profile],
    summand: Summand,
    parameters: Tree,
    window: Array,
    split: Array | float = np.inf,
) -> tuple[Tree, MassEstimate]:
    """The sums of `summand` over `window`, with derivatives of any order in `parameters`."""

    def sum_panels(summand: Summand, parameters: Tree, fixed: Tree) -> tuple[Tree, MassEstimate]:
        window, split = fixed

        def add_panel(sums: Tree, panel: _Panel) -> Tree:
            terms = summand(parameters, panel.nodes, panel.masses, panel.reference)
            return jax.tree.map(lambda old, new: panel.rescale * old + new, sums, terms)

        zeros = totals.create_zero_sums(summand, parameters, _RULE.nodes)
        return _fold_panels(create_profile(parameters), window, add_panel, zeros, split)

    return totals.run_differentiable_loop(sum_panels, summand, parameters, (window, split))


def estimate_mass(profile: Profile, window: Array) -> tuple[Array, MassEstimate]:
    """The log of the mass in `window`, without derivatives."""
    estimate = _fold_panels(profile, window, lambda *_: None, None)[1]
    return estimate.mark_failure(estimate.shift + jnp.log(estimate.mass)), estimate


class PanelQuantile(NamedTuple):
    """The point that has `fraction` of a panel's mass before it."""

    start: Array
    length: Array
    heights: Array
    fraction: Array

    def compute_point(self) -> Array:
        """Invert the antiderivative of the polynomial that interpolates `heights`."""
        roots, series = _RULE.roots, self.heights @ _TO_ANTIDERIVATIVE
        cumulative = series @ legendre.legvander(roots, len(roots)).T
        target = self.fraction * (self.heights @ _RULE.weights)
        low = jnp.where(cumulative <= target, roots, -1.0).max()
        high = jnp.where(low < roots, roots, 1.0).min()

        def compute_residual(s: Array) -> Array:
            """By Clenshaw's recurrence for a Legendre series."""
            previous, total = jnp.zeros(()), series[len(roots)]
            for n in reversed(range(len(roots))):
                step = (2 * n + 1) / (n + 1) * s * total - (n + 1) / (n + 2) * previous
                previous, total = total, series[n] + step
            return total - target

        root = refine_root(compute_residual, (low + high) / 2, 5, Bracket(low, high))
        return self.start + self.length * (root + 1) / 2


def find_quantile(profile: Profile, window: Array, log_mass: Array, level: Array) -> PanelQuantile:
    """Find the panel in which the fraction `level` of the mass, exp(log_mass), is reached."""

    def check_panel(state: tuple[Array, PanelQuantile], panel: _Panel) -> Tree:
        (before, result), mass = state, panel.masses.sum() * jnp.exp(panel.shift - log_mass)
        heights = panel.masses / (_RULE.weights * panel.masses.sum())
        fraction = jnp.minimum((level - before) / mass, 1.0)
        candidate = PanelQuantile(panel.start, panel.length, heights, fraction)
        return before + mass, select_tree((before <= level) & (mass > 0), candidate, result)

    zero = jnp.zeros(())
    initial = zero, PanelQuantile(zero, zero, jnp.ones(len(_RULE.nodes)), zero)
    return _fold_panels(profile, window, check_panel, initial)[0][1]
