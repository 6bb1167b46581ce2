"""Likelihoods, and the Newton search that maximises them."""
