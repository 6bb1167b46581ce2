"""Exact arithmetic on rational functions of a few variables, kept as products of polynomials."""

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import jax.numpy as jnp
from jax import Array

from ..backend.trees import sum_terms

# The sorted indices of the variables, each repeated as often as its power.
type Monomial = tuple[int, ...]
# Monomials in sorted order, with their nonzero coefficients.
type Polynomial = tuple[tuple[Monomial, Fraction], ...]

_MAX_TERM_COUNT, _MAX_POWER = 12, 8


class UnsupportedFormError(Exception):
    """An expression is not a small rational function."""


def _collect_terms(terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
    totals: dict[Monomial, Fraction] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    if len(totals) > _MAX_TERM_COUNT:
        raise UnsupportedFormError
    return tuple(sorted(term for term in totals.items() if term[1]))


def _multiply_polynomials(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect_terms((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


def list_variables(polynomial: Polynomial) -> set[int]:
    return {index for monomial, _ in polynomial for index in monomial}


def find_root(factor: Polynomial) -> tuple[int, Fraction] | None:
    """Return the index i and the number r if `factor` is xᵢ − r."""
    if len(factor[-1][0]) != 1 or [monomial for monomial, _ in factor[:-1]] not in ([], [()]):
        return None
    return factor[-1][0][0], -factor[0][1] if len(factor) > 1 else Fraction(0)


@dataclasses.dataclass(frozen=True)
class Rational:
    """`coefficient` times a power of each factor. A factor's last term has the coefficient 1."""

    coefficient: Fraction
    powers: Mapping[Polynomial, int] = dataclasses.field(default_factory=dict)

    @staticmethod
    def create_variable(index: int) -> Rational:
        return Rational(Fraction(1), {(((index,), Fraction(1)),): 1})

    def __neg__(self) -> Rational:
        return Rational(-self.coefficient, self.powers)

    def __mul__(self, other: Rational) -> Rational:
        if not (coefficient := self.coefficient * other.coefficient):
            return ZERO
        powers = Counter(self.powers)
        powers.update(other.powers)
        return Rational(coefficient, {factor: k for factor, k in powers.items() if k})

    def __pow__(self, power: int) -> Rational:
        if abs(power) > _MAX_POWER:
            raise UnsupportedFormError
        powers = {factor: k * power for factor, k in self.powers.items() if power}
        return Rational(self.coefficient**power, powers)

    def __add__(self, other: Rational) -> Rational:
        """Expand only the factors that the two do not share."""
        if not (self.coefficient and other.coefficient):
            return self if self.coefficient else other
        shared = {
            factor: min(self.powers.get(factor, 0), other.powers.get(factor, 0))
            for factor in (*self.powers, *other.powers)
        }
        terms = _collect_terms(self._expand_rest(shared) + other._expand_rest(shared))
        return Rational(Fraction(1), shared) * _factorize_polynomial(terms)

    def _expand_rest(self, shared: Mapping[Polynomial, int]) -> Polynomial:
        factors = (f for f, k in shared.items() for _ in range(self.powers.get(f, 0) - k))
        return functools.reduce(_multiply_polynomials, factors, (((), self.coefficient),))

    def evaluate_at(self, variables: Sequence[Array], negated: Iterable[Polynomial]) -> Array:
        """Compute the value. Each `negated` factor is evaluated with the opposite sign.

        Each divisor divides the factor with which it shares most variables, to avoid overflow.
        """
        signs = dict.fromkeys(self.powers, 1) | dict.fromkeys(negated, -1)
        coefficient = self.coefficient * math.prod(
            signs[f] ** abs(k) for f, k in self.powers.items()
        )
        values = {
            factor: sum_terms(
                math.prod((variables[i] for i in monomial), start=float(signs[factor] * c))
                for monomial, c in factor
            )
            for factor in self.powers
        }
        ordered = sorted(self.powers.items(), key=operator.itemgetter(1))
        factors = [factor for factor, k in ordered for _ in range(k)]
        divisors, ratios = [factor for factor, k in ordered for _ in range(-k)], []
        while factors and divisors:
            divisor = divisors.pop(0)
            overlaps = [len(list_variables(f) & list_variables(divisor)) for f in factors]
            ratios.append(values[factors.pop(overlaps.index(max(overlaps)))] / values[divisor])
        product = math.prod([*ratios, *(values[f] for f in factors)], start=jnp.ones(()))
        return float(coefficient) * functools.reduce(
            operator.truediv, (values[divisor] for divisor in divisors), product
        )


ZERO, ONE = Rational(Fraction(0)), Rational(Fraction(1))


def _factorize_polynomial(terms: Polynomial) -> Rational:
    """Extract the variables that divide every term, and the last coefficient."""
    if not terms:
        return ZERO
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    rest = sorted((tuple((Counter(m) - shared).elements()), c) for m, c in terms)
    scale = rest[-1][1]
    powers = {tuple((m, c / scale) for m, c in rest): 1} if len(rest) > 1 else {}
    return math.prod(
        map(Rational.create_variable, shared.elements()), start=Rational(scale, powers)
    )
