"""Fitted formulas as data. This package needs formulaic, and so is imported lazily."""
