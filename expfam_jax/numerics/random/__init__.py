"""Exact samplers in float64. Each maps an array of `seeds` to draws of the same shape."""

from .samplers import (
    draw_beta_log_odds,
    draw_beta_odds,
    draw_binomial,
    draw_categorical,
    draw_dirichlet,
    draw_gamma,
    draw_gamma_rsqrt,
    draw_inverse_gaussian,
    draw_log_concave,
    draw_log_concave_integer,
    draw_log_gamma,
    draw_multinomial,
    draw_poisson,
    draw_polar_angle,
)
from .streams import create_seeds, draw_exponential, draw_normal, draw_uniform

__all__ = [
    "create_seeds",
    "draw_beta_log_odds",
    "draw_beta_odds",
    "draw_binomial",
    "draw_categorical",
    "draw_dirichlet",
    "draw_exponential",
    "draw_gamma",
    "draw_gamma_rsqrt",
    "draw_inverse_gaussian",
    "draw_log_concave",
    "draw_log_concave_integer",
    "draw_log_gamma",
    "draw_multinomial",
    "draw_normal",
    "draw_poisson",
    "draw_polar_angle",
    "draw_uniform",
]
