"""Fit the maximum-entropy density on [−5, 5] that has the data's first four moments."""

import jax.numpy as jnp
import numpy as np

import expfam_jax as ef

rng = np.random.default_rng(0)
x = np.concatenate([rng.normal(-1.3, 0.3, 100), rng.normal(0.7, 0.4, 170)])
Quartic = ef.Family(
    name="Quartic",
    sufficient_statistic=lambda x: x ** jnp.arange(1, 5),
    support=ef.support.interval(-5, 5),
)
fit = ef.fit(Quartic, x)
print(fit)
grid = np.linspace(-2, 2, 17)
for value, density in zip(grid, np.exp(fit.dist.log_prob(grid)), strict=True):
    print(f"{value:5.2f} {'#' * round(60 * density)}")
