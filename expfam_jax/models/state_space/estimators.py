"""The distributions of one sequence's states and observations, with derivatives of every order.

While F or H is differentiated, each is computed given the diffuse coefficients z of `diffuse.py`.
Its mean is then linear in z, over whose posterior it is averaged.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...backend.trees import Tree
from ...numerics.gaussian_updates import Covariance, Gaussian, transform_covariance
from . import diffuse
from .filtering import FilterOutput, run_filter
from .series import Series
from .smoothing import SmootherOutput, smooth_filter_output
from .system import System

type _Reader = Callable[[System, Series, FilterOutput], Tree]


def _run_plain(read: _Reader, system: System, series: Series, mask: Array) -> Tree:
    return read(system, series, run_filter(system, series, mask))


def _run_given_coefficients(
    read: _Reader, system: System, series: Series, mask: Array
) -> tuple[Tree, diffuse.Regression]:
    """The result's mean has a last axis, whose product with z followed by 1 is the mean given z."""
    initial, loadings = diffuse.split_initial_covariance(system)

    def run_column(initial_loc: Array, scale: Array) -> tuple[Tree, FilterOutput]:
        scaled = system.scale_shifts(scale).replace(initial_loc=initial_loc)
        output = run_filter(scaled, series._replace(values=scale * series.values), mask, initial)
        return read(scaled, series, output), output

    locs = jnp.concatenate([loadings.T, system.values["initial_loc"][None]])
    results, outputs = jax.vmap(run_column, 0, -1)(locs, jnp.eye(len(locs))[-1])
    result, output = jax.tree.map(lambda array: array[..., -1], (results, outputs))
    return result._replace(mean=results.mean), diffuse.create_regression(output, outputs.errors)


def _estimate_online(read: _Reader, steps: slice, system: System, series: Series) -> Gaussian:
    """`steps` selects, for each result, one of the posteriors after 0 to T observations."""

    def run_augmented(system: System, series: Series, mask: Array) -> Gaussian:
        result, regression = _run_given_coefficients(read, system, series, mask)
        posteriors = jax.tree.map(lambda a: a[steps], regression.compute_running_posteriors())
        mean, root = jax.vmap(diffuse.Posterior.transform_columns)(posteriors, result.mean)
        return Gaussian(mean, result.covariance + root @ root.mT)

    estimate = diffuse.augment_derivatives(functools.partial(_run_plain, read), run_augmented)
    return estimate(system, series, series.mask)


def filter_states(system: System, series: Series) -> Gaussian:
    return _estimate_online(lambda *args: args[-1].filtered, slice(1, None), system, series)


def predict_states(system: System, series: Series) -> Gaussian:
    return _estimate_online(lambda *args: args[-1].predicted, slice(-1), system, series)


def _read_observations(system: System, series: Series, output: FilterOutput) -> Gaussian:
    observation = system.build_map("observation", series.length)
    means, covariances = output.predicted
    return Gaussian(
        jnp.matvec(observation.matrix, means)
        + system.compute_shifts("observation", series.length, series.inputs),
        transform_covariance(Covariance(covariances, output.factors.state), *observation),
    )


def predict_observations(system: System, series: Series) -> Gaussian:
    return _estimate_online(_read_observations, slice(-1), system, series)


def _read_smoothed(system: System, series: Series, output: FilterOutput) -> SmootherOutput:
    return smooth_filter_output(output)


def _run_augmented_smoother(system: System, series: Series, mask: Array) -> SmootherOutput:
    result, regression = _run_given_coefficients(_read_smoothed, system, series, mask)
    mean, root = jax.vmap(regression.compute_posterior().transform_columns)(result.mean)
    return SmootherOutput(
        mean, result.covariance + root @ root.mT, result.cross_covariance + root[1:] @ root[:-1].mT
    )


def run_smoother(system: System, series: Series, mask: Array | None = None) -> SmootherOutput:
    """`mask` replaces `series.mask`."""
    run_plain = functools.partial(_run_plain, _read_smoothed)
    smooth = diffuse.augment_derivatives(run_plain, _run_augmented_smoother)
    return smooth(system, series, series.mask if mask is None else mask)


def smooth_states(system: System, series: Series) -> Gaussian:
    return Gaussian(*run_smoother(system, series)[:2])
