"""Priors over a family's parameters."""
