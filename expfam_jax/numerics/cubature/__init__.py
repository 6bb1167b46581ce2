"""Integrals of exp f over a sphere or a torus of up to three dimensions, and draws from it.

A chart makes the integrand periodic on the unit cube, where the trapezoid rule converges
exponentially. The grid is divided into tiles, and only those that may hold mass are refined.
"""

from .charts import Chart, OpenTorusChart, TorusChart, create_sphere_chart
from .envelopes import Envelope, build_envelope
from .tiles import MAX_AXIS_COUNT
from .totals import integrate_chart

__all__ = [
    "MAX_AXIS_COUNT",
    "Chart",
    "Envelope",
    "OpenTorusChart",
    "TorusChart",
    "build_envelope",
    "create_sphere_chart",
    "integrate_chart",
]
