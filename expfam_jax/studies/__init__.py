"""Simulation studies, resampling, tests and rankings, all built from batched fits."""
