"""An instrument records only values from 1 to 5. A fit that ignores the truncation is biased."""

import numpy as np

import expfam_jax as ef

x = np.random.default_rng(0).gamma(3.0, 1.0, 5000)
recorded = x[(x >= 1) & (x <= 5)]
print("The true distribution has concentration 3 and rate 1.\n")
for family in (ef.Gamma, ef.Gamma.truncated(1, 5)):
    print(ef.fit(family, recorded), end="\n\n")
