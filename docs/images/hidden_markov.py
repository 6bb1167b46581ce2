"""Draw hidden_markov.png: `python docs/images/hidden_markov.py`."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm

import expfam_jax as ef

gdp = sm.datasets.macrodata.load_pandas().data["realgdp"]
gdp.index = pd.date_range("1959", periods=len(gdp), freq="QS")
growth = (100 * np.log(gdp).diff().dropna()).rename("GDP growth (%)")
fit = ef.fit_hmm(jax.random.key(0), ef.Normal, growth, 2)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained")
ef.plot.states(fit, growth, ax=left)
ef.plot.forecast(fit, growth, 12, history=60, ax=right)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
