"""A search over the basis of the states, for a model whose F, H and Q are all free.

A change of basis then alters only the first state's distribution. The likelihood rises slowly
along that curved ridge, usually to a supremum at infinity, which Newton's method cannot follow.
The search therefore applies the basis to the first state instead, as a free matrix. The ridges are
then exactly flat, and the supremum is an ordinary maximum at which that matrix is singular.
"""

from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....backend.reductions import mark_argmax
from ....backend.trees import is_traced, pytree
from ....numerics.linalg import get_diagonal
from ..diffuse import estimate_state_information
from ..system import EVENT_AXES, SHIFT_SUFFIXES, System
from .blocks import Block
from .parameters import ModelEntries, Params, split_vector
from .units import replace_unless_positive

_BASIS, _LOADINGS, _NOISE = "state_basis", "observation_matrix", "transition_covariance"
_TRANSITION, _OFFSET = "transition_matrix", "observation_offset"
_INITIAL_NAMES = "initial_loc", "initial_covariance"
# The loadings start smaller if the state noise adds more than this multiple of a column's spread.
_MAX_START_RATIO = 10
# A first observation this many spreads from its offset needs a state that stays near it.
_MIN_LEVEL_RATIO = 20
# A standardised singular value of the basis has converged to 0 if it is below the last of these.
# It is raised to the first that lowers the log-likelihood by at most `_MAX_LIKELIHOOD_LOSS`.
_SINGULAR_VALUES, _MAX_LIKELIHOOD_LOSS = np.geomspace(10, 1e-4, 16), 1e-3


def _list_free_arrays(blocks: tuple[Block, ...]) -> list[str]:
    """The names of the arrays that have no fixed entry."""
    return [block.name for block in blocks if (block.get_index_map() >= 0).all()]


def _change_basis(name: str, value: Array, matrix: Array, inverse: Array) -> Array:
    """The named array of the same model, for the state `matrix @ x`."""
    axes = EVENT_AXES[name]
    value = matrix @ value if axes[0] == "state" else value
    if axes[1:] != ("state",):
        return value
    return value @ (matrix.T if name.endswith("covariance") else inverse)


def _set_basis(vector: Array, basis: Array) -> Array:
    return vector.at[-basis.size :].set(basis.ravel())


def _round_to_dtype(array: Array, dtype: np.dtype) -> Array:
    limits = np.finfo(dtype)
    return lax.reduce_precision(array, limits.nexp, limits.nmant)


@pytree
class EntriesWithBasis(ModelEntries):
    """The last block maps the user's states to those of the search, in which free arrays are held.

    An initial array that has fixed entries stays in the user's basis.
    """

    @override
    def can_refute_maximum(self, is_unfinished: Array) -> Array:
        # The first state can collapse onto the first observation, where the likelihood is
        # unbounded. A search that follows that rarely finishes.
        return jnp.zeros_like(is_unfinished)

    def _list_initial_names(self) -> list[str]:
        return [name for name in _INITIAL_NAMES if name not in _list_free_arrays(self.blocks)]

    def _compute_basis_units(self, variances: Array) -> Array:
        """The size at which each entry of the basis gives its row's state these `variances`."""
        values, scales = self.system.values, replace_unless_positive(jnp.sqrt(variances), 1.0)
        squares = values["initial_loc"] ** 2, get_diagonal(values["initial_covariance"])
        by_name = dict(zip(_INITIAL_NAMES, squares, strict=True))
        second_moments = sum(by_name[name] for name in self._list_initial_names())
        return scales[:, None] / replace_unless_positive(jnp.sqrt(second_moments), scales)

    def _assign_level(self, params: Params, spread: Array, level: Array) -> Params:
        """Make one state a random walk that starts at `level`, if no offset can explain that.

        The likelihood is very sensitive to that state's columns of F and H. Newton's method would
        take hundreds of steps to find such a state, or to follow one that is not on an axis.
        """
        if _OFFSET in params:
            (block,) = (block for block in self.blocks if block.name == _OFFSET)
            level = jnp.where(block.get_index_map() >= 0, 0.0, level - params[_OFFSET])
        elif _OFFSET in self.system.values:
            level -= self.system.values[_OFFSET].reshape(-1, len(level))[0]
        ratio, variances = jnp.max(jnp.abs(level) / spread), get_diagonal(params[_NOISE])
        transition, loadings = params[_TRANSITION], params[_LOADINGS]
        # The chosen state is the one that is already the most like it.
        directions = loadings / spread[:, None]
        norms = replace_unless_positive(jnp.linalg.norm(directions, axis=0), 1.0)
        scores = jnp.abs(level / spread @ directions) / norms * (1 + get_diagonal(transition))
        is_chosen = mark_argmax(scores) & (ratio > _MIN_LEVEL_RATIO)
        signs = jnp.where(self.system.values["initial_loc"] < 0, -1.0, 1.0)
        columns = level[:, None] * signs / (ratio * jnp.sqrt(variances))
        is_touched = is_chosen | is_chosen[:, None]
        changed = {
            _TRANSITION: jnp.where(is_touched, jnp.eye(len(transition)), transition),
            _LOADINGS: jnp.where(is_chosen, columns, loadings),
        }
        if "initial_loc" in self._list_initial_names():
            scales = ratio * self._compute_basis_units(variances)
            changed[_BASIS] = jnp.where(jnp.diag(is_chosen), scales, params[_BASIS])
        return changed

    @override
    def get_start(self) -> Params:
        return self.get_reported().get_start() | {_BASIS: jnp.eye(self.system.state_size)}

    @override
    def build_system(self, params: Params) -> System:
        return self.system.replace(**self.build_changed_values(params))

    @override
    def build_changed_values(self, params: Params) -> Params:
        values = dict(params)
        basis = values.pop(_BASIS)
        for name in self._list_initial_names():
            value = values.get(name, self.system.values[name])
            values[name] = _change_basis(name, value, basis, basis)
        return values

    @override
    def widen_units(self, units: Array) -> Array:
        basis_units = self._compute_basis_units(get_diagonal(self.system.values[_NOISE]))
        return _set_basis(units, basis_units)

    @override
    def adjust_start(self, coordinates: Array, spread: Array, level: Array) -> Array:
        params = self.to_params(self.to_entries(coordinates))
        loadings, noise = params[_LOADINGS], params[_NOISE]
        ratio = jnp.max(jnp.sqrt(get_diagonal(loadings @ noise @ loadings.T)) / spread)
        # The first state starts no wider than its noise, since a diffuse one has spurious maxima.
        scales = get_diagonal(self._compute_basis_units(get_diagonal(noise)))
        changed = {
            _LOADINGS: jnp.where(ratio > _MAX_START_RATIO, loadings / ratio, loadings),
            _BASIS: jnp.diag(jnp.minimum(scales, 1.0)),
        }
        changed |= self._assign_level(params | changed, spread, level)
        parts = split_vector(self.blocks, coordinates)
        return jnp.concatenate([changed.get(block.name, part).ravel() for block, part in parts])

    @override
    def get_reported(self) -> ModelEntries:
        return ModelEntries(self.system, self.blocks[:-1])

    @override
    def report_entries(self, entries: Array) -> Array:
        params = self.to_params(entries)
        basis = params.pop(_BASIS)
        inverse = jnp.linalg.inv(basis)
        for name in params.keys() - self._list_initial_names():
            params[name] = _change_basis(name, params[name], inverse, basis)
        return jnp.concatenate([b.get_entries(params[b.name]) for b in self.blocks[:-1]])

    @override
    def find_reportable_shift(
        self,
        entries: Array,
        log_likelihood: Array,
        compute_log_likelihood: Callable[[System], Array],
        dtype: np.dtype,
    ) -> tuple[Array, Array]:
        params, reported = self.to_params(entries), self.get_reported()
        units = self._compute_basis_units(1 / estimate_state_information(self.build_system(params)))
        left, singular_values, right = jnp.linalg.svd(params[_BASIS] / units)
        is_collapsed = singular_values < _SINGULAR_VALUES[-1]

        def evaluate_candidate(singular_value: Array) -> tuple[Array, Array]:
            change = units * (left * jnp.where(is_collapsed, singular_value, 0.0) @ right)
            shift = _set_basis(jnp.zeros_like(entries), change)
            # An ill-conditioned basis amplifies the rounding of the result.
            rounded = _round_to_dtype(self.report_entries(entries + shift), dtype)
            system = reported.build_system(reported.to_params(rounded))
            return shift, log_likelihood - compute_log_likelihood(system)

        shifts, losses = jax.vmap(evaluate_candidate)(jnp.asarray(_SINGULAR_VALUES))
        index = jnp.argmin(jnp.maximum(jnp.nan_to_num(losses, nan=jnp.inf), _MAX_LIKELIHOOD_LOSS))
        return shifts[index], losses[index]


def add_basis(parameters: ModelEntries) -> ModelEntries:
    """Add the basis to the search, if it would change only free arrays and the first state."""
    system, free_names = parameters.system, _list_free_arrays(parameters.blocks)
    partly_free_names = {block.name for block in parameters.blocks} - {*free_names}

    def allows_any_basis(name: str) -> bool:
        if name in (*free_names, *_INITIAL_NAMES) or "state" not in EVENT_AXES[name]:
            return True
        value = system.values[name]
        is_shift = name.endswith(SHIFT_SUFFIXES) and name not in partly_free_names
        return is_shift and not is_traced(value) and not np.any(value)

    if {*_INITIAL_NAMES} <= {*free_names} or not all(map(allows_any_basis, system.values)):
        return parameters
    size = system.state_size
    basis = Block(_BASIS, (size, size), tuple(range(size**2)))
    return EntriesWithBasis(system, (*parameters.blocks, basis))
