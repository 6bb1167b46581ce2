"""The layout of a plot: its axes and legend, the range that it shows, and its bins."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..inputs.conversion import import_optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
else:
    Artist = Axes = object

type LegendEntry = tuple[Artist, str]
type Range = tuple[float, float]
type Quantile = Callable[[ArrayLike], np.ndarray]

BAR_COLOR, BAND_COLOR, GUIDE_COLOR = "0.8", "0.88", "0.3"
# The top of the y axis, relative to the highest curve. It leaves room for the legend.
HEADROOM = 1.25
# A quantile at this level stands for the least value, even where the support is unbounded.
MIN_LEVEL = 1e-9
_MAX_POINTS = 5000
# In widths of the central 80%. A Gaussian's fences are then 7.7 standard deviations out.
_FENCE_DISTANCE = 2.5
# The probability in each tail that a distribution's range leaves out.
_TAIL_PROBABILITY = 0.001


def get_axes(ax: Axes | None) -> Axes:
    """`ax`, or else the axes of a new figure."""
    if ax is None:
        return import_optional("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    if not hasattr(ax, "plot"):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def label_axes(
    ax: Axes, x_label: str, y_label: str, entries: list[LegendEntry], column_count: int = 1
) -> Axes:
    """Label the axes, and add `entries` to any legend. Text is never parsed as markup."""
    ax.set_xlabel(x_label, parse_math=False, usetex=False)
    ax.set_ylabel(y_label, parse_math=False, usetex=False)
    if (previous := ax.get_legend()) is not None:
        pairs = zip(previous.legend_handles, previous.get_texts(), strict=True)
        entries = [(artist, text.get_text()) for artist, text in pairs if artist] + entries
    unique = {(label, str(getattr(a, "get_color", str)())): a for a, label in entries}
    # The labels are set afterwards, since a legend may skip those that start with an underscore.
    legend = ax.legend(
        [*unique.values()],
        ["-"] * len(unique),
        fontsize="small",
        edgecolor="none",
        ncols=max(column_count, 1 + (len(unique) - 1) // 10),
    )
    shown: list[str] = []
    for text, (label, _) in zip(legend.get_texts(), unique, strict=True):
        # Two curves of different colours must not share a label.
        numbered = (f"{label} ({i})" for i in itertools.count(2))
        shown.append(next(c for c in itertools.chain([label], numbered) if c not in shown))
        text.set(text=shown[-1], parse_math=False, usetex=False)
    return ax


def set_integer_ticks(ax: Axes) -> None:
    ticker = import_optional("matplotlib.ticker", "plots")
    # Long numbers need more room than matplotlib allows for.
    max_count = 4 if np.abs(ax.get_xlim()).max() >= 10_000 else "auto"
    locator = ticker.MaxNLocator(max_count, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    ax.xaxis.set_major_locator(locator)


def add_halo(artist: Artist) -> None:
    """Keep a line visible over points of its own colour."""
    effects = import_optional("matplotlib.patheffects", "plots")
    artist.set_path_effects([effects.withStroke(linewidth=3, foreground="w")])


def sample_rows(count: int) -> np.ndarray:
    """The indices of the rows to draw: all, or the same random subset at every call."""
    if count <= _MAX_POINTS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, _MAX_POINTS, replace=False))


def choose_marker_area(count: int) -> float:
    return float(np.clip(400 / np.sqrt(max(count, 1)), 4, 25))


def find_fences(quantile: Quantile) -> Range:
    """The limits past which a value would squeeze the bulk into a few bins."""
    for level in (0.1, 0.01, 0.0):
        low, high = quantile([level, 1 - level])
        if np.all(high > low):
            break
    margin = _FENCE_DISTANCE * (high - low)
    return np.min(low - margin), np.max(high + margin)


def find_bulk(quantile: Quantile) -> Range:
    """All but the tails of a distribution, or of each of several."""
    low, high = find_fences(quantile)
    first, last = quantile([_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return max(low, np.min(first)), min(high, np.max(last))


def extend_range(window: Range, target: Range, max_factor: float) -> Range:
    """Move each end of `window` out to `target`, by at most `max_factor` times its width."""
    low, high = window
    step = max_factor * (high - low) if high > low else np.inf
    return np.clip(target[0], low - step, low), np.clip(target[1], high, high + step)


def needs_log_scale(quantile: Quantile) -> bool:
    """Whether positive values have so long a tail that only a logarithmic axis shows them."""
    least, median, upper = quantile([MIN_LEVEL, 0.5, 0.9])
    return bool(np.all(least > 0) and np.max(upper) > 10 * np.min(median))


def check_bins(bins: object) -> None:
    if bins is not None and not (isinstance(bins, int | np.integer) and bins > 0):
        raise ValueError(f"bins must be a positive integer, not {bins!r}.")


def create_integer_edges(window: Range, bins: int | None) -> np.ndarray:
    """Bin edges halfway between integers, with equally many integers in each bin."""
    low, high = np.floor(window[0]), np.ceil(window[1])
    width = np.ceil((high - low + 1) / (bins or 50))
    return low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)


def find_peak(x: np.ndarray, density: np.ndarray, support: Range) -> float:
    """The height to make room for. Near a boundary of the support a density may be unbounded."""
    margin = 0.015 * (x[-1] - x[0])
    is_interior = (x > support[0] + margin) & (x < support[1] - margin)
    interior, overall = (
        np.max(density, where=np.isfinite(density) & mask, initial=0)
        for mask in (is_interior, True)
    )
    return overall if overall < 1.3 * interior or not interior else interior
