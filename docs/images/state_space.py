"""Write state_space.png beside this file: python docs/images/state_space.py"""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm
from PIL import Image
from scipy.linalg import block_diag

import expfam_jax as ef

figure, panels = plt.subplots(2, 2, figsize=(11, 6.5), dpi=90, layout="constrained")

flow = sm.datasets.nile.load().data.set_index("year")["volume"]
start = ef.LinearGaussianModel(ef.Normal(1120.0, 3000.0), 1.0, 1.0, 1.0, 1.0)
fit = ef.fit_state_space(start, flow, free=["transition_covariance", "observation_covariance"])
ef.plot.states(fit, flow, ax=panels[0, 0])
ef.plot.forecast(fit, flow, 20, ax=panels[0, 1])

# A level and its slope, and the annual and half-yearly harmonics, which share one variance.
STATES = ["level", "slope", "cos 1", "sin 1", "cos 2", "sin 2"]
ROTATIONS = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in (np.pi / 6, np.pi / 3)]
TRANSITION = pd.DataFrame(block_diag([[1, 1], [0, 1]], *ROTATIONS), STATES, STATES)
INITIAL = ef.MultivariateNormal([315.0, 0, 0, 0, 0, 0], 100 * np.eye(6))


def build_model(params):
    variances = jnp.array([params["level"], params["slope"], *[params["season"]] * 4])
    return ef.LinearGaussianModel(
        INITIAL, TRANSITION, jnp.diag(variances), [[1, 0, 1, 0, 1, 0]], params["noise"]
    )


co2 = sm.datasets.co2.load().data["co2"].resample("MS").mean()
init = dict.fromkeys(["level", "slope", "season", "noise"], 1.0)
fit = ef.fit_state_space(
    build_model, co2, init=init, domains=dict.fromkeys(init, ef.support.positive)
)
ef.plot.states(fit, co2, ax=panels[1, 0])
ef.plot.forecast(fit, co2, 48, history=96, ax=panels[1, 1])

# A palette keeps the file small.
figure.canvas.draw()
image = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
image = image.quantize(256, Image.Quantize.MAXCOVERAGE)
image.save(Path(__file__).with_name("state_space.png"), optimize=True)
