"""Posteriors, their evidence and their predictive distributions."""
