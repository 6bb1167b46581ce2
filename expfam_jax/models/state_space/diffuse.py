"""Derivatives in F and H that stay accurate after a nearly diffuse start.

In the plain filter, the k-th such derivative is a difference of terms of the size of the initial
variance to the k-th power. Here the large part of the first state is a random regression
coefficient (de Jong, 1991). The filter runs without it, and it is integrated out at the end.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import solve_triangular

from ...backend.jaxprs import evaluate_with_tangents
from ...backend.scans import scan_steps
from ...backend.trees import Tree, attach_derivative
from ...numerics.covariance_factors import (
    Factor,
    create_zero_factor,
    invert_unit_lower,
    invert_weights,
    transform_factor,
)
from ...numerics.gaussian_updates import Covariance, compute_gain, factorize_joint
from ...numerics.linalg import get_diagonal
from ...numerics.prefix_scan import is_scanned_in_parallel, run_linear_recursion, scan_prefixes
from .filtering import FilterOutput, Likelihood, run_filter
from .riccati import compute_error_transitions
from .series import Series
from .system import System

# A state is diffuse if its initial variance adds this multiple of the noise to the observations.
_MIN_DIFFUSE_RATIO = 1e3


def estimate_state_information(system: System) -> Array:
    """For each state, the reciprocal of the variance whose effect on y is as large as the noise's.

    Only its order of magnitude matters, so a time-varying matrix is averaged over time.
    """
    size = system.state_size

    def get_stack(name: str) -> Array:
        steps = lax.stop_gradient(system.values[name])
        return steps.reshape(-1, *steps.shape[-2:])

    def accumulate_powers(matrix: Array, source: Array) -> Array:
        return run_linear_recursion(source, matrix, jnp.broadcast_to(source, (size,) * 3))[-1]

    transition, loadings = get_stack("transition_matrix").mean(0), get_stack("observation_matrix")
    state_noise = accumulate_powers(transition, get_stack("transition_covariance").mean(0))
    noise = (loadings @ state_noise * loadings).sum(-1).mean(0)
    noise += get_diagonal(get_stack("observation_covariance").mean(0))
    information = (loadings.mT * invert_weights(jnp.maximum(noise, 0.0)) @ loadings).mean(0)
    information = get_diagonal(accumulate_powers(transition.T, information))
    return jnp.where(jnp.isfinite(information), information, 0.0)


def split_initial_covariance(system: System) -> tuple[Covariance, Array]:
    """Return S of the noise's size, and A, such that S + A Aᵀ is the initial covariance.

    That holds to every derivative. S has the same range as the initial covariance, so the same
    observations have variance 0 under both.
    """
    initial, size = system.build_covariance("initial", 0), system.state_size
    information = estimate_state_information(system)
    identity, no_noise = jnp.eye(size), create_zero_factor(size)
    # A large variance is not diffuse if the earlier diffuse states nearly determine its state.
    is_large = initial.factor.compute_variances() * information > _MIN_DIFFUSE_RATIO
    variances = transform_factor(initial.factor, is_large * identity, no_noise).weights
    selection = (variances * information > _MIN_DIFFUSE_RATIO) * identity

    joint = factorize_joint(initial.factor, selection, no_noise)
    gain = compute_gain(initial.matrix, selection, jnp.zeros((size, size)), joint)
    lower, weights = joint.columns[:size, :size], joint.weights[:size]
    columns = gain.matrix @ lower
    constant_columns = joint.columns[size:, :size]
    kept = invert_weights(information @ constant_columns**2)
    small = Covariance(
        gain.covariance + columns * kept @ columns.T,
        transform_factor(Factor(constant_columns, kept), identity, joint.drop_leading(size)),
    )
    scales = jnp.sqrt(weights - kept)
    whitening = invert_weights(scales)[:, None] * invert_unit_lower(lower)
    excess = attach_derivative(identity, whitening @ initial.matrix @ whitening.T)
    return small, columns * scales @ jnp.linalg.cholesky(excess)


def _propagate_loadings(output: FilterOutput, loadings: Array) -> Array:
    """The derivative of each predicted observation in z, if the first mean adds `loadings @ z`."""
    matrices = compute_error_transitions(output.transition, output.observation, output.gain)

    def propagate_column(column: Array) -> Array:
        return run_linear_recursion(column, matrices, jnp.zeros(matrices.shape[:2]))[:-1]

    return output.observation.matrix @ jax.vmap(propagate_column, 1, 2)(loadings)


class Posterior(NamedTuple):
    """That of z, where z followed by 1 is `basis` times u followed by 1.

    The regression's columns are orthogonal in that basis, which has no derivative. The derivatives
    of their products therefore do not cancel.
    """

    basis: Array
    root: Array  # The Cholesky factor of the precision of u.
    scores: Array  # The mean of u is −`root`⁻ᵀ `scores`.
    squared_residual: Array  # Including the prior's term.

    def transform_columns(self, columns: Array) -> tuple[Array, Array]:
        """The mean of `columns` times z followed by 1, and a square root of its covariance."""
        columns = columns @ self.basis
        root = solve_triangular(self.root, columns[:, :-1].T, lower=True).T
        return columns[:, -1] - root @ self.scores, root


def _create_posterior(basis: Array, pivots: Array, products: Array) -> Posterior:
    """`products` is the diagonal matrix of `pivots`, with derivatives."""
    size = len(pivots) - 1
    # The prior makes each coefficient's pivot at least 1. A smaller one is rounding error.
    pivots = jnp.maximum(pivots, jnp.arange(size + 1) < size)
    products = attach_derivative(jnp.diag(pivots), products)
    root = jnp.linalg.cholesky(products[:size, :size])
    scores = solve_triangular(root, products[:size, size], lower=True)
    return Posterior(basis, root, scores, products[size, size] - scores @ scores)


def _add_factors(first: Factor, second: Factor) -> Factor:
    return transform_factor(first, jnp.eye(len(first.columns)), second)


class Regression(NamedTuple):
    """Each step's prediction error is `columns` times z followed by 1, where z ~ N(0, I)."""

    columns: Array
    precision: Array  # Of that error.
    factors: Factor  # Of the products of each step's columns under it. No derivative.

    def _create_prior(self) -> Factor:
        width = self.columns.shape[-1]
        return Factor(jnp.eye(width), 1 - jnp.eye(width)[-1])

    def _multiply_columns(self, basis: Array) -> Array:
        columns = self.columns @ basis
        return columns.mT @ self.precision @ columns

    def compute_posterior(self) -> Posterior:
        data = Factor(lax.collapse(self.factors.columns.mT, 0, 2).T, self.factors.weights.ravel())
        lower, pivots = _add_factors(self._create_prior(), data)
        basis = invert_unit_lower(lower).T
        products = self._multiply_columns(basis).sum(0) + basis[:-1].T @ basis[:-1]
        return _create_posterior(basis, pivots, products)

    def compute_running_posteriors(self) -> Posterior:
        """The prior, and then the posterior after each step."""
        prior, length = self._create_prior(), len(self.columns)
        if is_scanned_in_parallel(length):
            zero = prior._replace(weights=0 * prior.weights)
            squares = jax.vmap(_add_factors, (None, 0))(zero, self.factors)
            factors = jax.vmap(_add_factors, (None, 0))(prior, scan_prefixes(_add_factors, squares))
        else:
            factors = scan_steps(lambda *a: (_add_factors(*a),) * 2, prior, self.factors, [2, 1])
        lower, pivots = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), prior, factors)
        bases = invert_unit_lower(lower).mT
        # Each step converts the earlier products to its own basis.
        products = run_linear_recursion(
            jnp.diag(prior.weights), bases[1:].mT @ lower[:-1], self._multiply_columns(bases[1:])
        )
        return jax.vmap(_create_posterior)(bases, pivots, products)


def create_regression(output: FilterOutput, columns: Array) -> Regression:
    whitened = output.whitening @ lax.stop_gradient(columns)
    factors = Factor(whitened.mT, invert_weights(output.innovation_variances))
    return Regression(columns, output.gain.precision, factors)


def compute_augmented_likelihood(system: System, series: Series) -> Likelihood:
    """Of one sequence. Its innovation variances are given the diffuse part of the first state."""
    initial, loadings = split_initial_covariance(system)
    output = run_filter(system, series, initial=initial)
    columns = [-_propagate_loadings(output, loadings), output.errors[..., None]]
    posterior = create_regression(output, jnp.concatenate(columns, -1)).compute_posterior()
    integral = -0.5 * posterior.squared_residual - jnp.log(get_diagonal(posterior.root)).sum()
    return Likelihood(output.log_normalizers.sum() + integral, output.innovation_variances)


def augment_derivatives[Result](
    plain: Callable[..., Result], augmented: Callable[..., Result]
) -> Callable[..., Result]:
    """Join two equal functions whose first argument is a `System`.

    Only derivatives in F or H take `augmented`, which is slower.
    """

    def compute_jvp(primals: Tree, tangents: Tree) -> tuple[Result, Result]:
        changes = (tangents[0].values[f"{part}_matrix"] for part in ("transition", "observation"))
        is_plain = all(isinstance(change, SymbolicZero) for change in changes)
        return evaluate_with_tangents(plain if is_plain else augmented, primals, tangents)

    function = jax.custom_jvp(plain)
    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function
