"""Designs that store only their nonzero entries."""
