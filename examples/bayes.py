"""Test whether two coins differ, by comparing the evidence for two biases with that for one."""

import numpy as np

import expfam_jax as ef

tosses = np.random.default_rng(0).uniform(size=(200, 2)) < [0.4, 0.6]
prior = ef.Beta(1.0, 1.0)
separate = ef.posterior(ef.Bernoulli, tosses, prior=prior)
pooled = ef.posterior(ef.Bernoulli, tosses.ravel(), prior=prior)
print(separate)
print("Predictive probabilities of heads:", separate.predictive().mean())
print(f"Log Bayes factor for two biases: {separate.log_evidence.sum() - pooled.log_evidence:.1f}")
