"""Likelihood intervals for any smooth function of the minimiser of any smooth objective."""

from .expansions import Expansion, expand_function, pack_point
from .intervals import find_profile_intervals
from .model import Optimum

__all__ = ["Expansion", "Optimum", "expand_function", "find_profile_intervals", "pack_point"]
