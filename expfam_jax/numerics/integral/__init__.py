"""Adaptive integrals and sums of an unnormalised exp(f), which find the mass wherever it lies.

The nodes follow f rather than exp(f), so a peak is detected long before a node lands on it.
"""

from .intervals import integrate_interval, locate_in_integral
from .rays import integrate_around_mode, locate_around_mode
from .strided import sum_strided
from .sums import locate_in_sum, sum_over_integers
from .totals import Integrand, Term, Total, normalize_factor

__all__ = [
    "Integrand",
    "Term",
    "Total",
    "integrate_around_mode",
    "integrate_interval",
    "locate_around_mode",
    "locate_in_integral",
    "locate_in_sum",
    "normalize_factor",
    "sum_over_integers",
    "sum_strided",
]
