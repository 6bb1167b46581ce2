"""Symmetries that a family can declare. It is then evaluated and fitted in standardised form."""

from .domains.kronecker_symmetry import Kronecker
from .domains.matrix_symmetries import Affine, ComplexAffine, Congruence
from .domains.symmetries import CommonShift, Location, LocationScale, Reflection, Rotation, Scale

__all__ = [
    "Affine",
    "CommonShift",
    "ComplexAffine",
    "Congruence",
    "Kronecker",
    "Location",
    "LocationScale",
    "Reflection",
    "Rotation",
    "Scale",
]
