"""The kinds of result that an estimator may return, and how a study reads each."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array

from ..backend.reductions import is_true_for_all
from ..backend.trees import Tree
from ..bayes.base import Posterior
from ..estimation.quantities import Quantity
from ..estimation.significance import TermTests, Test
from ..inputs.labels import Names
from ..models.latent.result import MixtureFit
from ..models.markov.result import HiddenMarkovFit
from ..models.regression.base import BaseRegression
from ..models.regression.conjugate.result import LinearPosterior
from ..solver.status import is_usable_status
from .bootstrap_results import Bootstrap
from .credible_intervals import summarize_posterior
from .interval import Interval
from .matching import ComponentMatcher, StateMatcher
from .truths import Owner, find_owners

# The name of an estimate that has none of its own, as for a `Quantity`.
_VALUE = "value"
_COEFFICIENTS = "coef"
# 1 − level is rounded, so that a Monte Carlo p-value of exactly 0.1 rejects at a level of 0.9.
_ALPHA_DIGITS = 14


class TestValues(NamedTuple):
    statistic: Array
    pvalue: Array
    is_rejected: Array


class Estimates(NamedTuple):
    """What one estimator gives for one data set."""

    params: dict[str, Tree]
    intervals: dict[str, tuple[Tree, Tree]]  # For those of `params` that have one.
    tests: dict[str, TestValues]
    is_usable: Array


def qualify_name(estimator: str, name: str) -> str:
    """Return the name of a target or a test that belongs to one estimator."""
    return f"{estimator}/{name}"


def _has_no_nan(tree: Tree) -> Array:
    return is_true_for_all(lambda leaf: ~jnp.isnan(leaf), tree)


def _is_valid_pvalue(pvalue: Array) -> Array:
    # A p-value that was doubled for a two-sided test may exceed 1.
    return (pvalue >= 0) & (pvalue <= 2)


class Output:
    """One result of an estimator. The defaults describe a result with no estimates."""

    result_type: ClassVar[Any]
    matcher: ClassVar[ComponentMatcher | None] = None  # If the estimates have components.

    def __init__(self, name: str, result: Any, level: float, key: Array) -> None:
        self.name, self.result, self.level, self.key = name, result, level, key

    @classmethod
    def accepts_result(cls, result: object) -> bool:
        return isinstance(result, cls.result_type)

    def get_params(self) -> dict[str, Tree]:
        return {}

    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return {}

    def get_tests(self) -> dict[str, TestValues]:
        return {}

    def has_succeeded(self) -> Array:
        """Whether the result is usable, apart from any NaN in its estimates or p-values."""
        return jnp.asarray(True)

    def get_owners(self) -> dict[str, Owner]:
        return {}

    def get_labels(self) -> dict[str, Tree]:
        """For the estimates that have any, the `Names` along each array's last axis."""
        return {}

    def get_test_labels(self) -> dict[str, Names]:
        return {}

    def read_estimates(self) -> Estimates:
        params, tests = jax.tree.map(jnp.asarray, self.get_params()), self.get_tests()
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise ValueError(
                f"The estimator {self.name!r} returns complex numbers. Return their real and "
                "imaginary parts, and pass targets for them."
            )
        pvalues = [test.pvalue for test in tests.values()]
        is_defined = _has_no_nan(params) & is_true_for_all(_is_valid_pvalue, pvalues)
        return Estimates(params, self.compute_intervals(), tests, self.has_succeeded() & is_defined)


class _ModelOutput(Output):
    """A result with `params`, `confint` and `status`."""

    @override
    def get_params(self) -> dict[str, Tree]:
        return self.result.params

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return self.result.confint(self.level)

    @override
    def has_succeeded(self) -> Array:
        return jnp.all(is_usable_status(self.result.status))

    @override
    def get_owners(self) -> dict[str, Owner]:
        return find_owners(getattr(self.result, "family", None), self.matcher is not None)


class _FitOutput(_ModelOutput):
    @classmethod
    @override
    def accepts_result(cls, result: object) -> bool:
        return hasattr(result, "confint")


class _MixtureOutput(_ModelOutput):
    result_type, matcher = MixtureFit, ComponentMatcher()


class _HiddenMarkovOutput(_ModelOutput):
    result_type, matcher = HiddenMarkovFit, StateMatcher()


class _QuantityOutput(_ModelOutput):
    result_type = Quantity

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return self.result._compute_named_intervals(self.level)


class _RegressionOutput(_ModelOutput):
    result_type: ClassVar[type] = BaseRegression

    @override
    def get_params(self) -> dict[str, Tree]:
        return {_COEFFICIENTS: self.result.coef}

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        ends = self.result._compute_ends(self.level, self.result._interval_method)
        low, high = map(self.result._arrange_coefficients, ends)
        return {_COEFFICIENTS: (low, high)}

    @override
    def get_labels(self) -> dict[str, Tree]:
        names = self.result.names
        labels = jax.tree.map(Names, names, is_leaf=lambda node: isinstance(node, tuple))
        return {_COEFFICIENTS: labels}


class _LinearPosteriorOutput(_RegressionOutput):
    result_type = LinearPosterior

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return {_COEFFICIENTS: self.result.credible_interval(self.level)}


class _BootstrapOutput(Output):
    result_type = Bootstrap

    def _name_values(self, values: Tree) -> dict[str, Tree]:
        return dict(values) if isinstance(self.result.value, Mapping) else {_VALUE: values}

    @override
    def get_params(self) -> dict[str, Tree]:
        return self._name_values(self.result.value)

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        low, high = map(self._name_values, self.result._compute_decoded_ends(self.level, "bca"))
        return {name: (low[name], high[name]) for name in low}

    @override
    def has_succeeded(self) -> Array:
        return jnp.all(is_usable_status(self.result.fit.status))

    @override
    def get_owners(self) -> dict[str, Owner]:
        return find_owners(self.result.fit.family) if type(self.result) is Bootstrap else {}


class _PosteriorOutput(_ModelOutput):
    result_type = Posterior

    def __init__(self, name: str, result: Any, level: float, key: Array) -> None:
        super().__init__(name, result, level, key)
        self._intervals = summarize_posterior(result, level, key)

    @override
    def get_params(self) -> dict[str, Tree]:
        return {name: interval.estimate for name, interval in self._intervals.items()}

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return {name: (low, high) for name, (_, low, high) in self._intervals.items()}

    @override
    def has_succeeded(self) -> Array:
        return super().has_succeeded() & _has_no_nan(self._intervals)


class _IntervalOutput(Output):
    result_type = Interval

    @override
    def get_params(self) -> dict[str, Tree]:
        return {_VALUE: jnp.asarray(self.result.estimate)}

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        estimate, low, high = map(jnp.asarray, self.result)
        try:
            return {
                _VALUE: (
                    jnp.broadcast_to(low, estimate.shape),
                    jnp.broadcast_to(high, estimate.shape),
                )
            }
        except ValueError:
            raise ValueError(
                f"The estimator {self.name!r} returns an Interval whose ends have the shapes "
                f"{low.shape} and {high.shape}, but whose estimate has {estimate.shape}."
            ) from None

    @override
    def has_succeeded(self) -> Array:
        low, high = self.compute_intervals()[_VALUE]
        return jnp.all(low <= high)


class _TestOutput(Output):
    result_type = Test

    @override
    def get_tests(self) -> dict[str, TestValues]:
        pvalue = jnp.asarray(self.result.pvalue)
        statistic = jnp.broadcast_to(self.result.statistic, pvalue.shape)
        alpha = round(1 - self.level, _ALPHA_DIGITS)
        return {self.name: TestValues(statistic, pvalue, pvalue <= alpha)}

    @override
    def has_succeeded(self) -> Array:
        return _has_no_nan(jnp.asarray(self.result.statistic))


class _TermTestsOutput(_TestOutput):
    result_type = TermTests

    @override
    def get_test_labels(self) -> dict[str, Names]:
        return {self.name: Names(self.result.terms)}


class _ValueOutput(Output):
    """An entry of a dict that holds any pytree of numbers."""

    @override
    def get_params(self) -> dict[str, Tree]:
        leaves = jax.tree.leaves(self.result)
        if not all(isinstance(leaf, jax.typing.ArrayLike) for leaf in leaves) or not leaves:
            raise TypeError(f"The estimate {self.name!r} must be numeric, but is {self.result!r}.")
        return {_VALUE: self.result}


class _DictOutput(Output):
    """Each entry is read as an output whose name is qualified by its key."""

    result_type = Mapping

    def __init__(self, name: str, result: Any, level: float, key: Array) -> None:
        super().__init__(name, result, level, key)
        self._entries = {
            entry: (_find_class(value) or _ValueOutput)(
                qualify_name(name, entry), value, level, key
            )
            for entry, value in result.items()
        }

    def _merge_entries[Value](self, parts: list[dict[str, Value]]) -> dict[str, Value]:
        """Name each entry's one estimate by its key. Several become "key/name"."""
        return {
            entry if len(part) == 1 else qualify_name(entry, name): value
            for entry, part in zip(self._entries, parts, strict=True)
            for name, value in part.items()
        }

    @override
    def get_params(self) -> dict[str, Tree]:
        return self._merge_entries([output.get_params() for output in self._entries.values()])

    @override
    def compute_intervals(self) -> dict[str, tuple[Tree, Tree]]:
        return self._merge_entries(
            [output.compute_intervals() for output in self._entries.values()]
        )

    @override
    def get_tests(self) -> dict[str, TestValues]:
        parts = (output.get_tests() for output in self._entries.values())
        return {name: test for part in parts for name, test in part.items()}

    @override
    def has_succeeded(self) -> Array:
        return jnp.array([output.has_succeeded() for output in self._entries.values()]).all()

    @override
    def get_labels(self) -> dict[str, Tree]:
        return self._merge_entries([output.get_labels() for output in self._entries.values()])

    @override
    def get_test_labels(self) -> dict[str, Names]:
        parts = (output.get_test_labels() for output in self._entries.values())
        return {name: labels for part in parts for name, labels in part.items()}


# The first class that accepts a result reads it.
_OUTPUT_CLASSES: tuple[type[Output], ...] = (
    *(_MixtureOutput, _HiddenMarkovOutput),
    *(_QuantityOutput, _RegressionOutput, _BootstrapOutput, _PosteriorOutput),
    *(_LinearPosteriorOutput, _IntervalOutput, _TermTestsOutput, _TestOutput, _FitOutput),
)


def _find_class(result: object) -> type[Output] | None:
    return next((cls for cls in _OUTPUT_CLASSES if cls.accepts_result(result)), None)


def read_output(name: str, result: object, level: float, key: Array) -> Output:
    """Wrap the result of the estimator `name`. `key` serves any draws that reading it needs."""
    cls = _DictOutput if _DictOutput.accepts_result(result) and result else _find_class(result)
    if cls is None:
        raise TypeError(
            f"The estimator {name!r} must return a fit, a regression, a posterior, an ef.Test, or "
            f"a dict of estimates or of ef.Interval, not {type(result).__name__}."
        )
    return cls(name, result, level, key)
