"""Families of the catalogue under one or two modifiers, and seeded samples of them."""

import dataclasses
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import expfam_jax as ef
from expfam_jax.core.bound_family import BoundFamily
from expfam_jax.distributions.family import wrap_family
from tests.catalogue import CASES as CATALOGUE_CASES
from tests.catalogue import Case, PlainGamma

CASES = CATALOGUE_CASES | {
    "StudentT": Case(ef.StudentT, {"df": 6.0, "loc": 1.0, "scale": 2.0}, stats.t(6, 1, 2)),
    "PlainGamma": Case(PlainGamma, {"eta": (1.5, -4.0)}, stats.gamma(2.5, scale=0.25)),
}


class Bijector(NamedTuple):
    """Each function takes NumPy or `jax.numpy` first."""

    forward: Callable
    inverse: Callable
    slope: Callable


BIJECTORS = {
    "affine": Bijector(lambda _, y: 1 - 2 * y, lambda _, x: (1 - x) / 2, lambda _, y: -2.0),
    "exp": Bijector(
        lambda xp, y: xp.exp(-y / 8), lambda xp, x: -8 * xp.log(x), lambda xp, y: xp.exp(-y / 8) / 8
    ),
    "asinh": Bijector(
        lambda xp, y: xp.arcsinh(y), lambda xp, x: xp.sinh(x), lambda xp, y: 1 / xp.hypot(1, y)
    ),
}
ZERO_PROBS = 0.3
MIXTURE_WEIGHTS = np.array([0.25, 0.75])


class Model(NamedTuple):
    """A family and its parameters, with what an oracle needs to follow the modifiers."""

    family: Any
    params: dict[str, Any]
    # The probabilities of the unmodified distribution between which a truncation keeps it.
    levels: tuple[float, float] = (0.0, 1.0)
    bijectors: tuple[Bijector, ...] = ()
    is_mixture: bool = False
    zero_modifier: str | None = None  # The name of the method that added `zero_probs`.

    def build_distribution(self):
        if not self.is_mixture:
            return self.family(**self.params)
        # Two equal components, whose mixture has the same oracle.
        components = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), self.family(**self.params))
        return ef.Mixture(MIXTURE_WEIGHTS, components)

    def apply_bijectors(self, y):
        for bijector in self.bijectors:
            y = bijector.forward(np, y)
        return y


def fix_parameter(model, oracle, rng):
    name = rng.choice(sorted(model.params))
    params = {key: value for key, value in model.params.items() if key != name}
    return model._replace(family=model.family.given(**{name: model.params[name]}), params=params)


def truncate_family(model, oracle, rng):
    levels = rng.choice([(0.2, 0.9), (0.0, 0.8), (0.4, 1.0)])
    quantiles = oracle.ppf(levels) if hasattr(oracle, "ppf") else np.array(levels)
    low, high = np.sort(model.apply_bijectors(quantiles))
    return model._replace(family=model.family.truncated(low, high), levels=levels)


def transform_family(model, oracle, rng):
    bijector = BIJECTORS[rng.choice(sorted(BIJECTORS))]
    family = model.family.transformed(
        lambda y: bijector.forward(jnp, y), lambda x: bijector.inverse(jnp, x)
    )
    return model._replace(family=family, bijectors=(*model.bijectors, bijector))


def modify_zeros(model, oracle, rng):
    method = rng.choice(["zero_inflated", "hurdle"])
    params = dict(model.params)
    if isinstance(params.get("eta"), tuple):
        params |= {f"eta_{index}": value for index, value in enumerate(params.pop("eta"))}
    return model._replace(
        family=getattr(model.family, method)(),
        params=params | {"zero_probs": ZERO_PROBS},
        zero_modifier=method,
    )


def remove_log_partition(model, oracle, rng):
    def remove_formulas(spec):
        variant = spec.variant
        if spec.is_transformed:
            variant = dataclasses.replace(variant, base=remove_formulas(variant.base))
        return dataclasses.replace(
            spec,
            variant=variant,
            **dict.fromkeys(["log_partition", "sampler", "source", "tails", "quantile", "moments"]),
        )

    family = model.family
    family.spec.require_exponential_family()
    stripped = wrap_family(
        BoundFamily(remove_formulas(family.spec), family.event_size, family.fixed_params)
    )
    return model._replace(family=stripped)


def add_factor(model, oracle, rng):
    params = {f"{name}_0": value for name, value in model.params.items()}
    family = ef.product(model.family, ef.Exponential)
    return model._replace(family=family, params=params | {"rate_1": 2.0})


def mix_components(model, oracle, rng):
    return model._replace(is_mixture=True)


MODIFIERS = {
    "computed": remove_log_partition,
    "given": fix_parameter,
    "truncated": truncate_family,
    "transformed": transform_family,
    "zeros": modify_zeros,
    "product": add_factor,
    "mixture": mix_components,
}
# Each modifier alone, each pair in the order above, and the other orders that the API allows.
MODIFIER_SEQUENCES = [
    *itertools.combinations(MODIFIERS, 1),
    *itertools.combinations(MODIFIERS, 2),
    ("transformed", "truncated"),
    ("transformed", "transformed"),
    ("truncated", "given"),
    ("zeros", "given"),
    ("zeros", "transformed"),
]


class Combination(NamedTuple):
    family_name: str
    modifiers: tuple[str, ...]
    operation: str

    def __str__(self):
        return "-".join([self.family_name, *self.modifiers, self.operation])

    def build_model(self):
        case, rng = CASES[self.family_name], random.Random(str(self))
        model = Model(case.family, case.params)
        for name in self.modifiers:
            model = MODIFIERS[name](model, case.oracle, rng)
        return model

    def list_pairs(self):
        """The pairs of factors that this combination covers."""
        others = (self.family_name, self.operation)
        return {self.modifiers, *itertools.product(self.modifiers, others)}


def select_covering_sample(combinations, seed):
    """A greedy sample with each sequence of modifiers, and each modifier with each other factor."""
    candidates = [(each, each.list_pairs()) for each in combinations]
    random.Random(seed).shuffle(candidates)
    covered, sample = set(), []
    for gain in range(max(len(pairs) for _, pairs in candidates), 0, -1):
        for combination, pairs in candidates:
            if len(pairs - covered) >= gain:
                sample.append(combination)
                covered |= pairs
    return sample
