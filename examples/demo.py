"""Fit real measurements, then 100,000 simulated data sets in one call."""

import time

import jax
import numpy as np
from sklearn.datasets import load_iris

import expfam_jax as ef

iris = load_iris()
virginica = iris.data[iris.target == 2]
print("Petal lengths of 50 Iris virginica flowers (Anderson 1935, Fisher 1936), in cm:\n")
for family in (ef.Gamma, ef.Normal):
    print(ef.fit(family, virginica[:, 2]), end="\n\n")

rng = np.random.default_rng(0)
truth = rng.uniform(0.5, 10, 100_000)
samples = rng.gamma(truth, 0.5, (50, 100_000))
print("100,000 simulated data sets of 50 observations each:\n")
seconds = []
for _ in range(5):
    start = time.perf_counter()
    fits = jax.block_until_ready(ef.fit(ef.Gamma, samples))
    seconds.append(time.perf_counter() - start)
print(f"{seconds[0]:.1f} s for the first call, which compiles; then {1000 * min(seconds):.0f} ms")
print(f"\n{fits}\n")
low, high = fits.confint(0.95)["concentration"]
print(
    f"95% intervals cover the true concentration in {np.mean((low < truth) & (truth < high)):.1%}"
)
