"""Links from a mean to a linear predictor, and the analysis that finds a family's canonical one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from ...backend.host import evaluate_on_host
from ...backend.primitives import substitute_primitives
from ...backend.trees import Tree
from ...core.bound_family import BoundFamily, create_example_family
from ...core.inspection import find_statistic_leaves
from ...core.parameterization import NaturalParameterization
from ...core.spec import ETA, FamilySpec, get_argument_names
from ...inputs.messages import describe_given
from ...numerics.elementary import ALL_KERNELS, SIGMOIDS, logistic_p
from ...numerics.special import log1mexp, logit
from ...numerics.tail_probabilities import compute_normal_tails
from .data import TRIALS

ScalarFunction = Callable[[Array], Array]

# Beyond this, a cloglog probability is 1. Two derivatives of its log-odds are still finite here.
_MAX_CLOGLOG = 300.0
# Below this, the log-odds of a cloglog probability equal its predictor to rounding.
_MIN_CLOGLOG = -40
# Two quantities that are computed from A are taken to be equal within this relative error.
_PROBE_TOLERANCE = 1e-11
# An arbitrary value at which a constant is tested for being a dispersion.
_PROBE_DISPERSION = 0.37
# An example of η or of a mean that is below this counts as 0, where some links are singular.
MIN_EXAMPLE = 1e-9


@dataclasses.dataclass(frozen=True)
class Link:
    """A monotone map from the mean to the linear predictor. Give either direction, or both.

    A direction that is omitted is found by a root finder for each observation, which is slower.

    >>> import jax, expfam_jax as ef
    >>> softplus = ef.Link(inverse=jax.nn.softplus, name="softplus")

    Args:
        forward: a JAX function from one scalar mean to its predictor.
        inverse: a JAX function from one scalar predictor to its mean.
        name: the name in printed results.
        log_odds: the logit of `inverse`, which keeps the digits of a probability near 1.
    """

    forward: ScalarFunction | None = None
    inverse: ScalarFunction | None = None
    name: str = "custom"
    log_odds: ScalarFunction | None = None

    def __post_init__(self) -> None:
        if not (callable(self.forward) or callable(self.inverse)):
            raise TypeError("A Link needs a function as `forward`, as `inverse`, or as both.")

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """The named links are pickled by name."""
        if LINKS.get(self.name) is self:
            return read_link, (self.name,)
        return super().__reduce_ex__(protocol)


def _compute_cloglog_odds(z: Array) -> Array:
    hazard, is_small = jnp.exp(jnp.minimum(z, _MAX_CLOGLOG)), z < _MIN_CLOGLOG
    return jnp.where(is_small, z, hazard + log1mexp(-jnp.where(is_small, 1.0, hazard)))


IDENTITY = Link(lambda mean: mean, lambda z: z, "identity")
LOG = Link(jnp.log, jnp.exp, "log")
LOGIT = Link(logit, logistic_p.bind, "logit", lambda z: z)
_PROBIT = Link(
    ndtri,
    lambda z: compute_normal_tails(z).cdf,
    "probit",
    lambda z: jnp.subtract(*compute_normal_tails(z).logs),
)
_CLOGLOG = Link(
    lambda mean: jnp.log(-jnp.log1p(-mean)),
    lambda z: -jnp.expm1(-jnp.exp(jnp.minimum(z, _MAX_CLOGLOG))),
    "cloglog",
    _compute_cloglog_odds,
)
_INVERSE = Link(jnp.reciprocal, jnp.reciprocal, "inverse")
INVERSE_SQUARE = Link(lambda mean: mean**-2, lambda z: 1 / jnp.sqrt(z), "inverse_square")
_SQRT = Link(jnp.sqrt, lambda z: jnp.where(z > 0, z, jnp.nan) ** 2, "sqrt")
LINKS = {
    link.name: link
    for link in (IDENTITY, LOG, LOGIT, _PROBIT, _CLOGLOG, _INVERSE, INVERSE_SQUARE, _SQRT)
}
_CANONICAL_LINKS = (IDENTITY, LOG, LOGIT, _INVERSE, INVERSE_SQUARE)


def read_link(link: object) -> Link | None:
    """The result is None if the predictor is the family's η."""
    if link is None or isinstance(link, Link):
        return link
    if callable(link):
        return next((named for named in LINKS.values() if named.forward is link), Link(link))
    if not isinstance(link, str) or link not in (*LINKS, "canonical"):
        raise ValueError(
            f"link must be one of {', '.join(LINKS)} or canonical, a function from the mean to "
            f"the predictor, or an ef.Link, but is {link!r}."
        )
    return LINKS.get(link)


def apply_link(function: ScalarFunction | None, x: Array) -> Array:
    """One direction of a link at `x`, with this package's faster elementary functions."""
    assert function is not None
    try:
        return jnp.asarray(substitute_primitives(function, x, ALL_KERNELS | SIGMOIDS)[0], float)
    except jax.errors.TracerArrayConversionError:
        raise TypeError("A link must be written with jax.numpy, and not with NumPy.") from None


class MeanStructure(NamedTuple):
    """How a family's mean depends on its η.

    A family with a dispersion has T = (x, other), and scaling its η keeps its mean. Or T is x,
    and the dispersion is a constant φ with A(η; φ) = A(φη; 1)/φ.
    """

    canonical_link: Link | None = None  # η is `slope` times this function of the mean.
    slope: float = 1.0
    has_exact_start: bool = False  # Whether the `start` hint inverts ∇A.
    dispersion_name: str = ""  # The parameter that determines the other part of η, or is φ.
    mean_index: int = 0  # The index of x in T.
    unit_natural: float = 0.0  # The other part of η, at a dispersion of 1.


def get_example_natural(family: BoundFamily) -> Tree:
    """An η that is well inside the domain."""
    if family.spec.has_named_parameters:
        return family.to_natural(family.get_example_values())
    parameterization = NaturalParameterization(family)
    eta = parameterization.to_values(parameterization.get_origin())[ETA]
    if (
        family.spec.has_numerical_log_partition
        or not isinstance(eta, Array)
        or eta.ndim
        or find_statistic_leaves(family).identity is None
    ):
        return eta
    # A formula such as 1/η² is convex on both sides of its pole, but has valid means on only one.
    mean, support = jax.grad(family.compute_log_partition)(eta), family.support
    return jnp.where((mean < support.low) | (mean > support.high), -eta, eta)


class _Probes(NamedTuple):
    """Quantities at several distributions of a family."""

    eta: Tree
    mean: np.ndarray
    check: np.ndarray  # The mean at 2η; or, for a scalar η, the η that `start` gives for the mean.
    linked_means: list[np.ndarray]  # The mean under each of `_CANONICAL_LINKS`.

    def find_canonical_link(self, eta: np.ndarray) -> tuple[Link | None, float]:
        with np.errstate(all="ignore"):
            for link, values in zip(_CANONICAL_LINKS, self.linked_means, strict=True):
                slope = float(f"{eta[0] / values[0]:.13g}")
                if slope and _is_close(slope, eta / values):
                    return link, slope
        return None, 1.0


def _is_close(left: np.ndarray | float, right: np.ndarray) -> bool:
    return bool(np.allclose(left, right, _PROBE_TOLERANCE, 0))


def _evaluate_probes(spec: FamilySpec, mean_index: int | None) -> _Probes:
    """`mean_index` is None for a scalar η."""

    def evaluate_probe(u: Array) -> Tree:
        domains = spec.parameters
        fixed_params: Tree = {
            name: 1.0 if name == TRIALS else domains[name].get_probe_value(1 + u, None)
            for name in spec.constants
        }
        family = BoundFamily(spec, None, fixed_params)
        if spec.has_named_parameters:
            values = {
                name: domains[name].get_probe_value(u * (i == (mean_index or 0)), None)
                for i, name in enumerate(family.free_names)
            }
            eta = family.to_natural(values)
        else:
            eta = get_example_natural(family)
            eta = jnp.where(jnp.abs(eta) < MIN_EXAMPLE, u, eta * jnp.exp(u / 4))
        compute_mean = jax.grad(family.compute_log_partition)
        mean = compute_mean(eta)
        if mean_index is not None:
            doubled = jax.tree.map(lambda part: 2 * part, eta)
            return eta, mean[mean_index], compute_mean(doubled)[mean_index]
        if spec.start is None or not spec.has_named_parameters:
            return eta, mean, jnp.nan * eta
        return eta, mean, compute_start_natural(family, mean)

    def evaluate_all() -> _Probes:
        eta, mean, check = jax.vmap(evaluate_probe)(jnp.array([-2.3, -0.9, 0.4, 1.7]))
        linked_means = [link.forward(mean) for link in _CANONICAL_LINKS if link.forward]
        return _Probes._make([eta, mean, check, linked_means])

    return evaluate_on_host(evaluate_all)


def compute_start_natural(family: BoundFamily, mean: Array) -> Array:
    """The η that the family's `start` hint gives for `mean`."""
    start = family.call_with_constants(family.spec.start, mean)
    return family.to_natural(family.to_named_values(start))


@functools.lru_cache(256)
def analyze_mean(spec: FamilySpec, size: int | None, fixed_names: frozenset[str]) -> MeanStructure:
    """Raises for a family that cannot be a response while only `fixed_names` are fixed."""
    spec.require_exponential_family()
    shape_names = [name for name in spec.shape_parameters if name not in fixed_names]
    if shape_names and not _can_estimate_shapes(spec, shape_names):
        raise ValueError(
            f"A regression needs {spec.name}.{describe_given(shape_names)}. If the likelihood is "
            f"smooth in {' and '.join(shape_names)}, use ef.fit_regression to estimate it."
        )
    if spec.symmetry.is_shift_invariant:
        return MeanStructure()
    family, names = BoundFamily(spec, size, {}), spec.estimable_names
    free_names = [name for name in names if name not in fixed_names]
    shapes = jax.tree.leaves(family.get_natural_shapes())
    is_scalar = not any(shape.ndim for shape in shapes)
    index = find_statistic_leaves(family).identity
    if (
        is_scalar
        and len(shapes) == len(names) == 2
        and index is not None
        and names[index] in free_names
        and not spec.has_numerical_log_partition
    ):
        probes = _evaluate_probes(spec, index)
        other = probes.eta[1 - index]
        if _is_close(probes.mean, probes.check) and _is_close(other[0], other):
            link, slope = probes.find_canonical_link(probes.eta[index])
            return MeanStructure(link, slope, False, names[1 - index], index, float(other[0]))
    if not is_scalar or len(free_names) != 1 or len(shapes) != len(names):
        remedy = f" Fix all but one of {', '.join(free_names)} with given(), or use fit_regression."
        raise ValueError(
            f"{spec.name} cannot be the response of a regression by glm, which needs one scalar η, "
            f"a mean and a dispersion, or classes.{remedy * (is_scalar and len(free_names) > 1)}"
        )
    if len(names) > 1 or spec.has_numerical_log_partition or spec.static_support.ndim:
        return MeanStructure()
    probes = _evaluate_probes(spec, None)
    has_exact_start = _is_close(probes.eta, probes.check)
    dispersion_name = _find_dispersion_constant(spec) if index is not None else ""
    return MeanStructure(*probes.find_canonical_link(probes.eta), has_exact_start, dispersion_name)


def _find_dispersion_constant(spec: FamilySpec) -> str:
    """The shape parameter that scales the variance, as `MeanStructure` describes; or else ""."""

    def compare_log_partitions(name: str) -> tuple[Array, Array]:
        example = create_example_family(spec, None)
        unit, scaled = (
            example.with_spec(spec, example.fixed_params | {name: jnp.asarray(value)})
            for value in (1.0, _PROBE_DISPERSION)
        )
        eta = get_example_natural(scaled)
        expected = unit.compute_log_partition(_PROBE_DISPERSION * eta) / _PROBE_DISPERSION
        return scaled.compute_log_partition(eta), expected

    names = spec.shape_parameters if spec.shape_guess and not spec.is_transformed else ()
    for name in names:
        # A dispersion is finite, which spares the NegativeBinomial this evaluation.
        if name not in spec.infinite_shape_names and _is_close(
            *evaluate_on_host(functools.partial(compare_log_partitions, name))
        ):
            return name
    return ""


def _can_estimate_shapes(spec: FamilySpec, shape_names: list[str]) -> bool:
    """A shape parameter that T or the support depends on would change what is being modelled."""
    names = get_argument_names(spec.sufficient_statistic)
    if spec.is_transformed and not spec.inherits_search:
        return False  # The parameter belongs to the bijector.
    return bool(spec.shape_guess) and names is not None and names.isdisjoint(shape_names)
