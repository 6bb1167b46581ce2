"""E[η] and E[A] under each kind of exact posterior, and the divergence that they give."""

import functools
from typing import override

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backend.batching import broadcast_map
from ..backend.event_ndims import get_event_ndims
from ..backend.platforms import get_tuning
from ..backend.precision import jit_in_float64
from ..backend.reductions import compute_dot
from ..backend.trees import Tree, fill_nan_unless, pytree, stop_gradient_unless
from ..core.bound_distribution import compute_named_values, is_valid
from ..core.parameterization import create_zero_natural, embed_natural
from ..derived.cancellation import can_cancel, discard_inaccurate, has_cancelled, refine_value
from ..derived.density import SumWithMagnitude
from ..distributions.distribution import Distribution
from ..domains.symmetries import Standardization
from ..numerics.extended import evaluate_extended
from ..priors.conjugate import ConjugatePrior, whiten_prior
from ..priors.conjugate_pairs import compute_update, get_pair
from ..solver.likelihood import MeanStatistics
from .expectations import Expectations, ExpectedTerms


@pytree
class PairExpectations(Expectations):
    """The log evidence of x at a weight w is log E[p(x | θ)ʷ], whose slope at w = 0 is E[log p].

    That evidence is a difference of the posterior's A, so the terms come from one gradient of A.
    """

    posterior: Distribution

    @override
    def compute_element_terms(self) -> ExpectedTerms:
        family, posterior = self.family._bound, self.posterior._bound
        valid = family.is_valid({}) & is_valid(posterior)
        family, posterior = stop_gradient_unless(valid, (family, posterior))
        center = None
        if get_pair(family, posterior).is_gaussian:
            values = posterior.family.fixed_params | compute_named_values(posterior)
            center = lax.stop_gradient((values | family.fixed_params)["loc"])

        def compute_log_evidence(weight: Array, total: Tree) -> Array:
            # At a weight of 0, a summary's means carry the derivative of its totals.
            summary = MeanStatistics(weight, total, jnp.zeros(()), Standardization(center))
            origin = jnp.zeros(()) if center is None else center
            return compute_update(family, summary, posterior, origin)[1].value

        slopes = jax.grad(compute_log_evidence, (1, 0))(jnp.zeros(()), create_zero_natural(family))
        return ExpectedTerms(*fill_nan_unless(valid, (*slopes, center)))

    @override
    def refine_element_value(self, result: SumWithMagnitude, x: Array) -> Array:
        def compute_value(expectations: PairExpectations, x: Array) -> Array:
            terms = expectations.compute_element_terms()
            return terms.evaluate_row(expectations.family._bound, x).value

        if not can_cancel(self.family.spec):
            return result.value
        recompute = functools.partial(
            evaluate_extended, compute_value, *lax.stop_gradient((self, x))
        )
        return refine_value(result.value, has_cancelled(*lax.stop_gradient(result)), recompute)


@pytree
class NaturalExpectations(Expectations):
    """E[η] and −E[A] are the gradient of the log-normalizer in χ and ν, which is an integral."""

    posterior: ConjugatePrior

    @override
    def get_chunk_size(self) -> int | None:
        return get_tuning().nested_integral_count

    @override
    def compute_element_terms(self) -> ExpectedTerms:
        family = self.family._bound

        def compute_integrand(eta: Tree) -> Tree:
            eta = embed_natural(family, eta)
            return jnp.ones(()), (family.add_offset(eta), -family.compute_log_partition(eta))

        # One set of nodes serves every term, so their errors cancel as the terms do.
        _, (mass, totals) = whiten_prior(self.posterior).integrate_function(compute_integrand)
        coefficients, constant = jax.tree.map(lambda total: total / mass, totals)
        return ExpectedTerms(coefficients, constant, None)


@jit_in_float64
def compute_natural_divergence(
    q: ConjugatePrior, p: ConjugatePrior, normalizers: tuple[SumWithMagnitude, SumWithMagnitude]
) -> Array:
    """KL(q ‖ p), given their log-normalizers in that order."""

    def compute_element(q: ConjugatePrior, p: ConjugatePrior, terms: Tree, totals: Tree) -> Array:
        eta, log_partition = terms.to_natural(q.family._bound)
        value = compute_dot(eta, jax.tree.map(jnp.subtract, q.chi, p.chi))
        value += totals[1].value - totals[0].value - (q.nu - p.nu) * log_partition
        return discard_inaccurate(value, totals[0].magnitude + totals[1].magnitude)

    args = q, p, NaturalExpectations(q.family, q).compute_terms(), normalizers
    return broadcast_map(compute_element, args, get_event_ndims(args, q.family._bound))
