"""Plots of fits, posteriors and studies. Each function takes `ax=`, and returns the axes.

They need matplotlib, which is imported at the first call.
"""

from .bayes import posterior
from .densities import fit, mixture
from .diagnostics import qq, residuals, rootogram
from .power_curves import power
from .sequences import forecast, states
from .shrinkage import cross_validation, dispersion, lasso_path
from .studies import coverage, error
from .survival_curves import survival

__all__ = [
    "coverage",
    "cross_validation",
    "dispersion",
    "error",
    "fit",
    "forecast",
    "lasso_path",
    "mixture",
    "posterior",
    "power",
    "qq",
    "residuals",
    "rootogram",
    "states",
    "survival",
]
