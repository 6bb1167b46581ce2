"""Conjugate Bayesian linear regression: `fit_linear_posterior` and its result."""
