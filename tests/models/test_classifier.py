"""The Bayes classifier against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import naive_bayes
from sklearn.datasets import load_iris

import expfam_jax as ef

X, CODES = load_iris(return_X_y=True)
X, LABELS = X[20:], np.array(["setosa", "versicolor", "virginica"])[CODES[20:]]
COUNTS = np.round(X).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x", "prior", "reference"),
    [
        (lambda: ef.DiagonalNormal, X, lambda: None, naive_bayes.GaussianNB(var_smoothing=0)),
        (
            lambda: ef.Multinomial,
            COUNTS,
            lambda: ef.Dirichlet(np.full(4, 2.0)),
            naive_bayes.MultinomialNB(),
        ),
        (
            lambda: ef.product(*[ef.Bernoulli] * 4),
            X.mean(0) < X,
            lambda: ef.Beta(2.0, 2.0),
            naive_bayes.BernoulliNB(),
        ),
        (
            lambda: ef.product(*[ef.Categorical.given(num_categories=9)] * 4),
            COUNTS,
            lambda: ef.Dirichlet(np.full(9, 1.5)),
            naive_bayes.CategoricalNB(alpha=0.5, min_categories=9),
        ),
    ],
)
def test_naive_bayes_matches_scikit_learn(family, x, prior, reference):
    classifier = ef.fit_classifier(family(), x, LABELS, prior=prior())
    reference.fit(x, LABELS)
    assert classifier.status == ef.Status.CONVERGED
    assert_allclose(classifier.predict_log_proba(x), reference.predict_log_proba(x), 1e-9, 1e-11)
    assert_array_equal(classifier.predict(x), reference.predict(x))


@pytest.mark.slow
def test_quadratic_discriminant_uses_class_priors_and_losses():
    shares = {"virginica": 0.1, "setosa": 0.3, "versicolor": 0.6}
    loss = [[0, 1, 1], [1, 0, 1], [50, 50, 0]]
    classifier = ef.fit_classifier(ef.MultivariateNormal, X, LABELS, class_prior=shares, loss=loss)
    joint = np.transpose(
        [
            share
            * stats.multivariate_normal(
                X[name == LABELS].mean(0), np.cov(X[name == LABELS].T, ddof=0)
            ).pdf(X)
            for name, share in sorted(shares.items())
        ]
    )
    assert_allclose(classifier.predict_proba(X), joint / joint.sum(1, keepdims=True), 1e-9)
    assert_array_equal(classifier.predict(X), classifier.classes[(joint @ loss).argmin(1)])
    assert np.any((joint @ loss).argmin(1) != joint.argmax(1))
    assert str(classifier).splitlines()[1].split() == sorted(shares)


def test_pandas_objects_are_read_by_label():
    frame, labels = pd.DataFrame(X, columns=list("abcd")), pd.Series(LABELS)
    padded = pd.Categorical(labels, ["unseen", *labels.unique()])
    classifier = ef.fit_classifier(
        ef.DiagonalNormal, frame, padded, class_prior=labels.value_counts(True)
    )
    expected = naive_bayes.GaussianNB(var_smoothing=0).fit(X, LABELS).predict_proba(X)
    assert_allclose(classifier.predict_proba(frame[list("dcba")]), expected, 1e-9)


@pytest.mark.slow
def test_missing_label_and_impossible_observation_raise():
    with pytest.raises(ValueError, match="label at index 1 is missing"):
        ef.fit_classifier(ef.Poisson, [1, 2, 3], ["a", None, "b"])
    with pytest.raises(ValueError, match="No class gives the observation at index 1"):
        ef.fit_classifier(ef.Poisson, [1, 2, 3], ["a", "a", "b"]).predict([1, -1])


@pytest.mark.slow
def test_indexing_a_batch_keeps_the_class_prior_and_the_loss():
    loss = [[0, 1, 1], [1, 0, 1], [5, 5, 0]]
    batch = ef.fit_classifier(ef.Poisson, COUNTS, LABELS, class_prior=[0.5, 0.3, 0.2], loss=loss)
    single = batch[2]
    assert_array_equal(single.predict(COUNTS[:, 2]), batch.predict(COUNTS)[:, 2])
    assert single.converged and single.bic == batch.fit.bic[2]
