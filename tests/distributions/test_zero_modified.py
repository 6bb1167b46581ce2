"""The methods of zero-inflated and hurdle distributions."""

import functools
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import expfam_jax as ef

KEY, COUNTS = jax.random.key(0), np.arange(-1.0, 200.0)[:, None]
RATES, ZERO_PROBS = np.array([1e-3, 0.5, 30.0, 2.0, 2.0]), np.array([0.3, 0.1, 0.3, 0.0, 1.0])
both_modifiers = pytest.mark.parametrize("modifier", ["zero_inflated", "hurdle"])


def compute_masses(modifier, rates=RATES, zero_probs=ZERO_PROBS):
    masses = stats.poisson.pmf(COUNTS, rates)
    if modifier == "hurdle":
        masses = masses * (COUNTS != 0) / -np.expm1(-rates)
    return (1 - zero_probs) * masses + zero_probs * (COUNTS == 0)


def create_poisson(modifier, rates=RATES, zero_probs=ZERO_PROBS):
    return getattr(ef.Poisson, modifier)()(rates, zero_probs)


@both_modifiers
def test_count_probabilities_match_scipy(modifier):
    distribution, masses = create_poisson(modifier), compute_masses(modifier)
    assert_allclose(np.exp(distribution.log_prob(COUNTS)), masses, 1e-11, 1e-300)
    assert_allclose(distribution.cdf(COUNTS), masses.cumsum(0), 1e-12)
    survival = masses[::-1].cumsum(0)[::-1]
    assert_allclose(np.exp(distribution.log_survival(COUNTS))[:60], survival[1:61], 1e-11, 1e-300)


@both_modifiers
def test_count_moments_and_divergence_match_sums(modifier):
    distribution, masses = create_poisson(modifier), compute_masses(modifier)
    mean = (COUNTS * masses).sum(0)
    assert_allclose(distribution.mean(), mean, 1e-12)
    assert_allclose(distribution.variance(), ((COUNTS - mean) ** 2 * masses).sum(0), 1e-12)
    assert_allclose(distribution.entropy(), special.entr(masses).sum(0), 1e-12)
    other = 1.5 * RATES, np.full(5, 0.2)
    expected = special.rel_entr(masses, compute_masses(modifier, *other) + 1e-320).sum(0)
    assert_allclose(
        ef.kl_divergence(distribution, create_poisson(modifier, *other)), expected, 1e-9
    )


@pytest.mark.slow
@both_modifiers
def test_count_quantiles_and_draws_follow_the_cdf(modifier):
    distribution, cdf = create_poisson(modifier), compute_masses(modifier).cumsum(0)
    levels = np.array([[1e-9], [0.1], [0.3], [0.31], [0.9], [1 - 1e-9]])
    expected = COUNTS[(cdf[:, None] < levels * (1 - 1e-13)).sum(0), 0]
    assert_array_equal(distribution.icdf(levels), expected)
    draws = np.asarray(distribution.sample(KEY, 4000))
    assert draws.dtype.kind == "i"
    assert_allclose((draws <= COUNTS[..., None]).mean(1), cdf, 0, 0.03)


def test_hurdle_at_a_rate_of_zero_is_a_bernoulli():
    distribution, expected = create_poisson("hurdle", 0 * RATES), stats.bernoulli(1 - ZERO_PROBS)
    assert_allclose(distribution.log_prob(COUNTS), expected.logpmf(COUNTS), 1e-12, 1e-13)
    assert_allclose(distribution.cdf(COUNTS), expected.cdf(COUNTS), 1e-12)
    assert_allclose(distribution.variance(), expected.var(), 1e-12)


def compute_exact_log_prob(modifier, x, log_loc, log_concentration, zero_logits):
    loc, r, probs = mpmath.exp(log_loc), mpmath.exp(log_concentration), mpmath.sigmoid(zero_logits)
    zero_mass = (r / (r + loc)) ** r
    if x == 0:
        return mpmath.log(probs + (1 - probs) * zero_mass * (modifier == "zero_inflated"))
    mass = zero_mass * mpmath.binomial(x + r - 1, x) * (loc / (r + loc)) ** x
    return mpmath.log((1 - probs) * mass / (1 - zero_mass * (modifier == "hurdle")))


@pytest.mark.slow
@both_modifiers
def test_row_derivatives_match_mpmath_at_extreme_predictors(modifier):
    family = getattr(ef.NegativeBinomial, modifier)()
    points = np.array([[1, 0.5, -1], [-30, 1, 0], [-20, -20, 2], [12, 8, -50], [1, 20, 45.0]])

    def compute_log_prob(point, x):
        return family(*jnp.exp(point[:2]), zero_logits=point[2]).log_prob(x)

    def compute_derivatives(point, x):
        functions = (
            compute_log_prob,
            jax.jacfwd(compute_log_prob),
            jax.jacfwd(jax.jacfwd(compute_log_prob)),
        )
        value, gradient, hessian = (function(point, x) for function in functions)
        return jnp.hstack([value, gradient, jnp.diag(hessian), hessian[0, 2]])

    orders = [
        (0, 0, 0),
        *np.eye(3, dtype=int).tolist(),
        *(2 * np.eye(3, dtype=int)).tolist(),
        (1, 0, 1),
    ]
    compiled = jax.jit(jax.vmap(compute_derivatives, (0, None)))
    for x in (0, 1, 3):
        function = functools.partial(compute_exact_log_prob, modifier, x)
        with mpmath.workdps(60):
            expected = [
                [float(mpmath.diff(function, p, n)) for n in orders] for p in points.tolist()
            ]
        assert_allclose(compiled(points, float(x)), expected, 1e-9, 1e-11)


def test_density_matches_numpyro():
    numpyro = pytest.importorskip("numpyro.distributions")
    expected = numpyro.ZeroInflatedPoisson(ZERO_PROBS[:3], RATES[:3]).log_prob(
        COUNTS[1:].astype(int)
    )
    assert_allclose(create_poisson("zero_inflated").log_prob(COUNTS)[1:, :3], expected, 1e-11)


@pytest.mark.slow
def test_atom_inside_the_real_line_matches_scipy():
    distribution, parent = ef.Normal.hurdle()(1.0, 2.0, 0.25), stats.norm(1, 2)
    x = np.array([-3.0, 0.0, 1.0])
    assert_allclose(np.exp(distribution.log_prob(x)), np.where(x == 0, 0.25, 0.75 * parent.pdf(x)))
    cdf = 0.75 * parent.cdf(x) + 0.25 * (x >= 0)
    assert_allclose(distribution.cdf(x), cdf, 1e-13)
    assert_allclose(distribution.icdf(cdf - [0, 0.1, 0]), x, 1e-12)
    assert_allclose(distribution.entropy(), stats.bernoulli.entropy(0.25) + 0.75 * parent.entropy())
    draws = np.asarray(distribution.sample(KEY, 4000))
    assert_allclose((draws[:, None] <= x).mean(0), cdf, 0, 0.03)
    intervals = ef.Censored([0.0, -np.inf], [1.0, 0.0])
    expected = [cdf[2] - cdf[1] + 0.25, cdf[1]]
    assert_allclose(np.exp(distribution.log_prob(intervals)), expected, 1e-12)


def test_mixture_quantile_stays_at_the_atom():
    def compute_quantiles(rate):
        components = ef.Exponential.hurdle()(rate * jnp.ones(2), jnp.array([0.1, 0.5]))
        return ef.Mixture([0.5, 0.5], components).icdf(jnp.array([0.2, 0.65]))

    quantiles, slopes = jax.jit(lambda rate: jax.jvp(compute_quantiles, (rate,), (1.0,)))(1.0)
    assert_allclose(quantiles, [0, np.log(2)], 1e-12)
    assert_allclose(slopes, [0, -np.log(2)], 1e-12)


@pytest.mark.slow
def test_transformed_parent_is_an_exponential_family():
    family = ef.LogNormal.hurdle()
    ef.testing.check_family(family, family(0.0, 0.5, 0.3))


def test_pickled_family_is_the_same_family():
    users = ef.Family(jnp.exp, lambda x: x, lambda x: -jax.lax.lgamma(x + 1), ef.support.counts)
    for family in (ef.Poisson.truncated(high=3).hurdle(), users.zero_inflated()):
        assert pickle.loads(pickle.dumps(family)) == family
    assert ef.Poisson.hurdle() == ef.Poisson.hurdle() != ef.Poisson.zero_inflated()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ef.Dirichlet.hurdle, "real scalars"),
        (ef.VonMises.zero_inflated, "real scalars"),
        (lambda: ef.Poisson.hurdle().zero_inflated(), "already has the parameter zero_probs"),
        (lambda: ef.Poisson.hurdle().truncated(high=3), r"Call truncated\(\) first"),
        (lambda: ef.Poisson.hurdle()(1.0, 1.5), r"zero_probs must lie in \[0, 1\]"),
    ],
)
def test_invalid_use_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gradient_without_inflation_is_the_odds_against_a_zero():
    def compute_log_prob(zero_probs, rate):
        return ef.Poisson.zero_inflated()(rate, zero_probs).log_prob(0.0)

    rates = np.array([0.1, 20.0, 100.0])
    slopes = jax.jit(jax.vmap(jax.grad(compute_log_prob), (None, 0)))(0.0, rates)
    assert_allclose(slopes, np.expm1(rates), 1e-9)
