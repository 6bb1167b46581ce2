"""The model and the data of a plot, or an error that says what to pass instead."""

from collections.abc import Callable
from typing import NamedTuple, override

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ..data.dataset import read_dataset
from ..distributions.distribution import Distribution
from ..distributions.product import DistributionLike
from ..domains.supports import Circle
from ..estimation.results import Fit, ProductFit
from ..inputs.conversion import DataLike, as_numbers
from ..inputs.dataframes import get_column_names, get_series_name
from ..models.latent.distribution import Mixture
from ..models.latent.result import MixtureFit
from ..solver.status import Status
from . import canvas
from .canvas import Quantile, Range

type Model = DistributionLike | Mixture
type FitOrModel = Fit | ProductFit | MixtureFit | Model

# Counts within this distance of their median are never outliers.
_MIN_COUNT_RADIUS = 40
UNBOUNDED = -np.inf, np.inf


def format_label_notes(label: str, weights: dict[str, float], atom_probability: float = 0) -> str:
    """`label`, followed by any point mass at 0, and each weight that is not drawn and why."""
    notes = [f"{100 * atom_probability:.3g}% at 0"] if atom_probability else []
    notes += [f"{n:,.{0 if n >= 1 else 3}f} {reason}" for reason, n in weights.items() if n]
    return f"{label} ({', '.join(notes)})" if notes else label


class Sample(NamedTuple):
    """Scalar observations in increasing order, each with a positive weight.

    Attributes:
        edges: those of data that are already binned. Each x is then the midpoint of its bin.
        conditioning: the half-open range (low, high] outside which nothing could be observed.
        atom_weight: that of the zeros, if `remove_zeros` took them out of `x`.
    """

    x: np.ndarray
    weights: np.ndarray
    name: str
    missing_weight: float
    edges: np.ndarray | None = None
    conditioning: Range = UNBOUNDED
    atom_weight: float = 0.0

    def remove_zeros(self) -> Sample:
        """A point mass has no height on the scale of a density, so a histogram omits it."""
        is_kept = self.x != 0
        if not is_kept.any():
            raise ValueError("Every observation is 0, so there is no histogram to draw.")
        atom_weight = self.weights[~is_kept].sum()
        return self._replace(
            x=self.x[is_kept], weights=self.weights[is_kept], atom_weight=atom_weight
        )

    def compute_quantiles(self, q: ArrayLike) -> np.ndarray:
        cumulative = np.cumsum(self.weights)
        return self.x[np.searchsorted(cumulative, np.asarray(q) * cumulative[-1])]

    def format_label(self, hidden_weight: float = 0, label: str = "data") -> str:
        """The legend's label, which counts what is not drawn."""
        weights = {"off the axis": hidden_weight, "missing": self.missing_weight}
        atom_probability = self.atom_weight / (self.atom_weight + self.weights.sum())
        return format_label_notes(label, weights, atom_probability)

    def wrap_angles(self, start: float) -> Sample:
        """The same angles, in the turn that begins at `start`."""
        x = start + (self.x - start) % (2 * np.pi)
        order = np.argsort(x)
        return self._replace(x=x[order], weights=self.weights[order])

    def find_range(self, *included: Range, is_discrete: bool = False) -> Range:
        """The range of the observations within their fences, or within the hull of `included`."""
        ranges = [canvas.find_fences(self.compute_quantiles), *included]
        if is_discrete:
            median = float(self.compute_quantiles(0.5))
            ranges.append((median - _MIN_COUNT_RADIUS, median + _MIN_COUNT_RADIUS))
        inside = self.x[(self.x >= np.min(ranges)) & (self.x <= np.max(ranges))]
        return inside[0], inside[-1]

    def choose_bin_count(self, window: Range) -> int:
        """Freedman and Diaconis's rule, limited to a readable number of bins."""
        count = max(self.weights.sum(), len(self.x))
        width = 2 * np.ptp(self.compute_quantiles([0.25, 0.75])) / np.cbrt(count)
        min_count = min(np.sqrt(count) + 3, 30)
        return int(np.clip((window[1] - window[0]) / width if width else 0, min_count, 100))

    def compute_histogram(self, edges: np.ndarray) -> tuple[np.ndarray, float]:
        """The weight in each bin, and the weight outside them all."""
        is_outside = (self.x < edges[0]) | (self.x > edges[-1])
        return np.histogram(self.x, edges, weights=self.weights)[0], self.weights[is_outside].sum()


def evaluate_padded(method: Callable[[np.ndarray], Array], x: ArrayLike) -> np.ndarray:
    """`method(x)` in float64, padded to one of a few lengths, since each length is compiled."""
    x = np.asarray(x, float)
    padding = max(512, 1 << (len(x) - 1).bit_length()) - len(x)
    with jax.enable_x64(True):
        values = method(np.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), mode="edge"))
        return np.asarray(values, float)[: len(x)]


class ScalarModel:
    """A distribution of real scalars on the host. Results have a last axis of one component."""

    def __init__(self, components: DistributionLike, weights: ArrayLike = (1.0,)) -> None:
        if not isinstance(components, Distribution):
            raise ValueError(
                "This plot is of one column, and a product has several. Pass one of its `factors`; "
                "or for a mixture, use ef.plot.mixture."
            )
        spec = components.family.spec
        if components.event_shape or spec.static_support.is_complex:
            raise ValueError(
                f"This plot needs real scalars, unlike {spec.name}'s observations. Fit one "
                "column, or take a marginal; or for a mixture, use ef.plot.mixture."
            )
        self.components, self.weights = components, np.asarray(weights, float)
        self._icdf: Callable[[np.ndarray], Array] = components.icdf
        self._invert_tail: Callable[[np.ndarray], Array] = components.inverse_survival
        self.is_discrete = spec.static_support.is_discrete
        self.has_atom = spec.static_support.has_atom
        self.is_circular = isinstance(spec.static_support, Circle)
        low, high = self.compute_component_quantiles([0.0, 1.0])
        self.support = low.min(), high.max()
        if np.isnan(self.support).any():
            raise ValueError("This distribution has invalid parameters. Check its fit's status.")

    @property
    def name(self) -> str:
        return self.components.family.spec.name

    def describe_parameters(self) -> str:
        """The name with three digits of each parameter, if they are all scalars."""
        params = self.components.params
        if any(map(np.ndim, jax.tree.leaves(params))):
            return self.name
        values = (f"{name}={float(v):.3g}" for name, v in params.items() if isinstance(v, Array))
        return f"{self.name}({', '.join(values)})"

    def _evaluate_components(
        self, method: Callable[[np.ndarray], Array], x: ArrayLike
    ) -> np.ndarray:
        return evaluate_padded(method, x)[:, None]

    def _list_included_ranges(self, quantile: Quantile) -> list[Range]:
        """The ranges in which an observation is drawn even if it is an outlier of the data."""
        return []

    def get_circle_start(self) -> float:
        """The angle from which quantiles are counted."""
        return self.support[0]

    def compute_quantiles(self, q: ArrayLike) -> np.ndarray:
        return evaluate_padded(self._icdf, q)

    def compute_component_quantiles(self, q: ArrayLike) -> np.ndarray:
        return self._evaluate_components(self.components.icdf, q)[:, self.weights > 0]

    def compute_densities(self, x: ArrayLike) -> np.ndarray:
        """Each component's density, times its weight."""
        logs = self._evaluate_components(self.components.log_prob, x)
        return np.exp(np.where(self.weights > 0, logs, -np.inf)) * self.weights

    def compute_masses(self, edges: np.ndarray) -> np.ndarray:
        """The same for bins of integers, whose edges lie halfway between two."""
        if np.all(np.diff(edges) == 1):
            return self.compute_densities(edges[:-1] + 0.5)
        cumulative = self._evaluate_components(self.components.cdf, edges - 0.5)
        return np.maximum(np.diff(cumulative, axis=0), 0) * self.weights

    def check_integers(self) -> None:
        """Raise if the model is discrete, and has other values."""
        levels = np.linspace(0.01, 0.99, 99)
        if self.is_discrete and np.any(self.compute_component_quantiles(levels) % 1):
            raise ValueError(f"{self.name}'s values are not integers. Plot its base family.")

    def _compute_tails(self, x: ArrayLike) -> np.ndarray:
        return np.exp(self._evaluate_components(self.components.log_survival, x)) @ self.weights

    def compute_probability(self, conditioning: Range) -> float:
        """P(low < X ≤ high)."""
        if conditioning == UNBOUNDED:
            return 1.0
        if self.is_circular:
            raise ValueError("A plot of angles takes no truncation. Leave it out of the data.")
        above_low, above_high = self._compute_tails(conditioning)
        if not above_low > above_high:
            raise ValueError(f"This {self.name} has no probability in the data's windows.")
        return above_low - above_high

    def compute_survival(self, x: ArrayLike, conditioning: Range) -> np.ndarray:
        """P(X > x), given that X lies in the half-open range `conditioning`."""
        tails = self._compute_tails(np.r_[np.clip(x, *conditioning), conditioning[1]])
        return (tails[:-1] - tails[-1]) / self.compute_probability(conditioning)

    def invert_survival(self, survival: np.ndarray, conditioning: Range) -> np.ndarray:
        """The inverse of `compute_survival`."""
        tails = survival * self.compute_probability(conditioning)
        return evaluate_padded(self._invert_tail, tails + self._compute_tails(conditioning)[1])

    def choose_window(self, sample: Sample | None, quantile: Quantile | None = None) -> Range:
        """The range to show. `quantile` is that of the components, in the units of `sample`."""
        quantile = quantile or self.compute_component_quantiles
        bulk = canvas.find_bulk(quantile)
        if sample is None:
            return bulk
        included = self._list_included_ranges(quantile)
        window = sample.find_range(*included, is_discrete=self.is_discrete)
        return canvas.extend_range(window, bulk, 0.25)


class ScalarMixture(ScalarModel):
    """A mixture of real scalars. Results have a last axis of components."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__(mixture.components, mixture.weights)
        self._icdf, self._invert_tail = mixture.icdf, mixture.inverse_survival

    @property
    @override
    def name(self) -> str:
        return f"{super().name} mixture"

    @override
    def _evaluate_components(
        self, method: Callable[[np.ndarray], Array], x: ArrayLike
    ) -> np.ndarray:
        return evaluate_padded(method, np.asarray(x, float)[:, None])

    @override
    def _list_included_ranges(self, quantile: Quantile) -> list[Range]:
        # A small component far from the others is no outlier.
        return [canvas.find_fences(quantile)]

    @override
    def get_circle_start(self) -> float:
        raise ValueError("A mixture of angles has no quantiles. Use ef.plot.mixture.")


def check_unbatched(shape: tuple[int, ...], noun: str) -> None:
    if shape:
        raise ValueError(
            f"This is a batch of shape {shape}, and a plot shows one {noun}. "
            f"Index it first, as in {noun}[{', '.join('0' * len(shape))}]."
        )


def check_drawable(status: Array, noun: str, *also_allowed: Status) -> None:
    check_unbatched(np.shape(status), noun)
    if (code := Status(int(status))) not in (Status.CONVERGED, Status.BOUNDARY, *also_allowed):
        remedy = (
            "Fit again with a larger max_steps, or with rescaled data."
            if code is Status.NOT_CONVERGED
            else "Check the data, and try a simpler model or a prior."
        )
        raise ValueError(f"This {noun} has status {code.name}, so it cannot be drawn. {remedy}")


def read_model(model: object) -> Model:
    """One distribution or mixture, which may come from a fit."""
    if isinstance(model, Fit | ProductFit | MixtureFit):
        check_drawable(model.status, "fit")
        return model.dist
    if not isinstance(model, DistributionLike | Mixture):
        raise TypeError(
            "This needs a fit or a distribution, such as ef.fit(ef.Gamma, x) or "
            f"ef.Gamma(2.0, 1.0), not a {type(model).__name__}. For a regression, use "
            "ef.plot.residuals or ef.plot.rootogram."
        )
    check_unbatched(model.batch_shape, "dist")
    return model


def read_scalar_model(model: object) -> ScalarModel:
    dist = read_model(model)
    return ScalarMixture(dist) if isinstance(dist, Mixture) else ScalarModel(dist)


def read_weights(weights: DataLike | None, x: object, count: int) -> np.ndarray:
    """`weights`, in the order of the `count` rows of x."""
    if weights is None:
        return np.ones(count)
    array = np.asarray(as_numbers(read_dataset(None, x, weights=weights).weights, "weights"), float)
    if array.shape != (count,):
        raise ValueError(f"weights must have shape ({count},), not {array.shape}.")
    if not np.all(np.isfinite(array) & (array >= 0)):
        raise ValueError("weights must be finite, and not negative.")
    return array


def read_column(x: object) -> tuple[np.ndarray, str | None]:
    """The values, and the column's name if it has one."""
    names = get_column_names(x) or [get_series_name(x)]
    values = np.asarray(as_numbers(x, "The data"), float)
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"The data must be one column, but have shape {values.shape}. Pick one.")
    return values, None if names[0] in (None, "") else str(names[0])


def check_not_empty(is_kept: np.ndarray) -> None:
    if not is_kept.any():
        raise ValueError("There is nothing to draw. Pass an observation with a positive weight.")


def read_sample(
    x: object, weights: DataLike | None, is_discrete: bool, default_name: str = "x"
) -> Sample:
    values, name = read_column(x)
    frequencies, is_missing = read_weights(weights, x, len(values)), np.isnan(values)
    is_kept = ~is_missing & (frequencies > 0)
    check_not_empty(is_kept)
    values = values[is_kept]
    if np.isinf(values).any():
        raise ValueError("The data hold an infinite value. Leave it out, or give it a weight of 0.")
    if is_discrete and (is_fractional := values != np.floor(values)).any():
        raise ValueError(
            f"This family is for integers, but the data hold {values[is_fractional][0]:g}. "
            "Round them, or use a continuous family."
        )
    order, missing_weight = np.argsort(values), frequencies[is_missing].sum()
    return Sample(values[order], frequencies[is_kept][order], name or default_name, missing_weight)


def choose_parameter(parameter: str | None, names: list[str]) -> str:
    if parameter is not None and parameter not in names:
        listed = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
        raise ValueError(f"parameter must be one of {listed}, not {parameter!r}.")
    return names[0] if parameter is None else parameter
