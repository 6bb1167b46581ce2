"""What the conformance tests leave out for the Zipf, the LKJ and the MatrixNormal."""

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import expfam_jax as ef
from tests.catalogue import CASES

KEY, COUNT = jax.random.key(0), 20_000
EXPONENTS = np.array([1 + 1e-12, 1.001, 1.49, 2.0, 2 + 1e-9, 3.0, 3 + 1e-9, 4.0, 30.0, 300.0])


def evaluate_precisely(function, min_exponent=1):
    with mpmath.workdps(130):
        return [float(function(mpmath.mpf(s))) if s > min_exponent else np.inf for s in EXPONENTS]


def test_zipf_keeps_its_digits_near_the_pole_and_at_large_exponents():
    d, zeta = ef.Zipf(EXPONENTS), mpmath.zeta
    assert_allclose(d.log_prob(1), evaluate_precisely(lambda s: -mpmath.log(zeta(s))), 1e-13)
    entropy = evaluate_precisely(lambda s: mpmath.log(zeta(s)) - s * zeta(s, 1, 1) / zeta(s))
    assert_allclose(d.entropy(), entropy, 1e-13)
    assert_allclose(d.cdf(2), evaluate_precisely(lambda s: (1 + 2**-s) / zeta(s)), 1e-13)
    log_survival = evaluate_precisely(lambda s: mpmath.log1p(-(1 + 2**-s) / zeta(s)))
    assert_allclose(d.log_survival(2)[:-1], log_survival[:-1], 1e-13)


def test_zipf_mean_is_infinite_up_to_an_exponent_of_two():
    expected = evaluate_precisely(lambda s: mpmath.zeta(s - 1) / mpmath.zeta(s), 2)
    assert_allclose(ef.Zipf(EXPONENTS).mean(), expected, 1e-13)


def test_zipf_variance_is_infinite_up_to_an_exponent_of_three():
    assert_array_equal([ef.Zipf(s).variance() for s in (1.5, 2.5, 3.0)], np.inf)


def test_zipf_fit_to_ones_has_an_infinite_exponent():
    fit = ef.fit(ef.Zipf, np.ones(COUNT, int))
    assert fit.status == ef.Status.BOUNDARY
    assert fit.params["exponent"] == np.inf
    assert fit.log_likelihood == 0


def test_lkj_entries_have_beta_marginals():
    x = np.asarray(CASES["LKJ"].create_distribution().sample(KEY, COUNT))
    assert_array_equal(np.diagonal(x, axis1=1, axis2=2), 1.0)
    for entries in (x[:, 1, 0], x[:, 2, 1]):
        assert stats.kstest(entries, stats.beta(3.0, 3.0, -1, 2).cdf).pvalue > 1e-3


def test_lkj_dimension_is_never_guessed():
    assert ef.LKJ(2.0, dimension=4).event_shape == (4, 4)
    with pytest.raises(ValueError, match="dimension must be known"):
        ef.LKJ(2.0)
    with pytest.raises(ValueError, match="dimension must be known"):
        ef.LKJ.from_natural(np.ones(5))
    with pytest.raises(ValueError, match="dimension of at least 2"):
        ef.LKJ(2.0, dimension=1).sample(KEY)


def compute_flip_flop_estimate(x):
    residuals, (count, row_count, column_count) = x - x.mean(0), x.shape
    rows = np.eye(row_count)
    for _ in range(200):
        columns = (residuals.mT @ np.linalg.solve(rows, residuals)).sum(0) / (count * row_count)
        rows = (residuals @ np.linalg.solve(columns, residuals.mT)).sum(0) / (count * column_count)
    return x.mean(0), rows * columns[0, 0], columns / columns[0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1.0, 1e-30])
def test_matrix_normal_fit_matches_the_flip_flop_estimate(unit, rng):
    # The covariance of these data is no Kronecker product, and their mean dwarfs their spread.
    x = unit * (rng.normal(size=(COUNT, 6)) @ rng.normal(size=(6, 6)) + 1e6).reshape(-1, 2, 3)
    fit = ef.fit(ef.MatrixNormal, x)
    assert fit.converged
    names = "loc", "row_covariance", "column_covariance"
    for name, expected in zip(names, compute_flip_flop_estimate(x), strict=True):
        assert_allclose(fit.params[name], expected, 1e-8)
    assert_allclose(fit.aic + 2 * fit.log_likelihood, 2 * (6 + 3 + 6 - 1))


def draw_correlated_matrices(rng, shape, condition):
    """Each covariance has the condition number `condition`. Also returns their square roots."""
    left, right = (
        stats.ortho_group.rvs(size, random_state=rng) * np.geomspace(1, condition**0.5, size)
        for size in shape[1:]
    )
    return left @ rng.normal(size=shape) @ right.T, left, right


@pytest.mark.slow
def test_matrix_normal_fit_is_accurate_for_ill_conditioned_covariances(rng):
    x, left, right = draw_correlated_matrices(rng, (30, 7, 5), 1e6)
    fit = ef.fit(ef.MatrixNormal, x)
    # The estimate is equivariant, so the oracle can work on well-conditioned data.
    _, rows, columns = compute_flip_flop_estimate(np.linalg.inv(left) @ x @ np.linalg.inv(right).T)
    expected = np.kron(left @ rows @ left.T, right @ columns @ right.T)
    assert fit.converged
    actual = np.kron(fit.params["row_covariance"], fit.params["column_covariance"])
    assert_allclose(actual, expected, atol=1e-6 * expected.max())
    assert_allclose(fit.stderr["loc"].ravel(), np.sqrt(np.diag(expected) / len(x)), 1e-5)
    # Three matrices of this shape have an unbounded likelihood.
    with pytest.warns(ef.FitWarning):
        assert ef.fit(ef.MatrixNormal, x[:3]).status == ef.Status.NO_MLE


def test_matrix_normal_density_is_accurate_for_ill_conditioned_covariances(rng):
    x, left, right = draw_correlated_matrices(rng, (4, 7, 5), 1e9)
    z = np.linalg.inv(left) @ x @ np.linalg.inv(right).T
    log_jacobian = 5 * np.linalg.slogdet(left)[1] + 7 * np.linalg.slogdet(right)[1]
    actual = ef.MatrixNormal(np.zeros((7, 5)), left @ left.T, right @ right.T).log_prob(x)
    assert_allclose(actual, stats.norm.logpdf(z).sum((1, 2)) - log_jacobian, 1e-8)


def test_matrix_normal_summaries_merge_to_the_pooled_moments(rng):
    x = rng.normal(size=(20, 2, 3)) * np.repeat([1.0, 5.0], 10)[:, None, None] + 2
    merged = ef.summarize(ef.MatrixNormal, x[:10]) + ef.summarize(ef.MatrixNormal, x[10:])
    first, second = merged.mean_statistic
    assert_allclose(first, x.mean(0), 1e-12)
    assert_allclose(second, np.mean([np.outer(row, row) for row in x], 0), 1e-12)


def test_matrix_normal_shapes_must_agree():
    with pytest.raises(ValueError, match="row_covariance has dimension 3 × any, but"):
        ef.MatrixNormal(np.zeros((2, 3)), np.eye(3), np.eye(3))
    with pytest.raises(ValueError, match="from 1 to 1,024 entries"):
        ef.fit(ef.MatrixNormal, np.zeros((3, 40, 40)))


def test_matrix_normal_keeps_its_shape_when_saved(tmp_path):
    ef.save(path := tmp_path / "matrix.npz", d := CASES["MatrixNormal"].create_distribution())
    assert ef.load(path).family == d.family
    assert ef.load(path).event_shape == (2, 3)
