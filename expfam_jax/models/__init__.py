"""Regressions, mixtures and classifiers, for any family."""
