"""Quantities that are derived from A, T and h, for one distribution."""
