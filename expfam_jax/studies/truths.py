"""What generates a study's data. `simulators.py` implements the same interface for a function."""

import abc
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, override

import jax
from jax import Array

from ..backend.batching import Shape
from ..backend.stages import Stage
from ..backend.traced_functions import get_element_types
from ..backend.trees import Tree, pytree
from ..core.spec import FamilySpec
from ..distributions.product import DistributionLike, FamilyLike, get_factors, merge_parameters
from ..estimation.fitting import fit
from ..models.latent.distribution import Mixture
from ..models.latent.fitting import fit_mixture
from ..models.markov.distribution import HiddenMarkovModel
from ..models.markov.fitting import fit_hmm
from .cramer_rao import TargetEvaluator, compute_cramer_rao_bounds
from .user_functions import CallerPrecision

_MOMENTS = ("mean", "variance", "covariance", "entropy")

# Maps one data set, and perhaps a key, to a result that `outputs.py` reads.
type EstimatorFunction = Callable[..., object]
# Maps the truth of one scenario, whose type the caller knows, to the value that is estimated.
type TargetFunction = Callable[[Any], Tree]


class Owner(NamedTuple):
    """The model that a parameter belongs to. Only parameters with equal owners are comparable."""

    spec: FamilySpec
    is_mixture: bool
    is_angle: bool  # Whether the parameter's errors are measured around a circle.

    def describe_model(self) -> str:
        return f"a {self.spec.name}{' mixture' * self.is_mixture}"


def find_owners(family: object, is_mixture: bool = False) -> dict[str, Owner]:
    """Map the name of each parameter of `family` to its owner."""
    if not isinstance(family, FamilyLike):
        return {}
    specs = [factor.spec for factor in get_factors(family)]
    parts = [
        {n: Owner(s, is_mixture, n == s.symmetry.angle) for n in (*s.domains, *s.estimable_names)}
        for s in specs
    ]
    return merge_parameters(family, parts)


class Truth(abc.ABC):
    """A pytree that holds a batch of scenarios.

    A replicate of one scenario is drawn in two steps. `reduce_replicates` draws an input for every
    scenario at once, and `build_data`, which is traced with the estimators, converts it to data.
    """

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape: ...

    @property
    def scenario_count(self) -> int:
        return math.prod(self.batch_shape)

    @abc.abstractmethod
    def flatten_scenarios(self) -> Tree:
        """Return a pytree whose leaves have one first axis of scenarios."""

    @abc.abstractmethod
    def get_scenario_type(self) -> Tree:
        """Describe one scenario, by shapes and the engine's dtypes."""

    @abc.abstractmethod
    def get_input_type(self, key_type: Tree, n: int) -> Tree:
        """Describe the input of `build_data`."""

    @abc.abstractmethod
    def count_entries(self, n: int) -> int:
        """Count the numbers in one data set, as far as that is known before it is traced."""

    @abc.abstractmethod
    def build_data(self, scenario: Tree, value: Tree, n: int, precision: CallerPrecision) -> Tree:
        """Convert an input to the data set that the estimators receive."""

    @abc.abstractmethod
    def reduce_replicates(self, reduce: Stage, keys: Array, estimator_keys: Array, n: int) -> Tree:
        """Map `reduce(scenario, input, estimator_key)`, to axes of replicates and of scenarios."""

    @abc.abstractmethod
    def create_estimator(self, scenario: Tree) -> EstimatorFunction:
        """Create the default estimator."""

    @abc.abstractmethod
    def get_parameters(self, scenario: Tree) -> OrderedDict[str, Tree]:
        """Return the values that identify a scenario, in an order that JAX preserves."""

    @abc.abstractmethod
    def provides_target(self, estimator: str, parameter: str, owner: Owner | None) -> bool:
        """Whether `get_target` gives the true value of an estimate that the user gave no target."""

    @abc.abstractmethod
    def get_target(self, scenario: Tree, name: str) -> Tree: ...

    def adapt_target(self, function: TargetFunction) -> TargetFunction:
        """Convert a user's function of the truth to a function of a scenario."""
        return function

    def get_owners(self) -> dict[str, Owner]:
        return {}

    def compute_bounds(self, evaluators: Mapping[str, TargetEvaluator | None]) -> dict[str, Tree]:
        """Compute the Cramér-Rao bounds for one observation, of the targets that have one."""
        return {}

    def drop_function(self) -> Self:
        """Omit any user's code, so that equal studies share their compiled programs."""
        return self


@pytree
class SampledTruth(Truth):
    """Observations from each of a batch of distributions, mixtures or hidden Markov models."""

    dist: DistributionLike | Mixture | HiddenMarkovModel

    def _draw_data(self, dist: Tree, key: Array, n: int) -> Tree:
        return dist.sample(key, n)

    @property
    @override
    def batch_shape(self) -> Shape:
        return self.dist.batch_shape

    @override
    def flatten_scenarios(self) -> Tree:
        count, ndim = self.scenario_count, len(self.batch_shape)
        return jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[ndim:]), self.dist[...])

    @override
    def get_scenario_type(self) -> Tree:
        return get_element_types(self.dist)

    @override
    def get_input_type(self, key_type: Tree, n: int) -> Tree:
        with jax.enable_x64(True):
            return jax.eval_shape(
                lambda d, key: self._draw_data(d, key, n), self.get_scenario_type(), key_type
            )

    @override
    def count_entries(self, n: int) -> int:
        return n * math.prod(self.dist.event_shape)

    @override
    def build_data(self, scenario: Tree, value: Tree, n: int, precision: CallerPrecision) -> Tree:
        return value

    @override
    def reduce_replicates(self, reduce: Stage, keys: Array, estimator_keys: Array, n: int) -> Tree:
        grid = self.flatten_scenarios()
        x = jax.vmap(lambda key: self._draw_data(grid, key, n))(keys)
        # With scenarios outermost, the long axis of replicates is last, where XLA vectorises.
        return jax.vmap(jax.vmap(reduce, (None, 0, 0)), (0, 2, None), 1)(grid, x, estimator_keys)

    @override
    def get_parameters(self, scenario: Tree) -> OrderedDict[str, Tree]:
        return OrderedDict(scenario.params)

    @abc.abstractmethod
    def _describe_model(self) -> str: ...

    @override
    def provides_target(self, estimator: str, parameter: str, owner: Owner | None) -> bool:
        true_owner = self.get_owners().get(parameter)
        is_comparable = owner is None or owner == true_owner or parameter in _MOMENTS
        if owner and not is_comparable and (true_owner or hasattr(self.dist, parameter)):
            raise ValueError(
                f"The estimator {estimator!r} fits {owner.describe_model()}, but the truth is "
                f"{self._describe_model()}, so their parameters named {parameter!r} are not "
                "comparable. Give each estimate its target: "
                f"targets={{{estimator!r}: {{{parameter!r}: value or function of the truth}}}}."
            )
        return True

    @override
    def get_target(self, scenario: Tree, name: str) -> Tree:
        if name in _MOMENTS and hasattr(scenario, name):
            return getattr(scenario, name)()
        if name in (params := scenario.params):
            return params[name]
        if not hasattr(scenario, name) or callable(getattr(scenario, name)):
            raise ValueError(
                f"An estimator returns {name!r}, which is not among the truth's parameters, "
                f"{', '.join(params)}. Say what it estimates: "
                f"targets={{{name!r}: value or function of the truth}}."
            )
        return getattr(scenario, name)


@pytree
class DistributionTruth(SampledTruth):
    dist: DistributionLike

    @override
    def create_estimator(self, scenario: DistributionLike) -> EstimatorFunction:
        return lambda x: fit(scenario.family, x)

    @override
    def get_owners(self) -> dict[str, Owner]:
        return find_owners(self.dist.family)

    @override
    def _describe_model(self) -> str:
        return f"a {self.dist.family!r}"

    @override
    def compute_bounds(self, evaluators: Mapping[str, TargetEvaluator | None]) -> dict[str, Tree]:
        return compute_cramer_rao_bounds(self.flatten_scenarios(), evaluators, self.get_target)


@pytree
class MixtureTruth(SampledTruth):
    dist: Mixture  # Every leaf has an axis of components.

    @override
    def create_estimator(self, scenario: Mixture) -> EstimatorFunction:
        family, count = scenario.components.family, scenario.component_count
        return lambda x, key: fit_mixture(key, family, x, count)

    @override
    def get_owners(self) -> dict[str, Owner]:
        return find_owners(self.dist.components.family, is_mixture=True)

    @override
    def _describe_model(self) -> str:
        return f"a mixture of {self.dist.components.family!r}"


@pytree
class HiddenMarkovTruth(SampledTruth):
    """A data set is one sequence."""

    dist: HiddenMarkovModel  # Every leaf has an axis of states.

    @override
    def _draw_data(self, dist: HiddenMarkovModel, key: Array, n: int) -> Tree:
        return dist.sample(key, n)[1]

    @override
    def create_estimator(self, scenario: HiddenMarkovModel) -> EstimatorFunction:
        family, count = scenario.emissions.family, scenario.state_count
        return lambda x, key: fit_hmm(key, family, x, count)

    @override
    def get_owners(self) -> dict[str, Owner]:
        return find_owners(self.dist.emissions.family, is_mixture=True)

    @override
    def _describe_model(self) -> str:
        return f"a hidden Markov model of {self.dist.emissions.family!r}"
