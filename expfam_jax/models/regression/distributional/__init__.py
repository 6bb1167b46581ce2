"""Regressions in which any parameter of a family has a linear predictor."""
