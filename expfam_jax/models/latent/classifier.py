"""Bayes' decision rule, over a mixture whose states are observed labels."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...backend.event_ndims import Matrices
from ...backend.trees import is_traced, pytree, static_field
from ...data.groups import GroupLabels, find_invalid_code, read_class_labels
from ...distributions.product import FamilyLike
from ...estimation.formatting import FrameContents, NamedIntervals
from ...estimation.model_result import ModelResult
from ...inputs.conversion import DataLike, RowsLike, as_parameter
from ...inputs.dataframes import has_index
from ...inputs.labels import AxisLabels
from ...inputs.messages import describe_index, find_first_true
from ...solver.status import Status, check_status, warn_about_failures
from .distribution import Mixture
from .estimates import LatentOutput, LatentSettings
from .fitting import fit_inputs
from .mixing import Mixing, Terms, Weights
from .reading import read_arguments, read_bounded_count, read_inputs
from .result import MixtureFit, format_component_table

# Only missing entries of a Gaussian take more than one step.
_MAX_STEPS = 1000
_REMEDIES = {
    Status.NO_MLE: (
        "a class has too few observations, or a column that is constant or collinear within it; "
        "a prior, or a family with fewer parameters, can help"
    ),
    Status.NOT_CONVERGED: "too many entries are missing for EM to converge",
}


def fit_classifier(
    family: FamilyLike,
    x: RowsLike,
    labels: DataLike,
    *,
    class_prior: DataLike | Mapping[Any, float] | None = None,
    prior: object = None,
    loss: DataLike | None = None,
    axis: int = 0,
    weights: DataLike | None = None,
    where: RowsLike | None = None,
    num_classes: int | None = None,
) -> Classifier:
    """Fit a distribution from `family` to each class, and decide among them by Bayes' rule.

    >>> import expfam_jax as ef
    >>> c = ef.fit_classifier(ef.Poisson, [0, 2, 1, 9, 7], ["low", "low", "low", "high", "high"])
    >>> c.predict([1, 8]).tolist()
    ['low', 'high']

    Args:
        family: the family of x within a class. An `ef.product` gives naive Bayes.
        x, axis, weights, where: as in `fit_mixture`.
        labels: the class of each observation, of any type that sorts.
        class_prior: each class's probability, in sorted order or as a dict by label. By default
            it is the class's share of the data.
        prior: a prior over each class's parameters, for smoothing.
        loss: a matrix whose entry `[i][j]` is the cost of deciding on class j when the truth is i.
        num_classes: declares that the labels are the integers below this, as `jit` needs.

    Returns:
        A `Classifier`, with the batch shape of the data sets.
    """
    if num_classes is not None:
        num_classes = read_bounded_count(num_classes, "num_classes")
    dataset = read_arguments(family, x, axis, weights, where, labels=labels)
    codes, classes = read_class_labels(dataset.extras["labels"], num_classes)
    count, inputs = len(classes), read_inputs(family, dataset, prior, codes)
    inputs.check_orientation(count)
    (padded_codes,) = jax.tree.leaves(inputs.data.states)
    if (index := find_invalid_code(padded_codes, count, inputs.data.weights)) is not None:
        raise ValueError(
            f"The label{describe_index(index[-1:])} is missing, or is not one of the {count} "
            "classes. Correct it, or leave the observation out with where=."
        )
    if not count:
        raise ValueError("A classifier needs at least one labelled observation.")
    loss_matrix = None if loss is None else _read_loss(loss, classes)
    class_weights = None if class_prior is None else _read_class_prior(class_prior, classes)
    accelerate = any(emission.has_missing_entries for emission in inputs.data.emissions)
    settings = LatentSettings(count, 1, _MAX_STEPS, accelerate)
    fit = fit_inputs(jax.random.key(0), inputs, None, settings)
    warn_about_failures(check_status(fit.status, inputs.describe_invalid_data), _REMEDIES)
    if class_weights is not None:
        np.broadcast_shapes(class_weights.values.shape, fit.params["weights"].shape)
    return Classifier(fit, class_weights, loss_matrix, classes)


def _read_loss(loss: Any, classes: GroupLabels) -> Array:
    if has_index(loss):
        loss = loss.loc[list(classes.values), list(classes.values)]
    if (matrix := as_parameter(loss, "loss", False)).shape != (len(classes),) * 2:
        raise ValueError(
            f"loss needs a row and a column for each of the {len(classes)} classes, not "
            f"{matrix.shape}."
        )
    return matrix


def _read_class_prior(class_prior: Any, classes: GroupLabels) -> Mixing:
    if isinstance(class_prior, Mapping) or has_index(class_prior):
        class_prior, labels = dict(class_prior.items()), classes.values.tolist()
        if set(class_prior) != set(labels):
            raise ValueError(f"class_prior must have one entry for each of {labels}.")
        class_prior = [class_prior[label] for label in labels]
    weights = Weights.read_argument(class_prior, "class_prior")
    if weights.values.shape[-1] != len(classes):
        raise ValueError(
            f"class_prior needs one entry for each of the {len(classes)} classes, but has shape "
            f"{weights.values.shape}."
        )
    return weights


def _minimize_loss(terms: Terms, loss: Array | None) -> Array:
    scores = terms.compute_log_shares() if loss is None else -terms.compute_shares() @ loss
    return jnp.where(jnp.isnan(scores).any(-1), -1, scores.argmax(-1))


@pytree
class Classifier(ModelResult[NamedIntervals]):
    """A batch of fitted classifiers. Its criteria and intervals are those of `fit`.

    In each method, `x` and `where` are as in `Mixture.log_prob`.

    Attributes:
        fit: each class's estimates, standard errors and share of the data.
        loss: the cost of each decision, by true class; None if all mistakes cost the same.
    """

    fit: MixtureFit
    _class_prior: Mixing | None
    loss: Matrices | None
    _classes: GroupLabels = static_field()

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of every axis of classes."""
        return self._classes.values

    @property
    def dist(self) -> Mixture:
        """The mixture of the classes' distributions, weighted by their prior probabilities."""
        dist = self.fit.dist
        return dist if self._class_prior is None else dist._with_mixing(self._class_prior)

    @property
    @override
    def log_likelihood(self) -> Array:
        """The joint log-likelihood of x and the labels, at the classes' shares of the data."""
        return self.fit.log_likelihood

    @property
    @override
    def has_prior(self) -> bool:
        return self.fit.has_prior

    def predict_proba(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Return each class's posterior probability, along a last axis; NaN if none can give x."""
        return self.dist.responsibilities(x, where)

    def predict_log_proba(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Return the log of `predict_proba`. It is accurate where that would underflow."""
        return self.dist._evaluate_joint(x, where, Terms.compute_log_shares)

    def decide(self, x: RowsLike, where: RowsLike | None = None) -> Array:
        """Return the index in `classes` of least expected loss, or −1 if no class can give x."""
        return self.dist._evaluate_joint(x, where, _minimize_loss, self.loss)

    def predict(self, x: RowsLike, where: RowsLike | None = None) -> np.ndarray | Array:
        """Return the label that `decide` chooses. Under `jit` the labels must be numbers."""
        index = self.decide(x, where)
        if is_traced(index):
            if self.classes.dtype.kind not in "biuf":
                raise TypeError("Only numeric labels can be traced. Use decide, and index classes.")
            return jnp.where(index < 0, -1, jnp.asarray(self.classes)[index])
        if np.any(is_undecided := np.asarray(index) < 0):
            raise ValueError(
                f"No class gives the observation{describe_index(find_first_true(is_undecided))} "
                "any probability. It may be invalid, or a value that occurs in no class, for which "
                "a prior helps; or the fit may have failed."
            )
        return self.classes[np.asarray(index)]

    @override
    def _get_output(self) -> LatentOutput:
        return self.fit._get_output()

    @override
    def _compute_intervals(self, level: float) -> NamedIntervals:
        return self.fit._compute_intervals(level)

    @override
    def _get_frame_contents(self) -> FrameContents:
        return self.fit._get_frame_contents()

    @override
    def _get_batch_labels(self) -> AxisLabels | None:
        return self.fit._get_batch_labels()

    @override
    def _index_labels(self, index: object) -> Self:
        return dataclasses.replace(self, fit=self.fit._index_labels(index))

    @override
    def _describe_model(self, is_plural: bool) -> str:
        noun = "classifiers" if is_plural else "Classifier"
        return f"{noun} over {len(self.classes)} × {self.fit.family!r}"

    @override
    def _format_estimates(self) -> list[str]:
        return format_component_table(
            self.fit.params | {"weights": self.dist.weights},
            self.classes,
            self.fit._get_entry_labels(),
        )
